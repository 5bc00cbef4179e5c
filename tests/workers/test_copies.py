"""Never twice: the copies that a broker makes of a message."""

import json

import pytest
from kombu import Queue

from celery_dlock import TaskSkipped
from harness.marks import on_both_stores, on_rabbitmq
from harness.processes import until
from harness.proxy import Proxy

DROPPED = "it is a copy of a finished run"


@pytest.fixture
def impatient(site):
    """The Redis broker, with a visibility timeout of a second and a worker that enforces it."""
    site.configure(broker_transport_options={"visibility_timeout": 1})
    with site.app.connection_for_read() as connection:
        yield lambda: connection.default_channel.qos.restore_visible(interval=1)


def kinds_of_claims(site):
    return [name.partition("-")[0] for _, view in site.store.scan() for name in view.claims]


@on_both_stores
@pytest.mark.parametrize(("policy", "limit"), [("skip", 1), ("wait", 1), ("wait", 2)])
def test_a_task_that_outlasts_the_visibility_timeout_runs_once(site, impatient, policy, limit):
    site.options(acks_late=True, track_started=True, on_contention=policy, lock_limit=limit)
    worker = site.worker()
    original = site.hold(fail=1)
    until(lambda: impatient() or worker.logs().count("received") > 3)
    assert original.state == "STARTED"
    site.open("go")
    until(lambda: DROPPED in worker.logs())
    with pytest.raises(ValueError, match="as told"):
        original.get(30)
    assert len(site.seen("start")) == 1


@on_both_stores
def test_a_countdown_of_several_visibility_timeouts_runs_once(site, impatient):
    worker = site.worker()
    call = site.work.apply_async(["k"], countdown=4)
    until(lambda: impatient() or site.seen("start"))
    received = worker.logs().count("received")
    assert received > 2
    until(lambda: worker.logs().count(DROPPED) >= received - 1)
    assert [note.token for note in site.seen("start")] == [call.get(30)]


def test_an_original_that_was_prefetched_for_too_long_and_its_copy_run_once(site, impatient):
    worker = site.worker(slots=1)
    site.app.tasks["plain"].delay(gate="go")
    site.wait_for("plain")
    call = site.send()
    until(lambda: impatient() or worker.logs().count(f"[{call.id}] received") > 1)
    site.open("go")
    until(lambda: DROPPED in worker.logs())
    assert len(site.seen("start")) == 1


@on_both_stores
@on_rabbitmq
def test_what_rabbitmq_redelivers_while_it_runs_runs_once(site):
    site.options(acks_late=True)
    with Proxy(site.broker.port) as link:
        site.worker(broker_url=link.route(site.broker.url))
        original = site.hold()
        link.cut()
        second = site.worker()
        site.wait_for_waiters(1)
        site.open("go")
        until(lambda: DROPPED in second.logs())
    assert [note.token for note in site.seen("start")] == [original.get(30)]


@on_rabbitmq
def test_a_call_that_the_pool_had_queued_when_the_connection_dropped_runs_once(site):
    with Proxy(site.broker.port) as link:
        worker = site.worker("threads", slots=1, broker_url=link.route(site.broker.url))
        plain = site.app.tasks["plain"]
        plain.delay(gate="go")
        site.wait_for("plain")
        call = site.send()
        until(lambda: call.id in worker.logs())
        link.drop()
        until(lambda: worker.logs().count(f"[{call.id}] received") == 2)
        site.open("go")
        assert plain.delay().get(30)
    assert len(site.seen("start")) == 1


def test_a_call_that_a_rate_limit_held_up_and_its_copy_run_once(site, impatient):
    site.options(rate_limit="0.4/s")
    worker = site.worker()
    site.send("first")
    call = site.send()
    until(lambda: impatient() or worker.logs().count(f"[{call.id}] received") > 1)
    until(lambda: DROPPED in worker.logs())
    assert len(site.seen("start", id=call.id)) == 1


