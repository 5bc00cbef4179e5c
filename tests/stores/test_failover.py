"""What keeps a hold alive, and a rival out, while a key moves from one Redis to another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from time import monotonic

import pytest

from celery_dlock import StoreUnavailable
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.stores import open_store
from celery_dlock.stores.base import AcquireRequest, Claim, QueueEntry, Refused
from harness.clusters import QUICK_SYNC, Cluster, SentinelGroup, online_replicas
from harness.processes import free_port, until
from harness.proxy import Proxy
from harness.servers import Redis
from harness.store_suite import hear, is_refused, take


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    def connect(where, lease=30):
        store = open_store(where.url, getattr(where, "options", {}), "p", lease)
        return stack.enter_context(closing(store))

    return connect


@pytest.fixture
def pair(folder):
    """A primary, its replica, and the link between them."""
    with (
        Redis(folder, *QUICK_SYNC) as primary,
        Proxy(primary.port) as link,
        Redis(folder, "--replicaof", "127.0.0.1", link.port) as replica,
    ):
        until(lambda: online_replicas(primary))
        yield primary, replica, link


def waits(server):
    return server.client.info("commandstats").get("cmdstat_wait", {}).get("calls", 0)


@pytest.mark.parametrize("write", ["grant", "renewal", "claim", "read"])
def test_a_write_counts_only_once_the_replica_has_it(pair, connect, write):
    primary, _, link = pair
    store = connect(primary)
    owner, _ = take(store)
    calls = {
        "grant": lambda: take(store, "another"),
        "renewal": lambda: store.renew([("k", owner)]),
        "claim": lambda: store.release("k", owner, [Claim("done", "v", 30)]),
        "read": lambda: store.read("k"),
    }
    before = waits(primary)
    link.stall()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(calls[write])
        until(lambda: call.done() or waits(primary) > before + 1)
        assert not call.done()
        link.heal()
        call.result()


def epoch_of(store):
    store.read("k")
    return store.epoch("k")


def test_processes_agree_on_an_epoch_until_a_promotion_or_a_restart(folder, connect):
    with Redis(folder, *QUICK_SYNC) as primary, Redis(folder) as replica:
        store = connect(primary)
        epochs = [epoch_of(store)]
        replica.client.replicaof("127.0.0.1", primary.port)
        until(lambda: online_replicas(primary))
        assert epoch_of(connect(primary)) == epochs[0]

        replica.client.replicaof("NO", "ONE")
        epochs.append(epoch_of(connect(replica)))
        primary.client.replicaof("127.0.0.1", replica.port)
        until(lambda: primary.client.info("replication")["master_link_status"] == "up")
        primary.client.replicaof("NO", "ONE")
        epochs.append(epoch_of(connect(primary)))
        until(lambda: epoch_of(store) == epochs[-1])

        primary.client.save()
        primary.restart()
        epochs.append(epoch_of(store))
        assert len(set(epochs)) == 4


def test_a_server_with_a_replica_and_no_wait_command_locks(folder, connect):
    with (
        Redis(folder, *QUICK_SYNC, "--rename-command", "WAIT", "") as primary,
        Redis(folder, "--replicaof", "127.0.0.1", primary.port),
    ):
        until(lambda: online_replicas(primary))
        store = connect(primary)
        owner, _ = take(store)
        assert is_refused(connect(primary))
        assert store.renew([("k", owner)]) == {owner: True}
        store.release("k", owner, [Claim("done", "v", 30)])
        assert list(store.read("k", ["done"]).claims) == ["done"]


def test_a_replica_that_joins_does_not_stand_in_for_one_that_was_promoted(
    pair, folder, connect, monkeypatch
):
    monkeypatch.setattr("celery_dlock.stores.redis.server.RECOUNT_INTERVAL", 1000)
    primary, promoted, _ = pair
    with Redis(folder) as newcomer, ThreadPoolExecutor(1) as thread:
        store = connect(primary)
        take(store, "before")
        promoted.client.replicaof("NO", "ONE")
        newcomer.client.replicaof("127.0.0.1", primary.port)
        until(lambda: [r["port"] for r in online_replicas(primary)] == [newcomer.port])
        before = waits(primary)
        grant = thread.submit(take, store)
        until(lambda: grant.done() or waits(primary) > before + 1)
        assert waits(primary) > before + 1


def test_a_lone_server_waits_for_nobody(redis_server, connect):
    store = connect(redis_server)
    store.renew([("k", take(store)[0])])
    assert not waits(redis_server)


def test_a_dead_replica_is_not_waited_for_for_ever(pair, connect):
    primary, replica, _ = pair
    store = connect(primary)
    owner, _ = take(store)
    replica.kill()
    assert store.renew([("k", owner)]) == {owner: True}


def test_the_check_names_what_replicas_leave_open_and_the_setting_that_narrows_it(pair, connect):
    primary, _, _ = pair
    store = connect(primary)
    (weakness,) = store.weaknesses()
    assert all(words in weakness for words in ("cut off", "lagged", "min-replicas-to-write"))
    primary.client.config_set("min-replicas-to-write", 1)
    (weakness,) = store.weaknesses()
    assert "min-replicas-to-write" not in weakness


@pytest.fixture
def group(folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        yield group


def forbid_demotion(server):
    """Sentinel would turn it into a replica after some seconds, and so end the race by itself."""
    server.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")


def test_a_primary_that_sentinel_has_replaced_is_left_though_it_still_answers(group, connect):
    caller, reader, listener, old = *(connect(group, 8) for _ in range(3)), group.primary
    take(caller, "before")
    reader.read("k")
    listener.listen("inbox", 0)
    forbid_demotion(old)
    group.order_failover()
    group.wait_for_successor(old)
    store = connect(group)
    owner, _ = take(store)
    assert is_refused(caller)
    until(lambda: reader.read("k").holders)

    old.kill()
    until(lambda: listener.listen("inbox", 0.1) is None)
    store.enqueue(QueueEntry("k", "1", inbox="inbox"))
    store.release("k", owner)
    assert hear(listener, "inbox") == "1"


def test_nothing_is_granted_between_a_promotion_and_its_announcement(group, connect):
    group.replicas[0].client.execute_command("REPLICAOF", "NO", "ONE")
    forbid_demotion(group.replicas[0])
    until(lambda: not online_replicas(group.primary))
    with pytest.raises(StoreUnavailable, match="replicas did not acknowledge"):
        take(connect(group, 4))


@pytest.mark.parametrize("sentinel_is_behind", [False, True])
def test_a_returning_server_does_not_acknowledge_for_the_replica_that_sentinel_promoted(
    group, folder, connect, sentinel_is_behind
):
    """After two failovers in a row, the first primary comes back as a replica of the second."""
    replaced, (promoted,), (sentinel,) = group.primary, group.replicas, group.sentinels
    if sentinel_is_behind:
        promoted.client.replicaof("127.0.0.1", free_port())
        sentinel.restart()
        until(lambda: sentinel.client.sentinel_slaves(group.NAME)[0]["runid"])
    promoted.client.replicaof("NO", "ONE")
    forbid_demotion(promoted)
    with Redis(folder, "--replicaof", "127.0.0.1", replaced.port) as returned:
        until(lambda: [r["port"] for r in online_replicas(replaced)] == [returned.port])
        store = connect(group, 2)
        for call in take, lambda store: store.read("k"), lambda store: store.write("k", []):
            with pytest.raises(StoreUnavailable, match="replicas did not acknowledge"):
                call(store)


def test_locking_outlasts_its_sentinels(group, connect):
    group.url = f"sentinel://127.0.0.1:{free_port()};{group.url}"
    store = connect(group)
    owner, _ = take(store)
    group.sentinels[0].kill()
    asked = group.servers[0].client.info("commandstats")["cmdstat_info"]["calls"]

    def has_counted_replicas_again():
        nonlocal asked
        assert store.renew([("k", owner)]) == {owner: True}
        asked += 1
        return group.servers[0].client.info("commandstats")["cmdstat_info"]["calls"] > asked

    until(has_counted_replicas_again)


def test_a_name_that_sentinel_does_not_know_is_in_the_error(group, connect):
    group.options = {"master_name": "misspelt"}
    with pytest.raises(StoreUnavailable, match="no node knows 'misspelt'"):
        connect(group, 2).ticket()


@pytest.fixture
def cluster(folder):
    with Cluster(folder, node_timeout=60) as cluster:
        yield cluster


def name_of(cluster, key):
    return next(name for node in cluster.members for name in node.client.keys(f"*:lock:{key}"))


def test_keys_spread_over_the_shards_and_stay_locked_while_their_slot_moves(cluster, connect):
    store, hasty, stale = connect(cluster), connect(cluster, 1), connect(cluster)
    for number in range(300):
        take(store, f"spread{number}")
    assert all(len(node.client.keys("*:lock:*")) > 60 for node in cluster.members)

    owner, token = take(store)
    stale.read("k")
    for _ in cluster.move_slot(name_of(cluster, "k")):
        with suppress(StoreUnavailable):
            assert isinstance(hasty.acquire(AcquireRequest("k", new_id())), Refused)
    assert is_refused(stale)
    assert store.renew([("k", owner)]) == {owner: True}
    store.release("k", owner)
    assert take(store)[1] > token
    assert len(list(store.scan())) == 301


def test_a_frozen_shard_does_not_cost_the_holds_on_the_others(cluster, connect, stack):
    leases = stack.enter_context(closing(LeaseManager(connect(cluster, 6))))
    holds = [leases.acquire(AcquireRequest(str(number), new_id())) for number in range(12)]
    shards = {hold: cluster.owner_of(name_of(cluster, hold.key)) for hold in holds}
    frozen = cluster.members[1]
    frozen.kill("SIGSTOP")
    since = monotonic()
    spared = [hold for hold in holds if shards[hold] is not frozen]
    until(lambda: any(h.lost for h in spared) or spared[0].deadline > since + 10)
    assert [hold for hold in holds if not hold.lost] == spared != holds
    frozen.kill("SIGCONT")
