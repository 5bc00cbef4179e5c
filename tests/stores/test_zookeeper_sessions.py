"""The session's timeout, its choice of server, and how many connections a worker needs."""

import shutil
from contextlib import closing

import pytest

from celery_dlock import StoreUnavailable
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import Claim
from harness.processes import ask, until
from harness.proxy import Proxy
from harness.servers import ZooKeeper
from harness.store_suite import take

CHILDREN = 8


def test_the_lease_is_the_timeout_that_the_server_granted(site, folder):
    with ZooKeeper(folder, maxSessionTimeout=4000) as server, Proxy(server.port) as link:
        site.configure(dlock_url=link.route(server.url), dlock_lease=600)
        worker = site.worker(slots=1)
        site.hold()
        link.stall()
        # By the lease that was asked for, this would take several minutes.
        site.wait_for("lost")
        assert "the lease is 4 s and not the 600 s of dlock_lease" in worker.logs()


def test_a_client_leaves_a_server_that_has_gone_silent(zookeeper_server):
    with Proxy(zookeeper_server.port) as first, Proxy(zookeeper_server.port) as second:
        url = f"zookeeper://127.0.0.1:{first.port},127.0.0.1:{second.port}"
        with closing(open_store(url, {"randomize_hosts": False}, new_id(), 12)) as store:
            owner, _ = take(store)
            first.stall()
            assert store.renew([("k", owner)]) == {owner: True}


def test_a_prefork_worker_needs_one_connection_for_all_its_children(site, folder):
    with ZooKeeper(folder, maxClientCnxns=2) as server:
        site.configure(dlock_url=server.url, dlock_lease=30)
        site.worker(slots=CHILDREN)
        results = [site.send(f"key{number}", gate="go") for number in range(CHILDREN)]
        site.wait_for("start", CHILDREN)
        assert len({note.pid for note in site.seen("start")}) == CHILDREN
        assert until(lambda: ask(server.port, b"cons")).count(b"sid=") == 1

        first, second = (open_store(server.url, {}, "p", 30) for _ in range(2))
        with closing(first), closing(second):
            first.ticket()
            with pytest.raises(StoreUnavailable, match="maxClientCnxns"):
                second.ticket()
        site.open("go")
        assert all(result.get(30) for result in results)


def test_workers_that_outlive_a_wipe_grant_nothing_until_the_holder_has_stopped(site, folder):
    with ZooKeeper(folder) as server:
        site.configure(dlock_url=server.url, dlock_lease=4)
        site.worker()
        site.hold()
        server.teardown()
        shutil.rmtree(server.data / "version-2")
        server.start()
        assert site.send().get(60)
        assert site.seen("lost")
        assert site.most_at_once() == 1


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_session_outlives_a_request_that_is_never_answered(zookeeper_server, is_awaited):
    with closing(open_store(zookeeper_server.url, {}, "skipped", 10)) as store:
        owner, _ = take(store)
        assert store.read("k").holders
        connection = store._session.client._connection
        write = connection._write
        connection._write = lambda *_: setattr(connection, "_write", write)
        if is_awaited:
            assert store.write("k", [Claim("c", "v", 30)])
        else:
            store._session.client.exists_async("/")
        assert [holder.owner for holder in store.read("k").holders] == [owner]
        assert store.renew([("k", owner)]) == {owner: True}
