"""A store that has lost its past closes for a moment, and living holders put their holds back."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import monotonic

import pytest

from celery_dlock import Lock, TaskSkipped
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.stores import open_store
from celery_dlock.stores.base import AcquireRequest, Granted, QueueEntry
from celery_dlock.stores.redis import history
from celery_dlock.stores.redis.history import Closed
from harness.clusters import Cluster, Independent, SentinelGroup
from harness.first_release import released  # noqa: F401
from harness.processes import until
from harness.store_suite import clients_of, is_refused, take


def flush(server):
    server.client.flushall()


def restart(server):
    server.restart()


def ask(store, key="k"):
    return store.try_acquire(AcquireRequest(key, new_id()))


def holders(store, key="k"):
    return [holder[:3] for holder in store.read(key).holders]


def as_a_new_process(monkeypatch):
    monkeypatch.setattr(history, "_epochs", {})
    monkeypatch.setattr(history, "_first_seen", {})


@pytest.fixture
def connect(redis_server):
    yield from clients_of(redis_server.url)


@pytest.fixture
def store(connect):
    return connect(30)


@pytest.fixture
def long_pause(monkeypatch):
    """For tests that must stay within the pause, however slow the machine."""
    monkeypatch.setattr(history, "POLLED_PAUSE", 15)


@pytest.mark.parametrize(("fault", "lease"), [(restart, 8), (flush, 30)])
def test_a_long_run_finishes_alone_when_the_store_is_emptied(site, store_server, fault, lease):
    """One rival is a worker that was never granted anything, in a child that never asked."""
    site.configure(dlock_lease=lease)
    site.options(on_contention="wait")
    site.worker()
    holder = site.hold(check=True)
    assert site.app.control.cancel_consumer(
        site.conf["task_default_queue"], reply=True, limit=1, timeout=30
    )
    site.worker()
    token = site.started(holder).token

    fault(store_server)
    rival = site.send()
    site.wait_for_waiters(1)
    assert [(h.id, h.token) for h in site.status().holders] == [(holder.id, token)]
    fault(store_server)
    assert not Lock("k", app=site.app).acquire(blocking=False)
    site.open("go")
    assert token == holder.get(30) < rival.get(30)
    assert site.most_at_once() == 1


def test_the_main_process_puts_back_the_hold_of_a_child_that_keeps_the_gil(site, store_server):
    site.configure(dlock_lease=30)
    site.worker()
    site.status()
    holder = site.send(hold_gil=4, gate="go", check=True)
    token = site.started(holder).token
    flush(store_server)
    assert not Lock("k", app=site.app).acquire(blocking=False)
    until(lambda: [(h.id, h.token) for h in site.status().holders] == [(holder.id, token)])
    site.open("go")
    assert holder.get(30) == token
    assert Lock("k", app=site.app).acquire(timeout=10)


def test_a_hold_that_was_put_back_excludes_the_first_release(site, store_server, released):  # noqa: F811
    site.configure(dlock_lease=30)
    site.worker(env=released)
    with site.held_elsewhere() as lock:
        flush(store_server)
        until(lambda: site.status().holders)
        with pytest.raises(TaskSkipped):
            site.send().get(30)
    assert site.send().get(30) > lock.token


def test_calls_on_free_keys_wait_for_the_end_of_the_pause_and_run(site, store_server):
    site.worker()
    site.status()
    restart(store_server)
    call, lock = site.send(check=True), Lock("another", app=site.app)
    assert lock.acquire(blocking=False)
    lock.release()
    assert call.get(30)


def test_a_store_that_was_never_used_is_not_closed(connect):
    with ThreadPoolExecutor(8) as threads:
        stores = [connect(30) for _ in range(8)]
        assert all(isinstance(answer, Granted) for answer in threads.map(ask, stores, "abcdefgh"))


def test_a_flush_closes_the_store_for_a_second_and_a_restart_for_a_renewal_more(
    store, redis_server
):
    take(store)
    flush(redis_server)
    assert ask(store) == Closed(1)
    restart(redis_server)
    assert ask(store) == Closed(4.75)


def test_a_forked_child_knows_what_its_parent_knew(connect, redis_server):
    connect(30).weaknesses()
    flush(redis_server)
    if not (child := os.fork()):
        try:
            os._exit(isinstance(ask(connect(30)), Closed))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_new_process_that_comes_first_does_not_hide_the_loss(store, redis_server, monkeypatch):
    owner, token = take(store, label="a label")
    since = monotonic()
    until(lambda: monotonic() > since + 1)
    flush(redis_server)
    with monkeypatch.context() as patch:
        as_a_new_process(patch)
        store.read("k")
    assert store.renew([("k", owner)]) == {owner: True}
    assert holders(store) == [(owner, "a label", token)]


def test_a_restart_from_an_old_snapshot_is_noticed_by_a_new_process_too(
    store, redis_server, monkeypatch
):
    ended, _ = take(store)
    redis_server.client.save()
    store.release("k", ended)
    held = {key: take(store, key) for key in ("k", "other")}
    restart(redis_server)
    as_a_new_process(monkeypatch)
    assert isinstance(ask(store, "other"), Closed)
    assert all(store.renew([(key, owner) for key, (owner, _) in held.items()]).values())
    assert holders(store) == [(held["k"][0], "", held["k"][1])]


@pytest.mark.usefixtures("long_pause")
class TestWhatIsPutBack:
    def test_all_holders_of_a_key_with_a_limit(self, store, redis_server):
        holds = [("k", take(store, limit=3)[0]) for _ in range(3)]
        before = holders(store)
        flush(redis_server)
        for hold in holds:
            assert store.renew([hold]) == {hold[1]: True}
        assert holders(store) == before
        assert is_refused(store, limit=3)

    def test_the_last_token(self, store, redis_server):
        owner, token = take(store)
        flush(redis_server)
        store.renew([("k", owner)])
        assert redis_server.client.mget(redis_server.client.keys("*:token")) == [str(token)]

    def test_also_on_a_full_server(self, store, redis_server):
        owner, _ = take(store)
        flush(redis_server)
        redis_server.client.config_set("maxmemory", 1)
        assert store.renew([("k", owner)]) == {owner: True}

    @pytest.mark.parametrize("was_put_back", [False, True])
    def test_no_hold_that_was_taken_away(self, store, connect, redis_server, was_put_back):
        owner, _ = take(store)
        flush(redis_server)
        if was_put_back:
            assert store.renew([("k", owner)]) == {owner: True}
        connect(30).release("k", owner)
        assert store.renew([("k", owner)]) == {owner: False}

    def test_no_hold_that_was_taken_away_before_and_has_a_successor(
        self, store, connect, redis_server
    ):
        (owner, _), other = take(store), connect(30)
        other.release("k", owner)
        successor, _ = take(other)
        flush(redis_server)
        store.renew([("k", owner)])
        assert other.renew([("k", successor)]) == {successor: True}
        assert store.renew([("k", owner)]) == {owner: False}

    def test_no_hold_that_has_lapsed(self, connect, redis_server):
        store = connect(0.3)
        (owner, _), since = take(store), monotonic()
        until(lambda: monotonic() > since + 0.3)
        flush(redis_server)
        assert store.renew([("k", owner)]) == {owner: False}

    @pytest.mark.parametrize("is_noticed_first", [False, True])
    def test_nothing_after_a_grant_by_an_older_release(self, store, redis_server, is_noticed_first):
        owner, token = take(store)
        (counter,) = redis_server.client.keys("*:token")
        flush(redis_server)
        if is_noticed_first:
            store.read("k")
        # All that format 1 leaves of a hold that has come and gone.
        redis_server.client.set(counter, token + 1)
        assert store.renew([("k", owner)]) == {owner: False}


def test_a_holder_that_comes_after_the_pause_has_lost(store, redis_server):
    owner, _ = take(store)
    flush(redis_server)
    until(lambda: not store.needs_renewal([("k", owner)]))
    assert store.renew([("k", owner)]) == {owner: False}


def test_a_hold_that_a_child_released_just_before_the_loss_outlasts_no_pause(connect, redis_server):
    child, main = connect(600), connect(600)
    owner, _ = take(child)
    main.renew([("k", owner)])
    child.release("k", owner)
    flush(redis_server)
    assert main.renew([("k", owner)]) == {}
    until(lambda: not is_refused(child))


def test_waiters_are_told_that_their_entries_are_gone(store, redis_server):
    store.listen("inbox", 0)
    store.enqueue(QueueEntry("k", "1", inbox="inbox"))
    flush(redis_server)
    store.read("k")
    until(lambda: store.listen("inbox", 0.1) is None)


def keeps_its_key(connect, fault, keys="k"):
    """A rival asks at once after the fault. It has met the store, but not these keys."""
    rival = connect(8)
    rival.read("another")
    with closing(LeaseManager(connect(8))) as leases:
        holds = [leases.acquire(AcquireRequest(key, new_id(), label=key)) for key in keys]
        fault()
        assert all(is_refused(rival, key) for key in keys)
        for hold in holds:
            until(lambda h=hold: holders(rival, h.key) == [(h.owner, h.key, h.token)])
        take(rival, "another")
        assert not any(hold.lost for hold in holds)


@pytest.fixture
def clients():
    bodies = []

    def clients(group):
        bodies.append(clients_of(group.url, group.options))
        return next(bodies[-1])

    yield clients
    for body in bodies:
        next(body, None)


def test_holds_outlast_an_emptied_cluster(folder, clients):
    with Cluster(folder, node_timeout=60) as group:
        keeps_its_key(clients(group), lambda: list(map(flush, group.members)), "abcdef")


def test_on_a_cluster_a_loss_is_noticed_for_a_key_that_was_never_used(folder, clients):
    with Cluster(folder, node_timeout=60) as group:
        store = clients(group)(30)
        assert isinstance(ask(store, "another"), Granted)
        list(map(flush, group.members))
        assert all(isinstance(ask(store, key), Closed) for key in "abcdef")


@pytest.mark.parametrize("emptied", [2, 3])
def test_holds_outlast_the_empty_restart_of_a_redlock_majority(folder, clients, emptied):
    with Independent(folder) as group:
        keeps_its_key(clients(group), lambda: list(map(restart, group.members[:emptied])))


def test_one_emptied_redlock_server_makes_nobody_wait_and_shares_in_new_holds(folder, clients):
    with Independent(folder) as group:
        store = clients(group)(1000)
        store.weaknesses()
        restart(group.members[0])
        owner, _ = take(store)
        until(lambda: group.members[0].client.keys("*:lock:k"))
        group.members[1].kill()
        assert store.renew([("k", owner)]) == {owner: True}


def test_a_hold_outlasts_a_failover_to_a_replica_that_missed_it(folder, clients):
    with SentinelGroup(folder, 1, 1, 60, options=["--rename-command", "WAIT", ""]) as group:
        old, (replica,) = group.primary, group.replicas
        connect = clients(group)
        connect(8).read("k")
        until(lambda: replica.client.dbsize())
        replica.client.config_set("masterauth", "wrong")
        old.client.client_kill_filter(_type="slave")

        def fail_over():
            assert not replica.client.keys("*:lock:*")
            group.order_failover()
            group.wait_for_successor(old)
            old.kill()

        keeps_its_key(connect, fail_over)


def test_a_connection_that_outlives_its_epoch_closes_the_store_only_once(connect):
    stores = _, behind_a_proxy = connect(2), connect(2)
    take(behind_a_proxy, "first")
    server = behind_a_proxy._client.server(behind_a_proxy._space(""))
    server._take_census = lambda link: setattr(link, "epoch", server.epoch)
    server.epoch = "0" * 12 + "-" + "1" * 12
    until(lambda: {type(ask(store, new_id())) for store in stores} == {Granted}, 10)


def test_a_hold_that_was_taken_away_does_not_come_back_with_a_restart(connect, redis_server):
    store, operator = connect(30), connect(30)
    owner, _ = take(store)
    operator.release("k", owner)
    redis_server.client.save()
    redis_server.restart()
    assert store.renew([("k", owner)]) == {owner: False}


def test_all_keys_of_a_shard_share_one_pause(folder, long_pause):
    with Cluster(folder) as cluster, closing(open_store(cluster.url, {}, "p", 30)) as store:
        take(store)
        shard = cluster.owner_of(store._space("k").index)
        marks = sorted(shard.client.keys("*:epoch"))
        flush(shard)
        assert isinstance(ask(store), Closed)
        assert sorted(shard.client.keys("*:epoch")) == marks != marks[:1]
