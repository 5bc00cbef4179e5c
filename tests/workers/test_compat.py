"""Pins what celery_dlock/compat/ assumes of Celery and kombu."""

import json
from importlib.metadata import version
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

from celery_dlock import ConfigurationError
from celery_dlock.compat import brokers, check, control, tasks, worker
from harness.processes import until


@pytest.fixture
def message(site):
    site.app.tasks["plain"].apply_async(link=site.work.si("next"))
    with site.app.connection_for_read() as connection:
        message = connection.default_channel.basic_get(site.conf["task_default_queue"])
        yield message


def test_the_worker_sets_and_calls_a_tasks_tracer(site):
    class Wrapped(Task):
        __trace__ = tasks.WrappedTracer(lambda *_: lambda *_: tasks.untraced("instead"))

    @site.app.task(base=Wrapped, shared=False)
    def wrapped():
        pass

    _, failure, _, text = trace_task(wrapped, "id", (), {}, app=site.app)
    assert (failure, text) == (None, "instead")


def test_a_request_hands_the_pool_its_callbacks_as_they_are_then(site, message):
    request, given = Request(message, app=site.app), {}
    for name in worker.REQUEST_CALLBACKS:
        setattr(request, name, name)
    request.execute_using_pool(SimpleNamespace(apply_async=lambda *_, **kw: given.update(kw)))
    callbacks = {value for name, value in given.items() if name.endswith("callback")}
    assert callbacks == set(worker.REQUEST_CALLBACKS)


def test_a_request_can_be_traced_here_with_its_canvas(site, message):
    request = Request(message, app=site.app)
    assert worker.context_of(request).callbacks[0]["task"] == "work"
    trace_task(request.task, "builds the tracer", (), {}, app=site.app)
    assert worker.trace_here(request)[:2] == (False, "'plain'")
    sent = site.broker.client.lindex(site.conf["task_default_queue"], 0)
    assert json.loads(sent)["headers"]["task"] == "work"


def test_a_request_can_leave_the_reserved_set(site, message):
    request = Request(message, app=site.app)
    worker.reserve(request)
    assert request in state.reserved_requests
    worker.unreserve(request, forget=False)
    assert request not in state.reserved_requests
    assert state.requests[request.id] is request
    worker.unreserve(request, forget=True)
    assert request.id not in state.requests


def test_redis_restores_a_message_once(site, message):
    connection = message.channel.connection.client
    consumer = SimpleNamespace(connection=connection, task_consumer=message)
    brokers.restore(consumer, [Request(message, app=site.app)] * 2)
    assert site.broker.client.llen(site.conf["task_default_queue"]) == 1


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_quorum_queues_are_detected(kind):
    app = Celery(set_as_current=False)
    app.conf.task_queues = [Queue("q", queue_arguments={"x-queue-type": kind})]
    consumer = SimpleNamespace(app=app, connection=app.connection_for_read("amqp://"))
    assert brokers.has_static_prefetch(consumer) == (kind == "quorum")


def test_the_prefetch_count_can_be_widened_apart_from_celerys_own():
    counts = []
    qos = QoS(lambda prefetch_count: counts.append(prefetch_count), 4)
    qos.update()
    brokers.prefetch_widener(qos)(10)
    assert qos.prev != qos.value
    qos.update()
    qos.set(2)
    assert counts == [4, 14, 12]


def test_a_consumer_without_an_event_loop_sleeps_in_drain_events():
    timeouts = []
    connection = SimpleNamespace(drain_events=lambda timeout: timeouts.append(timeout))
    worker.wake_often(connection, lambda: not timeouts)
    consumer = mock.Mock(connection=connection, amqheartbeat=0, pool=None)
    blueprint = mock.Mock()
    type(blueprint).state = mock.PropertyMock(side_effect=[RUN, RUN, CLOSE])
    synloop(consumer, connection, mock.Mock(), blueprint, None, mock.Mock(), 0, None)
    assert timeouts == [0.05, 2]


def test_revokes_can_be_observed_on_both_sides(site, monkeypatch):
    monkeypatch.setattr(Control, "revoke", Control.revoke)
    monkeypatch.setitem(Panel.data, "revoke", Panel.data["revoke"])
    seen = []
    control.before_revoke_is_sent(lambda app, ids: seen.append(ids))
    control.before_revoke_is_handled(lambda app, ids: seen.append(ids))
    site.app.AsyncResult("one").revoke()
    Panel.data["revoke"](SimpleNamespace(app=site.app), task_id=["two"])
    assert seen == [["one"], ["two"]]
    assert "two" in state.revoked


def test_pools_are_told_apart():
    pools = {name: get_implementation(name) for name in ("prefork", "threads", "solo")}
    assert [name for name, pool in pools.items() if worker.forks(pool)] == ["prefork"]
    assert [name for name, pool in pools.items() if worker.is_solo(pool)] == ["solo"]


@pytest.mark.parametrize(
    ("need", "library"),
    [
        ("celery.app.base:Celery._gone", "celery"),
        ("celery.app.base:Gone._tasks", "celery"),
        ("kombu.gone:anything", "kombu"),
    ],
)
def test_a_missing_private_name_is_blamed_on_its_library(monkeypatch, need, library):
    check.check_private_names()
    monkeypatch.setattr(tasks, "NEEDS", (need,))
    with pytest.raises(
        ConfigurationError, match=f"with {library} {version(library)}, which has no"
    ):
        check.check_private_names()


def test_a_worker_does_not_start_without_a_private_name_that_it_needs(site):
    (site.folder / "newer.py").write_text("from celery.app import trace\ndel trace.trace_ok_t")
    process = site.celery("worker", imports=["newer"])
    until(lambda: f"cannot work with celery {version('celery')}" in process.log.read_text())
    assert " ready." not in process.log.read_text()
