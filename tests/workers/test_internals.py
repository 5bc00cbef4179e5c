"""Pins what celery_dlock/internals.py assumes of Celery and kombu."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from celery import Celery, Task
from celery.app.control import Control
from celery.app.trace import trace_task
from celery.bootsteps import CLOSE, RUN
from celery.concurrency import get_implementation
from celery.worker import state
from celery.worker.control import Panel
from celery.worker.loops import synloop
from celery.worker.request import Request
from kombu import Queue
from kombu.common import QoS

from celery_dlock import internals


@pytest.fixture
def message(site):
    site.app.tasks["plain"].apply_async(link=site.work.si("next"))
    with site.app.connection_for_read() as connection:
        message = connection.default_channel.basic_get(site.conf["task_default_queue"])
        yield message


def test_the_worker_sets_and_calls_a_tasks_tracer(site):
    class Wrapped(Task):
        __trace__ = internals.WrappedTracer(lambda *_: lambda *_: internals.untraced("instead"))

    @site.app.task(base=Wrapped, shared=False)
    def wrapped():
        pass

    _, failure, _, text = trace_task(wrapped, "id", (), {}, app=site.app)
    assert (failure, text) == (None, "instead")


def test_a_request_hands_the_pool_its_callbacks_as_they_are_then(site, message):
    request, given = Request(message, app=site.app), {}
    for name in internals.REQUEST_CALLBACKS:
        setattr(request, name, name)
    request.execute_using_pool(SimpleNamespace(apply_async=lambda *_, **kw: given.update(kw)))
    callbacks = {value for name, value in given.items() if name.endswith("callback")}
    assert callbacks == set(internals.REQUEST_CALLBACKS)


def test_a_request_can_be_traced_here_with_its_canvas(site, message):
    request = Request(message, app=site.app)
    assert internals.context_of(request).callbacks[0]["task"] == "work"
    trace_task(request.task, "builds the tracer", (), {}, app=site.app)
    assert internals.trace_here(request)[:2] == (False, "'plain'")
    sent = site.broker.client.lindex(site.conf["task_default_queue"], 0)
    assert json.loads(sent)["headers"]["task"] == "work"


def test_a_request_can_leave_the_reserved_set(site, message):
    request = Request(message, app=site.app)
    internals.reserve(request)
    assert request in state.reserved_requests
    internals.unreserve(request, forget=False)
    assert request not in state.reserved_requests
    assert state.requests[request.id] is request
    internals.unreserve(request, forget=True)
    assert request.id not in state.requests


def test_redis_restores_a_message_once(site, message):
    connection = message.channel.connection.client
    consumer = SimpleNamespace(connection=connection, task_consumer=message)
    internals.restore(consumer, [Request(message, app=site.app)] * 2)
    assert site.broker.client.llen(site.conf["task_default_queue"]) == 1


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_quorum_queues_are_detected(kind):
    app = Celery(set_as_current=False)
    app.conf.task_queues = [Queue("q", queue_arguments={"x-queue-type": kind})]
    consumer = SimpleNamespace(app=app, connection=app.connection_for_read("amqp://"))
    assert internals.has_static_prefetch(consumer) == (kind == "quorum")


def test_the_prefetch_count_can_be_widened_apart_from_celerys_own():
    counts = []
    qos = QoS(lambda prefetch_count: counts.append(prefetch_count), 4)
    qos.update()
    internals.prefetch_widener(qos)(10)
    assert qos.prev != qos.value
    qos.update()
    qos.set(2)
    assert counts == [4, 14, 12]


def test_a_consumer_without_an_event_loop_sleeps_in_drain_events():
    timeouts = []
    connection = SimpleNamespace(drain_events=lambda timeout: timeouts.append(timeout))
    internals.wake_often(connection, lambda: not timeouts)
    consumer = mock.Mock(connection=connection, amqheartbeat=0, pool=None)
    blueprint = mock.Mock()
    type(blueprint).state = mock.PropertyMock(side_effect=[RUN, RUN, CLOSE])
    synloop(consumer, connection, mock.Mock(), blueprint, None, mock.Mock(), 0, None)
    assert timeouts == [0.05, 2]


def test_revokes_can_be_observed_on_both_sides(site, monkeypatch):
    monkeypatch.setattr(Control, "revoke", Control.revoke)
    monkeypatch.setitem(Panel.data, "revoke", Panel.data["revoke"])
    seen = []
    internals.before_revoking(lambda app, ids: seen.append(ids))
    internals.on_revoke_command(lambda app, ids: seen.append(ids))
    site.app.AsyncResult("one").revoke()
    Panel.data["revoke"](SimpleNamespace(app=site.app), task_id=["two"])
    assert seen == [["one"], ["two"]]
    assert "two" in state.revoked


def test_pools_are_told_apart():
    pools = {name: get_implementation(name) for name in ("prefork", "threads", "solo")}
    assert [name for name, pool in pools.items() if internals.forks(pool)] == ["prefork"]
    assert [name for name, pool in pools.items() if internals.is_solo(pool)] == ["solo"]
