"""Workers of this release beside those of the first, which is taken from the history."""

import pytest

from celery_dlock import TaskSkipped
from harness.first_release import released  # noqa: F401
from harness.marks import on_both_stores
from harness.processes import until


@on_both_stores
def test_old_and_new_workers_exclude_and_wake_each_other(site, released):  # noqa: F811
    site.configure(dlock_lease=60)
    site.options("class_based", on_contention="wait", lock_key="{key}")
    site.worker(arguments=["-Q", "old"], env=released)
    site.worker(arguments=["-Q", "new"])
    for first, second in ("old", "new"), ("new", "old"):
        holder = site.work.apply_async(["k"], {"gate": first}, queue=first)
        site.started(holder)
        with pytest.raises(TaskSkipped):
            site.work.apply_async(["k"], queue=second).get(30)
        waiter = site.app.send_task("class_based", ["k"], queue=second, headers={"org": "a"})
        site.wait_for_waiters(1)
        site.open(first)
        assert waiter.get(10) > holder.get(10)
        site.wait_until_free()
    assert site.most_at_once() == 1


@on_both_stores
@pytest.mark.parametrize("options", [{}, {"countdown": 1}])
def test_an_old_worker_ends_the_claim_of_a_new_sender(site, released, options):  # noqa: F811
    site.options(unique=True)
    first = site.work.apply_async(["k"], **options)
    assert site.work.apply_async(["k"], countdown=10).id == first.id
    site.worker(env=released)
    assert first.get(30)
    until(lambda: not site.status().holders)
    assert site.work.apply_async(["k"], **options).get(30) > first.get()
