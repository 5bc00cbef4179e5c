"""Nothing in a message can stop a worker, and no failure of ours fails a call."""

import json

import pytest
from celery import uuid
from hypothesis import example, given, settings
from hypothesis import strategies as st

from celery_dlock.config.settings import read_header_rules
from celery_dlock.leases.label import read_label, write_label
from celery_dlock.messages.delivery import Delivery
from celery_dlock.messages.header import Header, fields_of, read_header
from harness.marks import on_both_stores, on_pools
from harness.processes import until

texts = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from(
    ["text", "a b", "a:b", "0" * 32, "f" * 60, "x" * 101, "wait", "retry", "rejected", "\ud800"]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


ours = some_of(**dict.fromkeys(Header._fields, texts | anything)) | anything
headers = some_of(
    dlock=ours,
    headers=some_of(dlock=ours, org=anything) | anything,
    **{
        "x-death": st.lists(
            some_of(reason=st.just("rejected"), count=anything) | anything, max_size=2
        )
        | anything
    },
    **dict.fromkeys(
        ("retries", "parent_id", "replaced_task_nesting", "dlock_orders", "org", "sent_at"),
        anything,
    ),
)


@settings(max_examples=300)
@given(headers)
@example({"headers": "text"})
def test_any_headers_are_read_and_can_be_written_again(given):
    delivery = Delivery.of_message("id", given)
    context = read_header_rules({}).context_of(delivery.custom_headers)
    label = write_label("task", "id", delivery.identity, delivery.header.call, context)
    assert read_label(label.encode().decode()).context == context
    assert not delivery.is_successor_of("an owner", "another id")
    written = json.loads(json.dumps({"dlock": fields_of(delivery.header)}, allow_nan=False))
    assert fields_of(read_header(written)) == fields_of(delivery.header)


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
def test_a_call_with_any_headers_waits_goes_round_and_runs(site, pool):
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
        site.wait_for_line(1)
    until(call.ready)
    assert call.successful()


def test_a_task_id_that_is_no_utf8_is_no_outage(site):
    site.configure(result_backend=None)
    site.worker()
    publish(site, "k", {"id": "\ud800", "dlock": {"send": "a", "call": "b", "key": "k"}})
    site.wait_for("end")


def test_a_failure_of_our_own_puts_a_call_off(site):
    worker = site.worker(imports=["harness.out_of_descriptors"])
    call = site.send("secret")
    until(lambda: "OSError in acquire" in worker.logs())
    site.open("descriptors")
    assert call.get(30)
    assert "Too many" not in worker.logs()