@on_rabbitmq
def test_a_message_that_a_dead_letter_queue_returns_runs_again_also_after_a_back_off(site):
    name = site.conf["task_default_queue"]
    dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{name}-later"}
    back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name, "x-message-ttl": 2000}
    site.configure(task_queues=[Queue(name, queue_arguments=dead)])
    site.configure(task_acks_late=True, task_acks_on_failure_or_timeout=False)
    site.options(on_contention="retry", lock_retry_delay_max=1)
    with site.app.connection_for_write() as connection:
        Queue(f"{name}-later", queue_arguments=back)(connection).declare()
    worker = site.worker()
    site.send(fail=1)
    site.wait_for("on_failure")
    with site.held_elsewhere():
        until(lambda: worker.logs().count("received") > 2)
    site.wait_for("start", 2)


def test_a_terminate_finds_the_run_and_not_its_waiting_copy(site):
    site.options(acks_late=True)
    original = site.send(gate="never")
    message = queued_message(site)
    site.worker()
    site.started(original)
    publish(site, message, "copy", redelivered=True)
    site.wait_for_waiters(1)
    original.revoke(terminate=True, signal="SIGKILL")
    site.wait_until_free()


@on_both_stores
@on_rabbitmq
def test_an_attempt_that_dies_after_its_retry_was_sent_starts_no_second_series_of_retries(site):
    site.options(acks_late=True)
    doomed = site.worker()
    call = site.send(retry=[1], on_retry_die=True)
    doomed.wait()
    worker = site.worker()
    until(lambda: DROPPED in worker.logs())
    assert call.get(30)
    assert [note.retries for note in site.seen("start")] == [0, 1]


def queued_message(site):
    return json.loads(site.broker.client.lindex(site.conf["task_default_queue"], 0))


def publish(site, message, tag, redelivered=False):
    message["properties"]["delivery_tag"] = tag
    message["properties"]["delivery_info"]["redelivered"] = redelivered
    site.broker.client.lpush(site.conf["task_default_queue"], json.dumps(message))


def test_the_retries_of_two_copies_are_copies_of_each_other(site):
    """As when a worker dies between publishing a retry and recording that."""
    site.options(acks_late=True)
    call = site.send(retry=[3])
    message = queued_message(site)
    worker = site.worker()
    until(lambda: "done" in kinds_of_claims(site) and not site.status().holders)
    site.store.write("k", [c._replace(ttl=0) for c in dict(site.store.scan())["k"].claims.values()])
    publish(site, message, "copy", redelivered=True)
    until(lambda: DROPPED in worker.logs())
    assert call.get(30)
    assert [note.retries for note in site.seen("start")] == [0, 0, 1]


def test_without_a_send_id_a_copy_is_dropped_and_a_new_send_runs(site):
    site.options(acks_late=True)
    site.send()
    message = queued_message(site)
    site.app.control.purge()
    del message["headers"]["dlock"]
    worker = site.worker(slots=1)
    publish(site, message, "original")
    publish(site, message, "copy", redelivered=True)
    until(lambda: DROPPED in worker.logs())
    publish(site, message, "again")
    site.wait_for("start", 2)


def test_an_id_that_is_sent_again_runs_again_and_no_skip_overwrites_it(site):
    site.options(acks_late=True)
    site.worker()
    first = site.work.apply_async(["k"], {"gate": "one", "fail": 1}, task_id="same")
    site.started(first)
    site.work.apply_async(["k"], {"fail": 1}, task_id="same")
    site.wait_for_waiters(1)
    site.open("one")
    site.wait_for("on_failure", 2)
    site.wait_until_free()
    site.hold()
    site.work.apply_async(["k"], task_id="same")
    with pytest.raises(TaskSkipped):
        site.send().get(30)
    until(lambda: site.logs().count("skipped, key") == 2)
    assert site.app.AsyncResult("same").state == "FAILURE"


@on_both_stores
def test_only_an_attempt_that_can_have_copies_leaves_a_record(site):
    site.worker()
    assert site.send().get(30)
    site.wait_until_free()
    assert not list(site.store.scan())
    assert site.work.apply_async(["k"], countdown=0.01).get(30)
    site.wait_until_free()
    (record,) = dict(site.store.scan())["k"].claims.values()
    assert 7200 < record.ttl <= 7500
