"""A task's own retries, and `lock_min_hold`: claims that turn fresh calls away."""

from itertools import pairwise

import pytest

from celery_dlock import TaskSkipped
from harness.marks import on_both_stores
from harness.processes import until
from harness.site import LEASE


def claims(site):
    return [claim.kind for claim in site.status(site.work.s("k")).claims]


def back_off(site, **script):
    """Send a call and wait until it is between two attempts."""
    call = site.work.apply_async(["k"], script, expires=script.pop("expires", None))
    until(lambda: claims(site) == ["retry"] and not site.status().holders)
    return call


@on_both_stores
@pytest.mark.parametrize("script", [{"retry": [LEASE * 2]}, {"fail": 1}])
def test_a_retry_keeps_the_key_through_a_back_off_longer_than_the_lease(site, script):
    site.options(autoretry_for=(ValueError,), default_retry_delay=LEASE * 2)
    site.worker()
    call = back_off(site, **script)
    skipped = 0
    while not call.ready():
        try:
            site.work("k", tag="fresh")
        except TaskSkipped:
            skipped += 1
    assert skipped
    assert site.tags()[:2] == [None, None]
    assert call.get(30)
    site.wait_until_free()
    assert site.send().get(30)


@on_both_stores
def test_a_fresh_message_is_skipped_until_the_retry_is_revoked(site):
    site.worker()
    call = back_off(site, retry=[600])
    with pytest.raises(TaskSkipped, match=f"retry of {call.id}"):
        site.send().get(30)
    call.revoke()
    assert site.send().get(30)


def test_a_revoke_from_a_process_without_the_task_frees_the_claim_too(site):
    site.worker()
    call = back_off(site, retry=[600])
    site.app.control.broadcast("revoke", arguments={"task_id": call.id})
    until(lambda: not claims(site))


def test_the_claim_ends_when_the_retry_expires(site):
    site.worker()
    back_off(site, retry=[600], expires=3)
    until(lambda: not claims(site))


@on_both_stores
def test_a_retry_that_is_later_than_its_claim_waits_and_runs(site):
    site.options(unique_for=0.5)
    first = site.worker()
    call = back_off(site, retry=[2])
    site.shut_down(first)
    first.wait()
    until(lambda: not claims(site))
    with site.held_elsewhere():
        site.worker()
        site.wait_for_waiters(1)
    assert call.get(30)


@on_both_stores
def test_min_hold_closes_the_key_to_fresh_calls_alone(site):
    site.options(lock_min_hold=600)
    site.worker()
    assert site.send(retry=[0], send={"tag": "successor"}).get(30)
    assert site.app.AsyncResult(site.wait_for("sent").id).get(30)
    site.wait_until_free()
    with pytest.raises(TaskSkipped, match="closed for another"):
        site.send().get(30)
    for _ in range(2):
        site.work.apply_async(["fixed"], task_id="fixed")
        until(lambda: site.seen("on_success", id="fixed") and not site.status("fixed").holders)
    until(lambda: "[fixed] skipped" in site.logs())
    with site.held_elsewhere():
        pass


def test_min_hold_does_not_let_waiters_through_that_a_restart_redelivered(site):
    site.options(lock_min_hold=600, on_contention="wait", acks_late=True)
    worker = site.worker()
    site.send().get(30)
    waiter = site.send()
    until(lambda: waiter.id in worker.logs())
    site.shut_down(worker)
    worker.wait()
    site.worker(slots=1)
    assert site.app.tasks["plain"].delay().get(30)
    assert len(site.seen("start")) == 1


def test_min_hold_lets_a_redelivery_pass(site):
    site.options(lock_min_hold=600, acks_late=True)
    site.worker()
    assert site.send(requeue=True).get(30)


@on_both_stores
def test_min_hold_collapses_a_backlog(site):
    site.options(lock_min_hold=600)
    backlog = [site.send() for _ in range(10)]
    site.worker(slots=1)
    until(lambda: all(call.ready() for call in backlog))
    assert len(site.seen("start")) == 1


@pytest.mark.parametrize("policy", ["wait", "retry"])
def test_min_hold_spaces_out_calls_that_must_all_run(site, policy):
    site.options(lock_min_hold=1, on_contention=policy, lock_retry_delay=0.1)
    site.worker()
    for call in [site.send() for _ in range(3)]:
        assert call.get(30)
    microseconds = [note.token for note in site.seen("start")]
    assert min(b - a for a, b in pairwise(microseconds)) > 990_000
