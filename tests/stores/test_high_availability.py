"""Each replicated store passes the shared suite, and carries real workers through its faults."""

from contextlib import contextmanager

import pytest

from celery_dlock.errors import ConfigurationError
from harness.clusters import Cluster, Ensemble, Independent, SentinelGroup
from harness.processes import until
from harness.store_suite import StoreSuite, clients_of

LEASE = 30


@pytest.fixture(scope="class")
def sentinel(tmp_path_factory):
    with SentinelGroup(tmp_path_factory.mktemp("sentinel"), sentinels=1, down_after=60) as group:
        yield group


@pytest.mark.xdist_group("sentinel")
class TestSentinel(StoreSuite):
    @pytest.fixture
    def connect(self, sentinel):
        yield from clients_of(sentinel.url, sentinel.options)


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), node_timeout=60) as group:
        yield group


@pytest.mark.xdist_group("cluster")
class TestCluster(StoreSuite):
    @pytest.fixture
    def connect(self, cluster):
        yield from clients_of(cluster.url)


class TestRedlock(StoreSuite):
    @pytest.fixture
    def connect(self, folder):
        with Independent(folder) as group:
            yield from clients_of(group.url)

    def test_a_limit_admits_that_many(self, store):
        with pytest.raises(ConfigurationError, match="Redlock admits one holder only"):
            store.check_limit(3)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    with Ensemble(tmp_path_factory.mktemp("ensemble")) as group:
        yield group


@pytest.mark.xdist_group("ensemble")
class TestEnsemble(StoreSuite):
    @pytest.fixture
    def connect(self, ensemble):
        yield from clients_of(ensemble.url + "/a/chroot")


@contextmanager
def holder_and_waiters(site, group=None):
    """Whatever the block does, a holder keeps its key, and its waiters then run one by one."""
    if group:
        site.configure(dlock_url=group.url, dlock_options=group.options)
    site.configure(dlock_lease=LEASE)
    site.options(on_contention="wait")
    site.worker()
    results = [site.hold(check=True), *(site.send(tag=number) for number in range(3))]
    site.wait_for_waiters(3)
    yield
    assert site.send("another key").get(60)
    assert len(site.seen("start", key="k")) == 1
    site.open("go")
    tokens = [result.get(60) for result in results]
    assert tokens == sorted(set(tokens))
    assert site.most_at_once(key="k") == 1


def deadline_on(server):
    for name in server.client.keys("*:lock:k"):
        for field, value in server.client.hgetall(name).items():
            if field.startswith("h"):
                return int(value.split()[0])
    return 0


def wait_for_renewal(server):
    before = deadline_on(server)
    until(lambda: deadline_on(server) > before, what="the holder renews on this server")


def test_holders_and_waiters_come_through_a_sentinel_failover(site, folder):
    with SentinelGroup(folder) as group, holder_and_waiters(site, group):
        old = group.primary
        old.kill()
        group.wait_for_successor(old)
        wait_for_renewal(group.primary)


def test_holders_and_waiters_come_through_a_resharding_and_a_shards_failover(site, folder):
    with Cluster(folder, replicas=1) as group, holder_and_waiters(site, group):
        (name,) = {name for node in group.members for name in node.client.keys("*:lock:k")}
        first = group.owner_of(name)
        list(group.move_slot(name))
        second = group.owner_of(name)
        assert second is not first
        wait_for_renewal(second)
        second.kill()
        until(lambda: group.owner_of(name) is not second, 60, "the shard has failed over")
        wait_for_renewal(group.owner_of(name))


def test_holders_and_waiters_come_through_the_loss_of_one_redlock_server_after_another(
    site, folder
):
    with Independent(folder) as group, holder_and_waiters(site, group):
        emptied, frozen, _ = group.members
        emptied.restart()
        until(lambda: deadline_on(emptied))
        frozen.kill("SIGSTOP")
        wait_for_renewal(emptied)


@pytest.mark.xdist_group("ensemble")
def test_holders_and_waiters_come_through_a_rolling_restart_that_starts_with_the_leader(
    site, ensemble
):
    with holder_and_waiters(site, ensemble):
        leader = ensemble.leader
        for member in sorted(ensemble.members, key=lambda member: member is not leader):
            member.kill()
            assert site.send(f"without {member.port}").get(60)
            ensemble.heal()


def test_a_sentinel_broker_is_all_the_set_up(site, folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        site.configure(broker_url=f"{group.url}/3", broker_transport_options=group.options)
        site.configure(dlock_url=None)
        with holder_and_waiters(site):
            assert f"Locks are in {group.url}/3 (locks)" in site.logs()
            assert "min-replicas-to-write" in site.logs()
