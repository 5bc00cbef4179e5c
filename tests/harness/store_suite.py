"""What every store must do. Subclass it with a `connect(lease)` fixture that opens clients."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import (
    ABSENT,
    AcquireRequest,
    Claim,
    Granted,
    QueueEntry,
    Refused,
    Removal,
)
from harness.processes import until

AWKWARD_KEYS = ["a/b", ".", "..", "%.", "a b\n", "ключ🔑", "{x}", "*?[", "a:b:c", "\0", "zookeeper"]


def clients_of(url, options=None):
    """The body of a `connect` fixture."""
    prefix, stores = new_id(), []

    def connect(lease):
        stores.append(open_store(url, options or {}, prefix, lease))
        return stores[-1]

    yield connect
    for store in stores:
        store.close()


def take(store, key="k", **fields):
    request = AcquireRequest(key, new_id(), **fields)
    answer = store.acquire(request)
    assert isinstance(answer, Granted), answer
    return request.owner, answer.token


def is_refused(store, key="k", **fields):
    return isinstance(store.acquire(AcquireRequest(key, new_id(), **fields)), Refused)


def hear(store, inbox):
    return until(lambda: store.listen(inbox, 0.1))[0]


class StoreSuite:
    @pytest.fixture
    def store(self, connect):
        return connect(30)

    def test_a_held_key_is_refused_with_its_holder(self, store):
        owner, token = take(store, label="a label")
        (holder,) = store.acquire(AcquireRequest("k", new_id())).snapshot.holders
        assert (holder.owner, holder.label) == (owner, "a label")
        assert holder.token <= token
        assert not is_refused(store, "another")

    def test_only_the_owner_releases_or_renews(self, store):
        owner, _ = take(store)
        store.release("k", "stranger")
        assert store.renew([("k", "stranger"), ("k", owner)]) == {"stranger": False, owner: True}
        assert is_refused(store)
        store.release("k", owner)
        assert store.renew([("k", owner)]) == {owner: False}
        assert not is_refused(store)

    def test_a_repeated_request_is_granted_once(self, store):
        request = AcquireRequest(
            "k", new_id(), conditions={"c": ABSENT}, claims=[Claim("c", "v", 30)]
        )
        assert store.acquire(request) == store.acquire(request)
        assert len(store.read("k").holders) == 1

    def test_tokens_rise_also_across_idle_times(self, store):
        tokens = []
        for _ in range(20):
            owner, token = take(store)
            tokens.append(token)
            store.release("k", owner)
        assert tokens == sorted(set(tokens))

    def test_tickets_rise(self, store):
        tickets = [store.ticket() for _ in range(5)]
        assert tickets == sorted(set(tickets))

    def test_a_limit_admits_that_many(self, store):
        owners = [take(store, limit=3)[0] for _ in range(3)]
        assert is_refused(store, limit=3)
        store.release("k", owners[1])
        assert is_refused(store, limit=1)
        assert not is_refused(store, limit=3)

    def test_a_hold_lapses_unless_it_is_renewed(self, connect):
        store = connect(1.5)
        (kept, _), (dropped, _) = take(store, "kept"), take(store, "dropped")
        since = time.monotonic()

        def has_lapsed():
            assert store.renew([("kept", kept)]) == {kept: True}
            store.sweep()
            return not store.read("dropped").holders

        until(has_lapsed)
        assert time.monotonic() - since > 1
        assert store.renew([("dropped", dropped)]) == {dropped: False}
        assert is_refused(store, "kept")

    def test_a_label_can_be_changed_but_revives_nothing(self, store):
        owner, _ = take(store)
        store.relabel("k", owner, "new")
        assert [holder.label for holder in store.read("k").holders] == ["new"]
        store.release("k", owner)
        store.relabel("k", owner, "newer")
        assert not store.read("k").holders

    def test_the_queue_goes_by_rank_and_keeps_newcomers_out(self, store):
        owner, _ = take(store)
        assert store.enqueue(QueueEntry("k", "2", label="second"))
        assert store.enqueue(QueueEntry("k", "1", label="first"))
        assert store.read("k").queue == ["first", "second"]
        store.release("k", owner)
        assert is_refused(store)
        assert is_refused(store, rank="2")
        assert until(lambda: store.enqueue(QueueEntry("k", "1", label="first")) == 0)
        take(store, rank="1")
        assert until(lambda: store.read("k").queue == ["second"])

    def test_a_release_wakes_the_first_waiter_alone(self, store):
        owner, _ = take(store)
        for rank in "12":
            until(lambda rank=rank: store.listen(f"inbox{rank}", 0.2) == [])
            store.enqueue(QueueEntry("k", rank, inbox=f"inbox{rank}"))
        store.release("k", owner)
        assert hear(store, "inbox1") == "1"
        assert not store.listen("inbox2", 0.1)
        store.dequeue("k", "1")
        assert hear(store, "inbox2") == "2"

    def test_a_claim_refuses_until_it_expires(self, store):
        store.write("k", [Claim("closed", "a value", 1)])
        view = store.acquire(
            AcquireRequest("k", new_id(), conditions={"other": ABSENT, "closed": ABSENT})
        ).snapshot
        assert [(c.name, c.value) for c in view.claims.values()] == [("closed", "a value")]
        assert not view.holders
        assert not is_refused(store, "another key", conditions={"closed": ABSENT})
        until(lambda: not is_refused(store, conditions={"closed": ABSENT}))

    def test_a_condition_tolerates_its_own_value_or_no_claim(self, store):
        store.write("k", [Claim("latest", "mine", 30), Claim("blank", "", 30)])
        assert is_refused(store, conditions={"latest": "min"})
        assert is_refused(store, conditions={"blank": ABSENT})
        assert is_refused(store, conditions={"latest": "mine", "blank": "mine"})
        conditions = {"missing": "mine", "latest": "mine"}
        take(store, conditions=conditions, claims=[Claim("new", "v", 30)])
        assert store.read("k", ["new"]).claims["new"].value == "v"
        take(store, "unused", conditions=conditions)

    def test_a_refusal_shows_the_claims_that_passed_too(self, store):
        store.write("k", [Claim(name, "mine", 30) for name in "ab"])
        owner, _ = take(store)
        request = AcquireRequest("k", new_id(), conditions={"a": "mine", "c": ABSENT})
        holders, _, claims = store.acquire(request).snapshot
        assert ([holder.owner for holder in holders], list(claims)) == ([owner], ["a"])
        store.enqueue(QueueEntry("k", "1"))
        store.release("k", owner)
        until(lambda: store.enqueue(QueueEntry("k", "1")) == 0)
        assert is_refused(store, rank="1", conditions={"a": "other"})
        take(store, rank="1", conditions={"a": "mine"})

    def test_claims_go_with_a_grant_and_a_release_but_not_with_a_refusal(self, store):
        owner, _ = take(store, claims=[Claim("a", "1", 30)])
        assert is_refused(store, claims=[Claim("b", "2", 30)])
        assert list(store.read("k", "abc").claims) == ["a"]
        store.release("k", owner, [Claim("a"), Claim("c", "3", 30)])
        assert list(store.read("k", "abc").claims) == ["c"]

    def test_a_write_can_depend_on_the_values_of_claims(self, store):
        assert not store.write("k", [Claim("a", "1", 30)], {"b": "2"})
        assert store.write("k", [Claim("b", "2", 30)], {"b": ABSENT})
        assert not store.write("k", [Claim("a", "1", 30)], {"b": ABSENT})
        assert not store.write("k", [Claim("a", "1", 30)], {"c": ABSENT, "b": "other"})
        assert store.write("k", [Removal("b"), Claim("c", "3", 30)], {"c": ABSENT, "b": "2"})
        assert list(store.read("k", "abc").claims) == ["c"]

    def test_a_removal_can_depend_on_how_the_value_ends(self, store):
        store.write("k", [Claim(name, "by one", 30) for name in "abc"])
        store.write("k", [Removal("a", " one"), Removal("b", " two")])
        take(store, claims=[Removal("b", "by"), Removal("c", "one")])
        assert list(store.read("k", "abc").claims) == ["b"]

    def test_any_text_is_a_key_of_its_own(self, store):
        for key in AWKWARD_KEYS:
            take(store, key, claims=[Claim("c", "v", 30)])
        found = dict(store.scan())
        assert sorted(found) == sorted(AWKWARD_KEYS)
        assert {(len(view.holders), len(view.claims)) for view in found.values()} == {(1, 1)}

    def test_a_scan_can_be_limited_to_one_key(self, store):
        for key in [*AWKWARD_KEYS, "c", "b:c"]:
            take(store, key, claims=[Claim("c", key, 30)])
        for key in [*AWKWARD_KEYS, "c"]:
            ((found, view),) = store.scan(only=key)
            assert (found, len(view.holders), view.claims["c"].value) == (key, 1, key)
        assert not list(store.scan(only="unused"))

    def test_a_scan_finds_all_of_more_than_a_batch(self, store):
        store.write("k", [Claim(f"c{number}", "v", 60) for number in range(600)])
        for key in "abc":
            store.write(key, [Claim("c", key, 60)])
        found = {key: len(view.claims) for key, view in store.scan()}
        assert found == {"k": 600, "a": 1, "b": 1, "c": 1}

    def test_a_posted_release_takes_effect_and_is_confirmed(self, store):
        confirmed = []
        for number in range(3):
            owner, _ = take(store)
            store.post_release("k", owner, lambda number=number: confirmed.append(number))
            until(lambda: not store.read("k").holders)
        assert confirmed == [0, 1, 2]

    def test_racing_clients_hold_one_at_a_time(self, connect):
        inside, tokens = threading.Lock(), []

        def contend(store):
            while len(tokens) < 100:
                request = AcquireRequest(
                    "k", new_id(), conditions={"c": ABSENT} if len(tokens) % 2 else {}
                )
                if isinstance(answer := store.acquire(request), Granted):
                    assert inside.acquire(blocking=False)
                    tokens.append(answer.token)
                    time.sleep(0.001)
                    inside.release()
                    store.release("k", request.owner)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(contend, [connect(30) for _ in range(4)]))
        assert tokens == sorted(set(tokens))
