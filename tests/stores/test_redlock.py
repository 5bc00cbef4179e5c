"""Redlock when its servers disagree, die or freeze."""

import gc
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest
import redis

from celery_dlock import Lock, StoreUnavailable
from celery_dlock.errors import ConfigurationError
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import AcquireRequest, Claim, QueueEntry
from celery_dlock.stores.redis.link import Link
from celery_dlock.stores.redis.store import RedisStore
from harness.clusters import Independent
from harness.processes import until
from harness.store_suite import is_refused, take

# So long that a test which waited for one server's timeout would run out of its own.
LEASE = 1000


@pytest.fixture
def group(folder):
    with Independent(folder) as group:
        yield group


@pytest.fixture
def connect(group):
    with ExitStack() as stack:
        yield lambda where=group, lease=LEASE: stack.enter_context(
            closing(open_store(where.url, {}, "p", lease))
        )


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def alone(group, connect):
    """A plain store on each of the servers."""
    return [connect(server) for server in group.members]


def owners(store):
    return [holder.owner for holder in store.read("k").holders]


def has_undone_a_bid(server, prefix="p"):
    return server.client.exists(f"{prefix}:token") and not server.client.exists(f"{prefix}:lock:k")


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
def test_one_lost_server_neither_stops_locking_nor_is_waited_for(group, store, signal):
    group.members[0].kill(signal)
    for _ in range(20):
        owner, _ = take(store, claims=[Claim("c", "v", 30)])
        assert is_refused(store)
        assert store.renew([("k", owner)]) == {owner: True}
        store.release("k", owner)
    (weakness,) = store.weaknesses()
    assert f"{group.members[0].port}/0 is silent" in weakness


def test_a_dead_server_does_not_cost_a_new_connection_for_every_call(group, store, monkeypatch):
    group.members[0].kill()
    made, make = [], Link.__init__
    monkeypatch.setattr(Link, "__init__", lambda *args: made.append(args) or make(*args))
    for _ in range(20):
        store.read("k")
    assert not made


def test_our_part_of_a_failed_call_leaves_no_cyclic_garbage(store, alone, monkeypatch):
    def fail():
        for call in (store.ticket, lambda: alone[0].listen("inbox", 0)):
            with suppress(StoreUnavailable):
                call()

    def count_objects():
        return Counter(type(each).__name__ for each in gc.get_objects())

    def refuse(*args, **kwargs):
        raise redis.ConnectionError

    # Not dead servers: on some of its paths of failure, redis-py makes cycles of its own.
    monkeypatch.setattr(redis.Connection, "send_packed_command", refuse)
    gc.disable()
    try:
        before = count_objects()
        for _ in range(100):
            fail()
        grown = count_objects() - before
    finally:
        gc.enable()
    # A server's thread may still be working off the last few calls.
    assert grown["StoreUnavailable"] < 20
    assert grown["Connection"] < 20


def test_a_bad_argument_is_the_callers_error_and_stops_nothing(store):
    with pytest.raises(ValueError, match="NaN"):
        store.write("k", [Claim("c", "v", float("nan"))])
    take(store)


def test_a_request_that_is_outvoted_is_undone(group, store, alone):
    for server in alone[:2]:
        server.acquire(AcquireRequest("k", "rival"))
    assert is_refused(store)
    until(lambda: has_undone_a_bid(group.members[2]))


def test_a_request_that_reaches_no_majority_is_undone(group, store):
    for server in group.members[:2]:
        server.kill()
    with pytest.raises(StoreUnavailable, match="No majority"):
        take(store)
    until(lambda: has_undone_a_bid(group.members[2]))


def test_a_majority_that_comes_late_is_no_grant(connect, monkeypatch):
    def slow(method):
        return lambda *args: time.sleep(0.6) or method(*args)

    for name in ("try_acquire", "adopt_token"):
        monkeypatch.setattr(RedisStore, name, slow(getattr(RedisStore, name)))
    store = connect(lease=2)
    assert store.lease < 2
    with pytest.raises(StoreUnavailable):
        take(store)


