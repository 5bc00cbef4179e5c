"""A mistake that waiting cannot cure is refused with its remedy. Only an outage is waited out."""

from contextlib import closing, contextmanager

import pytest

from celery_dlock import ConfigurationError, Lock, StoreUnavailable
from celery_dlock.stores import open_store
from harness.clusters import Cluster, Independent, SentinelGroup, online_replicas
from harness.processes import until
from harness.proxy import Proxy
from harness.servers import Redis
from harness.store_suite import take

OLD_REDIS_SAYS = b"-ERR Write commands not allowed after non deterministic commands.\r\n"


def without(*commands):
    return [word for name in commands for word in ("--rename-command", name, "")]


def assert_refused(site, url, remedy, **options):
    """By the check that a worker and `dlock check` begin with, and in the same words by a Lock."""
    site.configure(dlock_url=url, dlock_options=options)
    with pytest.raises(ConfigurationError, match=remedy) as at_start:
        site.store.weaknesses()
    assert not isinstance(at_start.value, StoreUnavailable)
    with pytest.raises(ConfigurationError) as in_use:
        Lock("k", app=site.app).acquire()
    assert str(in_use.value) == str(at_start.value)


@contextmanager
def weaknesses_of(url, prefix="p"):
    with closing(open_store(url, {}, prefix, 30)) as store:
        yield store.weaknesses()
        take(store)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), node_timeout=60) as group:
        yield group


@pytest.fixture(scope="module")
def sentinels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentinel")
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        yield group


@pytest.mark.xdist_group("mistaken cluster")
class TestCluster:
    @pytest.mark.parametrize("node", range(3))
    def test_named_as_a_plain_server(self, site, cluster, node):
        assert_refused(site, cluster.members[node].url, r"is a cluster.*redis\+cluster://")

    def test_before_it_has_formed(self, site, folder):
        with Cluster(folder).members[0] as node:
            assert_refused(site, node.url, "is a cluster")

    def test_with_a_database_number(self, site, cluster):
        url = f"redis+cluster://127.0.0.1:{cluster.members[0].port}/1"
        assert_refused(site, url, "no database")

    def test_one_shard_serves_a_prefix_with_a_hash_tag(self, cluster):
        with weaknesses_of(cluster.owner_of("{p}").url, "{p}") as weaknesses:
            assert not weaknesses

    def test_a_worker_stops_at_start_and_check_fails(self, site, cluster):
        site.configure(dlock_url=cluster.members[0].url)
        for process in site.celery("worker", "-P", "solo"), site.celery("dlock", "check"):
            assert process.wait(30)
            assert "is a cluster. Set dlock_url to redis+cluster://" in process.logs()


@pytest.mark.xdist_group("mistaken sentinel")
class TestSentinel:
    @pytest.mark.parametrize(
        ("scheme", "database"), [("redis", 0), ("redis", 1), ("redis+cluster", 0)]
    )
    def test_named_as_something_else(self, site, sentinels, scheme, database):
        url = f"{scheme}://127.0.0.1:{sentinels.sentinels[0].port}/{database}"
        assert_refused(site, url, "is a Sentinel.*sentinel://")

    def test_with_a_wrong_group(self, site, sentinels):
        assert_refused(site, sentinels.url, "Correct master_name", master_name="typo")

    def test_a_replica_named_as_the_server(self, site, sentinels):
        assert_refused(
            site, sentinels.replicas[0].url, "is a replica. Set dlock_url to its primary"
        )


@pytest.mark.parametrize(
    ("url", "options", "remedy"),
    [
        ("redis://{}/16", {}, "has no database of that number"),
        ("redis+cluster://{}", {}, "is no cluster. Set dlock_url to redis://"),
        ("sentinel://{}", {"master_name": "m"}, "is no Sentinel"),
    ],
)
def test_a_plain_server_under_a_wrong_url(site, redis_server, url, options, remedy):
    assert_refused(site, url.format(f"127.0.0.1:{redis_server.port}"), remedy, **options)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (without("EVAL", "EVALSHA"), "has scripting disabled"),
        (without("EVAL"), "has scripting disabled"),
        (without("ZREM", "HSET"), "lacks a command"),
    ],
)
def test_a_server_that_cannot_lock(site, folder, options, remedy):
    with Redis(folder, *options) as server:
        assert_refused(site, server.url, remedy)


def test_other_data_under_our_prefix(site, redis_server):
    redis_server.client.set(f"{site.conf['dlock_prefix']}:deadlines", "theirs")
    assert_refused(site, redis_server.url, "Choose another dlock_prefix")


def test_a_port_that_is_not_redis(site, proxy):
    proxy.rewrite_replies(b".+", b"HTTP/1.1 400 Bad Request\r\n\r\n")
    assert_refused(site, proxy.url, "Correct the host and port")


def test_one_mistaken_server_of_redlock_is_refused(folder):
    with Independent(folder) as group:
        store = open_store(group.url.replace("/0", "/16", 1), {}, "p", 30)
        with closing(store), pytest.raises(ConfigurationError, match="has no database"):
            store.weaknesses()


def test_a_version_that_is_too_old(proxy):
    proxy.rewrite_replies(rb"redis_version:\d", b"redis_version:4")
    with (
        pytest.raises(ConfigurationError, match=r"version 4.*Use Redis 5.0"),
        weaknesses_of(proxy.url),
    ):
        pass


def test_an_old_server_that_hides_its_version(site, proxy):
    proxy.rewrite_replies(rb"redis_version", b"_" * len("redis_version"))
    proxy.rewrite_replies(rb"^-NOSCRIPT.*", OLD_REDIS_SAYS)
    assert_refused(site, proxy.url, "is too old. Use Redis 5.0")


def test_a_service_that_hides_parts_of_info_locks(proxy):
    section = rb"\$\d+\r\n# %b.*?\r\n\r\n"
    proxy.rewrite_replies(section % b"Server", b"$0\r\n\r\n")
    proxy.rewrite_replies(section % b"Memory", b"-ERR section is not available\r\n")
    with weaknesses_of(proxy.url) as weaknesses:
        assert not weaknesses


def test_check_passes_on_replicas_without_wait_and_reports_the_weakness(site, folder):
    with (
        Redis(folder, "--repl-diskless-sync-delay", 0, *without("WAIT")) as primary,
        Redis(folder, "--replicaof", "127.0.0.1", primary.port),
    ):
        until(lambda: online_replicas(primary))
        check = site.celery("dlock", "check", dlock_url=primary.url)
        assert check.wait(30) == 0
        assert "has replicas but no WAIT" in check.logs()


def test_without_replicas_wait_is_not_missed(folder):
    with Redis(folder, *without("WAIT")) as server, weaknesses_of(server.url) as weaknesses:
        assert not weaknesses


def test_a_worker_that_meets_the_mistake_after_an_outage_fails_no_call(site, folder):
    with Redis(folder, "--databases", 1) as server, Proxy(server.port) as link:
        link.cut()
        worker = site.worker("solo", dlock_url=link.route(server.url).replace("/0", "/1"))
        link.heal()
        call = site.send()
        until(lambda: "has no database of that number" in worker.logs())
        server.command[-1] = "2"
        server.restart()
        assert call.get(30)
