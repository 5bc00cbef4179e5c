"""`celery_dlock.testing` and its fixture, used as a user's tests would use them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, shared_task

from celery_dlock import (
    ConfigurationError,
    Lock,
    LockedTask,
    LockError,
    LockLost,
    LockTimeout,
    StoreUnavailable,
    TaskSkipped,
    key_status,
)
from celery_dlock.testing import FakeLocks
from harness.processes import free_port, until


@pytest.fixture
def app():
    """Its broker is not there, and is no store."""
    return Celery(broker=f"amqp://127.0.0.1:{free_port()}", set_as_current=False)


@pytest.fixture
def make(app):
    def make(body=lambda task: "ran", **options):
        @app.task(name="sync", base=LockedTask, bind=True, shared=False, **options)
        def sync(self, account):
            return body(self)

        return sync

    return make


def test_a_held_key_skips_that_call_only(dlock, make, app):
    sync = make()
    with dlock.held(sync.s(1)):
        assert dlock.is_held(sync.s(account=1))
        with pytest.raises(TaskSkipped):
            sync(1)
        assert sync.apply([1]).state == "REVOKED"
        app.conf.task_always_eager = True
        with pytest.raises(TaskSkipped):
            sync.delay(1).get()
        assert sync(2) == "ran"
    assert sync(1) == "ran"
    assert not dlock.is_held(sync.s(1))


@pytest.mark.parametrize("policy", ["retry", "wait"])
def test_a_held_key_takes_every_permit_and_times_a_waiter_out(dlock, make, policy):
    sync = make(on_contention=policy, lock_wait_timeout=0.01, lock_limit=3)
    with dlock.held(sync.s(1)), pytest.raises(LockTimeout):
        sync(1)


def test_a_waiter_runs_when_the_block_ends(dlock, make):
    sync = make(on_contention="wait")
    with ThreadPoolExecutor(1) as thread:
        with dlock.held(sync.s(1)):
            waiter = thread.submit(sync, 1)
            until(lambda: key_status(sync.s(1)).waiting)
        assert waiter.result(30) == "ran"


def test_a_key_given_as_text_keeps_a_lock_out(dlock):
    with dlock.held("k"):
        assert not Lock("k").acquire(blocking=False)
        with pytest.raises(LockError, match="held already"), dlock.held("k"):
            pass
        assert dlock.is_held("k")


def test_a_lost_lock_interrupts_the_body_on_the_spot(dlock, make):
    went_on = []
    sync = make(lambda task: went_on.append(dlock.lose(task.lock)))
    for _ in range(200):
        with pytest.raises(LockLost, match="is lost"):
            sync(1)
    assert not went_on
    assert not dlock.is_held(sync.s(1))


def test_a_body_that_continues_can_see_the_loss(dlock, make):
    sync = make(lambda task: dlock.lose(task.s(1)) or task.lock.lost, on_lock_lost="continue")
    assert sync(1) is True


def test_a_lock_reports_the_loss_on_release(dlock):
    with pytest.raises(LockLost), Lock("k") as lock:
        dlock.lose("k")
        assert lock.lost
    with pytest.raises(LockError, match="Nobody holds"):
        dlock.lose("k")


def test_no_body_runs_in_an_outage(dlock, make):
    sync = make()
    with dlock.outage():
        with pytest.raises(StoreUnavailable):
            sync(1)
        with pytest.raises(StoreUnavailable):
            Lock("k").acquire()
        assert isinstance(sync.apply([1]).result, StoreUnavailable)
        assert not dlock.is_held(sync.s(1))
    assert sync(1) == "ran"


def test_a_release_in_an_outage_leaves_no_key_behind(dlock):
    lock = Lock("k")
    lock.acquire()
    with dlock.outage():
        lock.release()
    assert not dlock.is_held("k")


def test_unique_sends_are_deduplicated(dlock, make, app):
    app.conf.update(broker_url="memory://", task_default_queue="nobody reads this")
    sync = make(unique=True)
    first = sync.delay(1)
    assert sync.delay(1).id == first.id
    with dlock.outage():
        assert sync.delay(1).id != first.id


def test_each_fake_starts_clean_and_the_real_settings_return(make):
    sync = make(lock_min_hold=3600)
    for _ in range(2):
        with FakeLocks():
            assert sync(1) == "ran"
            with pytest.raises(TaskSkipped):
                sync(1)
    with pytest.raises(ConfigurationError, match="dlock_url"):
        sync(1)


def test_a_shared_task_locks_in_the_current_app(dlock):
    @shared_task(base=LockedTask, name="shared")
    def shared(number):
        return shared.lock.key

    assert shared(1).startswith("shared:")
    with dlock.held(shared.s(1)), pytest.raises(TaskSkipped):
        shared(1)
