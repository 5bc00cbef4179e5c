"""A busy worker does not wait for the answer to a release, and loses nothing by that."""

import socket
from contextlib import closing, suppress

import pytest

from celery_dlock import StoreUnavailable
from celery_dlock.compat import threads
from celery_dlock.leases import manager, releases
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.prefork.ledger import LedgerReader, LedgerWriter
from celery_dlock.stores import descriptors, open_store
from celery_dlock.stores.base import AcquireRequest, Claim
from celery_dlock.stores.memory import MemoryStore
from harness.processes import until
from harness.proxy import Proxy

# So long that only a release can free a key within a test.
LEASE = 1000


@pytest.fixture
def always_busy(monkeypatch):
    monkeypatch.setattr(releases, "BUSY_WITHIN", float("inf"))


@pytest.fixture
def link(redis_server):
    with Proxy(redis_server.port, delay=0.05) as link:
        link.url = link.route(redis_server.url)
        yield link


@pytest.fixture
def leases(link, always_busy):
    with closing(LeaseManager(open_store(link.url, {}, "p", LEASE))) as leases:
        leases.release(take(leases, "warm-up"))
        yield leases
        link.heal()


@pytest.fixture
def no_second_tries(monkeypatch):
    monkeypatch.setattr(releases.Releases, "retry", lambda *args, **kwargs: True)


def take(leases, key="k"):
    hold = leases.acquire(AcquireRequest(key, new_id()))
    assert isinstance(hold, Hold), hold
    return hold


def test_a_release_returns_though_the_store_is_silent(leases, link, redis_server):
    hold = take(leases)
    link.stall()
    leases.release(hold, may_post=True)
    assert redis_server.client.exists("p:lock:k")
    link.heal()
    until(lambda: not redis_server.client.exists("p:lock:k"))


def test_a_release_that_is_lost_on_its_way_is_repeated(leases, link, redis_server):
    hold = take(leases)
    link.swallow_request_with(hold.owner.encode())
    leases.release(hold, may_post=True)
    until(lambda: not redis_server.client.exists("p:lock:k"))
    assert link.requests_lost == 1


def test_a_release_that_the_server_refuses_is_not_confirmed(leases, redis_server):
    hold, confirmed = take(leases), []
    redis_server.client.script_flush()
    leases.store.post_release("k", hold.owner, lambda: confirmed.append(True))
    assert leases.store.read("k").holders
    assert not confirmed


def test_an_acquire_is_not_refused_for_a_release_that_it_overtook(no_second_tries, leases, link):
    hold = take(leases)
    link.swallow_request_with(hold.owner.encode())
    leases.release(hold, may_post=True)
    assert take(leases).token > hold.token
    assert link.requests_lost == 1


def test_an_acquire_is_not_refused_for_a_deferred_release(no_second_tries, leases, redis_server):
    leases.release_later(take(leases), [Claim("done", "original", 60)])
    take(leases)
    assert redis_server.client.exists("p:claim:done:k")


def test_of_a_burst_of_releases_one_at_most_is_left_to_repeat(no_second_tries, leases):
    holds, repeated = [take(leases, str(number)) for number in range(4)], []
    leases.store.post_release = lambda key, owner, then: repeated.append(key)
    for hold in holds:
        leases.release(hold, may_post=True)
    assert repeated == ["0"]


def test_the_supervisor_is_not_asked_to_renew_a_posted_hold(no_second_tries, always_busy):
    store = MemoryStore(LEASE)
    store.post_release = lambda key, owner, then: None
    sender, receiver = socket.socketpair()
    with sender, receiver, closing(LeaseManager(store, LedgerWriter(sender))) as leases:
        hold, ledger = take(leases), LedgerReader(descriptors.receive(receiver))
        assert [bool(row.deadline) for row in ledger.rows()] == [True]
        leases.release(hold, may_post=True)
        assert [bool(row.deadline) for row in ledger.rows()] == [False]


def test_a_release_that_keeps_failing_holds_up_no_other():
    class OneShardDown(MemoryStore):
        def release(self, key, *args):
            if key == "dead":
                raise StoreUnavailable
            super().release(key, *args)

    store = OneShardDown(LEASE)
    pending = releases.Releases(store)
    for key in "dead", "healthy":
        store.acquire(AcquireRequest(key, key))
        pending.defer(Hold(key, key))
    for _ in range(2):
        with suppress(StoreUnavailable):
            pending.retry()
    assert not store.read("healthy").holders


def test_repeating_releases_makes_way_for_a_renewal(monkeypatch):
    monkeypatch.setattr(threads, "spawn", lambda *args: None)
    monkeypatch.setattr(manager, "RENEW_EVERY", 0)
    store, wakings = MemoryStore(LEASE), []
    monkeypatch.setattr(threads.Job, "wake", lambda job: wakings.append(True))
    leases = LeaseManager(store)
    for key in "ab":
        store.acquire(AcquireRequest(key, key))
        leases.release_later(Hold(key, key))
    leases.renew_if_due()
    assert ([key for key, _ in store.scan()], len(wakings)) == (["b"], 3)


def test_closing_makes_sure_of_a_posted_release(leases, link, redis_server):
    hold = take(leases)
    link.swallow_request_with(hold.owner.encode())
    leases.release(hold, may_post=True)
    leases.close()
    assert not redis_server.client.exists("p:lock:k")


def test_a_record_is_written_before_the_release_returns(leases, redis_server):
    leases.release(take(leases), [Claim("done", "original", 60)], may_post=True)
    assert redis_server.client.exists("p:claim:done:k")


def test_a_local_call_returns_with_its_key_free(site, link, redis_server, always_busy):
    site.configure(dlock_url=link.url, dlock_lease=LEASE)
    for _ in range(3):
        site.work("k")
        assert not redis_server.client.keys("*:lock:k")


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_equal_calls_in_one_slot_never_meet_the_hold_before_them(site, pool):
    # With kombu 5.5, threads stall for 10 s on any task whenever the prefetch count is used up.
    site.configure(task_ignore_result=True, dlock_lease=LEASE, worker_prefetch_multiplier=200)
    for _ in range(100):
        site.send()
    site.worker(pool, slots=1)
    site.wait_for("end", 100)
    site.wait_until_free()
