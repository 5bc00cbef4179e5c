"""Pins what celery_dlock/compat/ assumes of Celery and kombu."""

import json
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from celery import Task
from celery.app.control import Control
from celery.app.trace import trace_task
from celery.worker import state
from celery.worker.control import Panel
from celery.worker.request import Request

from celery_dlock.compat import brokers, control, tasks, worker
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


def test_a_worker_does_not_start_without_a_private_name_that_it_needs(site):
    (site.folder / "newer.py").write_text("from celery.app import trace\ndel trace.trace_ok_t")
    process = site.celery("worker", imports=["newer"])
    until(lambda: f"cannot work with celery {version('celery')}" in process.log.read_text())
    assert " ready." not in process.log.read_text()
