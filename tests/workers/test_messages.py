"""Nothing in a message can stop a worker, and no failure of ours fails a call."""

import pytest
from celery import uuid
from hypothesis import example, given, settings

from harness.any_headers import headers
from harness.marks import on_both_stores, on_pools
from harness.processes import until


def publish(site, key, changes=(), body=None):
    """A message as any program could write it."""
    task_id = uuid()
    message = site.app.amqp.as_task_v2(task_id, "work", [key])
    with site.app.producer_or_acquire() as producer:
        queue = site.app.amqp.queues[site.conf["task_default_queue"]]
        headers = message.headers | dict(changes)
        producer.publish(
            body or message.body, queue.name, headers=headers, declare=[queue], **message.properties
        )
    return site.app.AsyncResult(headers["id"])


@on_pools("prefork", "threads")
def test_a_call_with_any_headers_waits_is_republished_and_runs(site, pool):
    site.options(on_contention="wait", lock_retry_delay=0.05, lock_retry_delay_max=0.1)
    site.configure(dlock_requeue_after=0.5)
    worker, calls = site.worker(pool), []

    @settings(max_examples=60)
    @given(headers)
    @example({"headers": "text"})
    def send(given):
        calls.extend((publish(site, key, given), given) for key in ("held", uuid()))

    with site.held_elsewhere("held"):
        send()
        site.wait_for("published", len(calls) // 2)
    until(lambda: all(call.ready() for call, _ in calls) or worker.status != "running", 60)
    assert [given for call, given in calls if call.state != "SUCCESS"] == []
    assert worker.status == "running"


@pytest.mark.parametrize("policy", ["skip", "wait"])
def test_a_call_with_a_malformed_body_fails_alone(site, policy):
    site.options(on_contention=policy)
    site.worker()
    publish(site, "k", body=[["k"], ["text"], {}])
    with pytest.raises(TypeError):
        publish(site, "k", body=[7, {}, {}]).get(30)
    assert publish(site, "k", body=[["k"], {}, None]).get(30)


@on_both_stores
def test_a_task_id_of_a_megabyte_waits_and_runs(site):
    site.options(on_contention="wait")
    site.worker()
    with site.held_elsewhere():
        call = publish(site, "k", {"id": "x" * 2**20})
        site.wait_for_waiters(1)
    until(call.ready)
    assert call.successful()


def test_a_task_id_that_is_no_utf8_is_no_outage(site):
    site.configure(result_backend=None)
    site.worker()
    publish(site, "k", {"id": "\ud800", "dlock": {"send": "a", "call": "b", "key": "k"}})
    site.wait_for("end")


def test_a_failure_of_our_own_defers_a_call(site):
    worker = site.worker(imports=["harness.out_of_descriptors"])
    call = site.send("secret")
    until(lambda: "OSError in acquire" in worker.logs())
    site.open("descriptors")
    assert call.get(30)
    assert "Too many" not in worker.logs()
