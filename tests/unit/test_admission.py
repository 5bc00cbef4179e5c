"""Admission with a driver that only records, on a clock that the test moves."""

from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
from celery import Celery

from celery_dlock import LockedTask
from celery_dlock.config.runtime import Runtime
from celery_dlock.config.settings import Settings
from celery_dlock.execution.decision import Action, Decision
from celery_dlock.worker.admission import CHECK_TIMEOUT_EVERY, MAX_REPUBLISHING, Admission
from celery_dlock.worker.states import Event
from celery_dlock.worker.states import State as S

LEASE, TIMEOUT, REQUEUE_AFTER = 30, 100, 240


class Worker:
    """The driver and the wait queue of one admission. A key's first letter is its shard."""

    def __init__(self, monkeypatch, timeout=None, **settings):
        self.now, self.effects, self.waiters = 1000, [], []
        self._ids, self._positions = count(), count(1)
        for module in "admission", "call":
            monkeypatch.setattr(f"celery_dlock.worker.{module}.monotonic", lambda: self.now)
        options = {"on_contention": "wait", "lock_key": "{key}", "lock_wait_timeout": timeout}

        @Celery(set_as_current=False).task(base=LockedTask, shared=False, **options)
        def work(key): ...

        self._task = work
        self.store = store = SimpleNamespace(lease=LEASE, shard=lambda key: key[0])
        leases = SimpleNamespace(store=store, wait_queue=self, report_outage=lambda _: None)
        settings = Settings(requeue_after=REQUEUE_AFTER, **settings)
        self.admission = Admission(RecordingDriver(self), Runtime(settings, leases))
        self.admission.on_connect()

    def join(self, waiter):
        waiter.rank = waiter.rank or f"{next(self._positions):028x}"
        self.waiters.append(waiter)

    def leave(self, waiter):
        self.waiters.remove(waiter)

    def has_waiters(self, key):
        return any(waiter.key == key for waiter in self.waiters)

    def arrive(self, key="k", id=None, **header):
        request = mock.Mock(task=self._task, args=[key], kwargs={}, acknowledged=False)
        request.configure_mock(id=id or str(next(self._ids)), type="work", _payload=((), {}, {}))
        request.request_dict, request.revoked.return_value = {"dlock": header}, False
        return self.admission.on_arrival(request)

    def refuse(self, call, action=Action.WAIT, **more):
        self.admission.on_decision(call, Decision(action, call.find_key(), **more))
        return call

    def queued(self, keys):
        calls = [self.arrive(key) for key in keys]
        return [self.refuse(call) if call.state is S.DISPATCHED else call for call in calls]

    def after(self, seconds):
        self.now += seconds
        return self.admission.review()

    def given_to(self, effect):
        return [call for name, call in self.effects if name == effect]


class RecordingDriver:
    def __init__(self, worker):
        self._worker = worker

    def __getattr__(self, effect):
        def record(call):
            self._worker.effects.append((effect, call))
            if effect == "enqueue":
                call.join(self._worker, print)
            elif effect == "dequeue":
                call.leave(self._worker)

        return record


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


@pytest.fixture
def impatient(monkeypatch):
    return Worker(monkeypatch, timeout=TIMEOUT)


def states(*calls):
    return [call.state for call in calls]


def test_an_uncontended_call_is_only_dispatched_and_leaves_nothing(worker):
    for _ in range(2):
        call = worker.arrive()
        worker.admission.handle(call, Event.START)
    assert [effect for effect, _ in worker.effects] == ["dispatch_at_once"] * 2
    assert not worker.admission.calls


def test_calls_behind_a_keys_first_call_are_queued_after_it_in_order(worker):
    *calls, other = (worker.arrive(key) for key in "kkkx")
    assert states(*calls, other) == [S.DISPATCHED, S.BEHIND, S.BEHIND, S.DISPATCHED]
    worker.refuse(calls[0])
    calls.append(worker.arrive())
    assert worker.given_to("enqueue") == calls


@pytest.mark.parametrize(
    ("event", "state"),
    [
        (Event.START, S.QUEUED),
        (Event.DROP, S.QUEUED),
        (Event.REVOKE, S.QUEUED),
        (Event.KEY_CLOSED, S.QUEUED),
        (Event.STORE_DOWN, S.DEFERRED),
    ],
)
def test_however_the_first_call_leaves_the_pool_none_stays_behind(worker, event, state):
    first, second = worker.arrive(), worker.arrive()
    worker.admission.handle(first, event)
    assert second.state is state


@pytest.mark.parametrize("policy", ["skip", "retry"])
def test_a_call_that_does_not_wait_passes_the_waiters(worker, policy):
    worker.queued("k")
    assert worker.arrive(policy=policy).state is S.DISPATCHED


@pytest.mark.parametrize(
    ("action", "closed_for", "state"),
    [
        (Action.SKIP, 0, S.SETTLED),
        (Action.DROP, 0, S.SETTLED),
        (Action.RETRY, 0, S.REPUBLISHING),
        (Action.WAIT, 0, S.QUEUED),
        (Action.FOLLOW, 0, S.QUEUED),
        (Action.WAIT, 5, S.PAUSED),
        (Action.DEFER, 0, S.DEFERRED),
    ],
)
def test_where_each_decision_leads(worker, action, closed_for, state):
    assert worker.refuse(worker.arrive(), action, closed_for=closed_for).state is state


def test_a_paused_call_is_queued_once_its_key_opens(worker):
    call = worker.refuse(worker.arrive(), closed_for=5)
    worker.after(4)
    assert call.state is S.PAUSED
    worker.after(1)
    assert call.state is S.QUEUED