def test_tokens_rise_when_the_majority_changes_and_clocks_differ(group, store, alone):
    ahead, _, behind = group.members
    alone[0].adopt_token("k", "nobody", alone[0].ticket() + 3600 * 10**6)
    behind.kill()
    owner, first = take(store)
    store.release("k", owner)
    behind.start()
    ahead.kill()
    assert take(store)[1] > first


def test_every_server_shows_the_token_that_the_holder_was_given(group, store, alone):
    group.members[0].kill("SIGSTOP")
    _, token = take(store)
    group.members[0].kill("SIGCONT")
    until(lambda: [h.token for each in alone for h in each.read("k").holders] == [token] * 3)


def test_a_grant_spreads_to_a_server_that_voted_against_it(group, store, alone):
    alone[0].enqueue(QueueEntry("k", "1"))
    owner, _ = take(store)
    until(lambda: owners(alone[0]) == [owner])
    group.members[1].kill()
    assert store.renew([("k", owner)]) == {owner: True}


def test_a_renewal_spreads_a_hold_to_a_server_that_has_forgotten_it(group, store, alone):
    owner, _ = take(store)
    until(lambda: all(owners(server) == [owner] for server in alone))
    group.members[0].restart()
    until(lambda: store.renew([("k", owner)]) and owners(alone[0]) == [owner])


@pytest.mark.parametrize("away", range(3))
def test_a_server_that_was_away_does_not_bring_back_an_old_claim(store, alone, away):
    for number, server in enumerate(alone):
        server.write("k", [Claim("queued", "old" if number == away else "new", 30)])
    alone[away].write("k", [Claim("removed", "old", 30)])
    for _ in range(50):
        claims = store.read("k", ["queued", "removed"]).claims
        assert {claim[:2] for claim in claims.values()} <= {("queued", "new")}


def test_a_split_vote_is_repeated_though_it_shows_a_tolerated_claim(store, alone, monkeypatch):
    def rivals_back_out(seconds):
        for server, owner in rivals:
            server.release("k", owner)

    for server in alone:
        server.write("k", [Claim("latest", "mine", 30)])
    rivals = [(server, take(server)[0]) for server in alone]
    monkeypatch.setattr("celery_dlock.stores.redlock.store.sleep", rivals_back_out)
    take(store, conditions={"latest": "mine"})


def test_callers_who_split_the_vote_do_not_wait_for_each_other(store, alone):
    rivals = [AcquireRequest("k", new_id()) for _ in alone]
    for server, request in zip(alone, rivals, strict=True):
        server.acquire(request)
    assert not any(store.acquire(AcquireRequest("k", new_id())).snapshot)
    for request in rivals[:2]:
        store.release("k", request.owner)
    take(store)


@pytest.mark.parametrize("servers", ["redis://a;redis://b", "redis://a;redis://b;redis://a"])
def test_fewer_than_three_servers_are_refused(servers):
    with pytest.raises(ConfigurationError, match="three or more different servers"):
        open_store(f"redlock+{servers}", {}, "p", 30)


def with_an_alias(group):
    first, second, _ = group.members
    return f"redlock+{first.url};{second.url};redis://localhost:{first.port}/1"


def test_two_databases_of_one_server_are_refused():
    with pytest.raises(ConfigurationError, match="three or more different servers"):
        open_store("redlock+redis://a/0;redis://a/1;redis://b", {}, "p", 30)


def test_one_server_under_two_names_is_refused_to_a_lock(site, group):
    site.configure(dlock_url=with_an_alias(group), dlock_lease=30)
    with pytest.raises(ConfigurationError, match=r"localhost.* one server"):
        Lock("k", app=site.app).acquire()
    until(lambda: has_undone_a_bid(group.members[1], site.conf["dlock_prefix"]))


def test_one_server_under_two_names_stops_the_worker_at_start(site, group):
    worker = site.celery("worker", "-P", "solo", dlock_url=with_an_alias(group))
    assert worker.wait(60)
    assert "are one server" in worker.logs()


def test_a_limit_above_one_stops_the_worker_at_start(site, group):
    site.configure(dlock_url=group.url)
    site.options(lock_limit=2)
    worker = site.celery("worker", "-P", "solo")
    assert worker.wait(60)
    assert "Task work: lock_limit: Redlock admits one holder only" in worker.logs()
