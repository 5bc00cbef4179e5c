"""The background jobs of a lease manager outlive an error, and can run without their threads."""

import threading
from contextlib import closing

import pytest

from celery_dlock.leases.ids import new_id
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.leases.wait_queue import WaitQueue
from celery_dlock.leases.waiter import Waiter
from celery_dlock.stores.base import AcquireRequest
from celery_dlock.stores.memory import MemoryStore
from harness.processes import until


class Flaky:
    """Fails twice, and then does what the function does."""

    def __init__(self, function=lambda: None):
        self._function, self._failures = function, 2
        self.has_worked = threading.Event()

    def __call__(self, *args):
        if self._failures:
            self._failures -= 1
            raise ZeroDivisionError
        self.has_worked.set()
        return self._function(*args)


def managing(lease):
    return closing(LeaseManager(MemoryStore(lease)))


def errors(caplog, thread):
    message = f"The lock {thread} failed, and carries on."
    return [record.exc_info[0] for record in caplog.records if record.getMessage() == message]


def test_the_sweeper_carries_on(caplog):
    with managing(lease=0.1) as leases:
        leases.store.sweep = sweep = Flaky()
        leases.start()
        assert sweep.has_worked.wait(20)
    assert errors(caplog, "sweeper") == [ZeroDivisionError]


def test_the_watchdog_carries_on(caplog):
    with managing(lease=1000) as leases:
        hold = leases.acquire(AcquireRequest("k", new_id()))
        hold.interrupt = interrupt = Flaky()
        hold.loss = "as told"
        assert interrupt.has_worked.wait(20)
    assert errors(caplog, "watchdog") == [ZeroDivisionError]


def test_the_renewer_carries_on(caplog):
    with managing(lease=1000) as leases:
        hold = leases.acquire(AcquireRequest("k", new_id()))
        leases.store.release = Flaky(leases.store.release)
        leases.release_later(hold)
        until(lambda: not leases.store.read("k").holders)
    assert errors(caplog, "renewer") == [ZeroDivisionError]


@pytest.mark.parametrize("method", ["ticket", "enqueue", "listen"])
def test_the_wait_queue_carries_on(method, caplog):
    with managing(lease=1000) as leases:
        store, turn = leases.store, threading.Event()
        setattr(store, method, flaky := Flaky(getattr(store, method)))
        hold = leases.acquire(AcquireRequest("k", new_id()))
        leases.wait_queue.join(Waiter("k", 1, turn.set))
        assert flaky.has_worked.wait(20)
        leases.release(hold)
        assert turn.wait(20)
    assert errors(caplog, "wait queue") == [ZeroDivisionError] * 2


def test_a_waiter_counts_from_joining_to_leaving_and_rounds_need_no_thread():
    queue, turns = WaitQueue(MemoryStore(1000)), []
    queue.run_in_thread = lambda name, one_round: None
    queue.join(Waiter("other", 1, lambda: None))
    queue.join(waiter := Waiter("k", 1, lambda: turns.append("k"), needs_slot=True))
    assert (queue.has_waiters("k"), queue.has_waiters("other")) == (True, False)
    while queue.sync_next(block=False):
        pass
    assert (turns, queue.has_waiters("k")) == (["k"], True)
    queue.leave(waiter)
    assert not queue.has_waiters("k")