def test_an_outage_defers_the_calls_of_its_shard_alone(worker):
    a1, b1 = (worker.refuse(worker.arrive(key), Action.DEFER) for key in ("a1", "b1"))
    assert worker.after(1) == {"a": "a1", "b": "b1"}
    later = [worker.arrive(key) for key in ("a1", "a2", "c1")]
    assert states(*later) == [S.DEFERRED, S.DEFERRED, S.DISPATCHED]
    worker.admission.on_store_back("a")
    assert states(a1, *later[:2], b1) == [S.DISPATCHED, S.BEHIND, S.DISPATCHED, S.DEFERRED]


def test_a_shard_that_no_call_waits_for_is_tried_again(worker):
    worker.refuse(worker.arrive(), Action.DEFER).request.revoked.return_value = True
    assert worker.after(1) == {}
    assert worker.arrive().state is S.DISPATCHED


def test_a_timeout_counts_the_wait_in_other_workers(impatient):
    (fresh,), tired = impatient.queued("k"), impatient.arrive(waited=TIMEOUT - 10)
    impatient.after(9)
    assert impatient.given_to("check_timeout") == []
    impatient.after(1)
    assert states(fresh, tired) == [S.QUEUED, S.TIMING_OUT]


def test_a_successor_waits_on_with_its_rank_and_is_checked_again(impatient):
    (call,) = impatient.queued("k")
    rank = call.rank
    impatient.after(TIMEOUT)
    impatient.refuse(call, Action.FOLLOW)
    impatient.after(CHECK_TIMEOUT_EVERY / 2)
    assert (call.state, call.rank) == (S.QUEUED, rank)
    impatient.after(CHECK_TIMEOUT_EVERY / 2)
    assert call.state is S.TIMING_OUT


def test_no_call_times_out_while_its_shard_is_down(impatient):
    down, up = impatient.queued(["a1", "b1"])
    impatient.refuse(impatient.arrive("a2"), Action.DEFER)
    impatient.after(TIMEOUT)
    assert states(down, up) == [S.QUEUED, S.TIMING_OUT]


def test_a_deferred_call_is_probed_for_after_its_key_has_moved_to_another_shard(impatient):
    call = impatient.refuse(impatient.arrive("a1"), Action.DEFER)
    impatient.store.shard = lambda key: "promoted"
    assert impatient.after(TIMEOUT) == {"a": "a1"}
    impatient.admission.on_store_back("a")
    assert call.state is S.DISPATCHED


def test_a_back_off_lasts_while_the_key_is_closed_but_not_past_the_timeout(impatient):
    for closed_for, delay in (TIMEOUT - 1, TIMEOUT - 1), (TIMEOUT + 1, TIMEOUT):
        call = impatient.arrive(policy="retry")
        impatient.refuse(call, Action.RETRY, closed_for=closed_for)
        assert call.due_at - impatient.now == delay


def test_an_overflow_republishes_the_last_in_turn_on_the_newest_calls_keys(monkeypatch):
    worker = Worker(monkeypatch, max_waiting=3)
    _, second, _ = worker.queued("aab")
    worker.after(1)
    assert worker.given_to("republish") == []
    back = worker.arrive("a", rank="0" * 28)
    worker.after(1)
    assert worker.given_to("republish") == [second]
    assert back.state is S.QUEUED


def test_overdue_calls_are_republished_oldest_first_and_a_few_at_a_time(worker):
    calls = worker.queued("k" * (MAX_REPUBLISHING + 2))
    worker.after(REQUEUE_AFTER)
    assert worker.given_to("republish") == []
    for _ in range(2):
        worker.after(1)
        assert worker.given_to("republish") == calls[:-2]
    worker.admission.on_republished(calls[0], was_published=True)
    worker.after(1)
    assert worker.given_to("republish") == calls[:-1]
    assert worker.given_to("acknowledge") == calls[:1]


def test_a_failed_republish_does_not_starve_the_call(worker):
    call = worker.refuse(worker.arrive(policy="retry"), Action.RETRY, closed_for=9999)
    worker.after(REQUEUE_AFTER + 1)
    worker.admission.on_republished(call, was_published=False)
    worker.after(1)
    assert call.state is S.QUEUED
    assert worker.given_to("acknowledge") == []


def test_a_call_that_is_revoked_while_it_waits_or_in_the_pools_queue_is_forgotten(worker):
    (waiting,), in_pool = worker.queued("k"), worker.arrive("x")
    waiting.request.revoked.return_value = in_pool.request.acknowledged = True
    worker.after(1)
    assert worker.given_to("forget") == [waiting, in_pool]
    assert not worker.waiters


def test_a_disconnect_returns_what_waits_and_recalls_what_is_in_the_pool(worker):
    (queued,), in_pool, behind = worker.queued("k"), worker.arrive("x"), worker.arrive("x")
    assert worker.admission.on_disconnect() == [queued, behind]
    late = worker.arrive("y")
    assert worker.given_to("restore") == [queued, behind, late]
    worker.now += 10 * LEASE
    worker.admission.on_connect()
    assert worker.arrive("x").state is S.DISPATCHED
    worker.after(LEASE)
    assert in_pool.state is S.RECALLED
    worker.after(1)
    assert in_pool.state is S.RETURNED


@pytest.mark.parametrize("disconnects", [1, 2])
def test_calls_that_are_delivered_again_keep_their_order(worker, disconnects):
    first, second = worker.queued("kk")
    for _ in range(disconnects):
        worker.admission.on_disconnect()
        worker.admission.on_connect()
    again = [worker.arrive(id=call.request.id) for call in (second, first)]
    assert states(*again) == [S.QUEUED] * 2
    assert again[1].rank < again[0].rank < worker.arrive().rank
