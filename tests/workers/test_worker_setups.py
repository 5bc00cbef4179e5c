"""Workers that are not set up as usual: spawned children, and a task's own Strategy or Request."""

import os
import signal

import psutil
import pytest
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from celery_dlock import TaskSkipped
from harness.marks import on_both_stores
from harness.processes import until

# No lapse can explain what happens within a test's deadline.
LONG_LEASE = 60


@pytest.fixture(autouse=True)
def _policies(site):
    """`work` skips and `forgetful` waits, on the same keys."""
    site.configure(dlock_lease=LONG_LEASE)
    site.options("forgetful", on_contention="wait", lock_key="{key}")


def customize(site, **options):
    for task in "work", "forgetful":
        site.options(task, **options)


def skip_one_and_make_one_wait(site):
    holder = site.hold()
    skipped = site.send()
    with pytest.raises(TaskSkipped):
        skipped.get(30)
    waiter = site.app.tasks["forgetful"].delay("k")
    site.wait_for_waiters(1)
    site.open("go")
    holder.get(30)
    waiter.get(30)
    assert [note.id for note in site.seen("start")] == [holder.id, waiter.id]
    assert site.most_at_once() == 1
    return holder, skipped, waiter


def start_spawning_worker(site, slots):
    # A child has to import everything before it reports that it is up.
    site.worker(slots=slots, env={"SPAWN_CHILDREN": 1}, worker_proc_alive_timeout=60)


def assert_spawned(pid):
    assert "spawn_main" in " ".join(psutil.Process(pid).cmdline())


@on_both_stores
class TestSpawnedChildren:
    def test_exclude_each_other(self, site):
        start_spawning_worker(site, slots=2)
        holder, _, _ = skip_one_and_make_one_wait(site)
        assert_spawned(site.started(holder).pid)

    def test_a_killed_ones_key_is_freed_long_before_its_lease_ends(self, site):
        start_spawning_worker(site, slots=1)
        holder = site.hold()
        assert_spawned(pid := site.started(holder).pid)
        os.kill(pid, signal.SIGKILL)
        until(lambda: not site.status().holders, 20, "the key is free")
        with pytest.raises(WorkerLostError):
            holder.get(30)
        assert site.send().get(30) > site.started(holder).token

    def test_a_task_reenters_a_lock_on_the_app_that_the_child_imported(self, site):
        start_spawning_worker(site, slots=1)
        assert site.app.tasks["under_lock"].delay("k").get(30)
        assert_spawned(site.wait_for("start").pid)


@pytest.mark.parametrize("strategy", ["wrapping_strategy", "direct_strategy"])
def test_a_task_with_a_strategy_of_its_own_excludes_skips_and_waits(site, strategy):
    customize(site, Strategy=f"harness.app:{strategy}")
    worker = site.worker()
    calls = skip_one_and_make_one_wait(site)
    assert [note.id for note in site.seen("strategy")] == [call.id for call in calls]
    assert "Traceback" not in worker.logs()


def test_under_a_strategy_that_wraps_the_default_a_waiter_takes_no_slot(site):
    customize(site, Strategy="harness.app:wrapping_strategy")
    site.worker(slots=1)
    with site.held_elsewhere():
        waiter = site.app.tasks["forgetful"].delay("k")
        site.wait_for_waiters(1)
        assert site.send("another key").get(30)
    waiter.get(30)


def callbacks(site, result):
    return [note.callback for note in site.seen("request", id=result.id)]


def test_a_request_class_hears_only_of_calls_that_get_their_key(site):
    customize(site, Request="harness.app:ObservedRequest")
    site.worker()
    holder, skipped, waiter = skip_one_and_make_one_wait(site)
    until(lambda: callbacks(site, holder) and callbacks(site, waiter))
    assert callbacks(site, holder) == callbacks(site, waiter) == ["on_accepted"]
    assert not callbacks(site, skipped)


def test_a_request_class_hears_of_failures_retries_and_time_limits(site):
    customize(site, Request="harness.app:ObservedRequest")
    site.worker()
    failed = site.send("failed", fail=1)
    retried = site.send("retried", retry=[0])
    stuck = site.work.apply_async(["stuck"], {"gate": "never"}, time_limit=1)
    with pytest.raises(TimeLimitExceeded):
        stuck.get(30)
    for result, callback in (failed, "on_failure"), (retried, "on_retry"), (stuck, "on_timeout"):
        site.wait_for("request", id=result.id, callback=callback)
        assert callbacks(site, result)[0] == "on_accepted"
        assert callbacks(site, result).count(callback) == 1


def test_the_eventlet_pool_is_refused_with_a_remedy(site):
    worker = site.celery("worker", "-P", "eventlet")
    assert worker.wait() != 0
    assert "Start the worker with --pool=gevent" in worker.logs()
