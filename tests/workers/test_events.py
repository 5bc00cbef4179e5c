"""Signals, log lines, OpenTelemetry, and Celery's own event stream."""

import dataclasses
import logging
import sys

import pytest
from celery import signals as celery_signals
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from celery_dlock import ConfigurationError, Lock, LockLost, TaskSkipped, otel, signals
from celery_dlock.leases import events
from harness.processes import ask, free_port, until
from harness.terminal import fetch

KINDS = ["acquired", "contended", "skipped", "released", "lost"]


@pytest.fixture
def heard(site):
    heard = []

    def listen(sender, event, **_):
        assert sender == event.task
        heard.append(event)

    for kind in KINDS:
        getattr(signals, f"lock_{kind}").connect(listen)
    yield heard
    for kind in KINDS:
        getattr(signals, f"lock_{kind}").disconnect(listen)


@pytest.fixture
def metrics():
    """Reads the data points so far, by the name of their metric."""
    reader = InMemoryMetricReader()
    otel.instrument(MeterProvider([reader]))

    def read():
        resources = reader.get_metrics_data().resource_metrics
        return {m.name: m.data.data_points for m in resources[0].scope_metrics[0].metrics}

    yield read
    otel.uninstrument()


def lose(site, lock):
    site.store.release(lock.key, site.store.read(lock.key).holders[0].owner)
    until(lambda: lock.lost)


def test_a_run_sends_acquired_and_released(site, heard):
    result = site.work.apply(["k"])
    acquired, released = heard
    same = {"key": "k", "task": "work", "task_id": result.id, "token": result.get()}
    assert acquired == signals.LockEvent("acquired", **same, waited=0)
    assert released == signals.LockEvent("released", **same, held=released.held)
    assert released.held > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        acquired.key = "another"


def test_a_skip_sends_contended_and_skipped_and_logs_one_line(site, heard, caplog):
    with site.held_elsewhere(), caplog.at_level(logging.INFO, "celery_dlock"):
        result = site.work.apply(["k"])
    contended, skipped = (event for event in heard if event.task)
    assert (contended.kind, skipped.kind) == ("contended", "skipped")
    (record,) = (record for record in caplog.records if record.name == "celery_dlock")
    assert (record.levelname, record.dlock) == ("INFO", skipped)
    assert record.getMessage().startswith(f"work[{result.id}] skipped, key 'k': held by a Lock")


def test_a_loss_is_sent_once_and_logged_as_an_error(site, heard, caplog):
    with pytest.raises(LockLost), Lock("k", app=site.app) as lock:
        lose(site, lock)
        until(lambda: len(heard) == 2)
    assert [event.kind for event in heard] == ["acquired", "lost", "released"]
    assert [(r.levelname, r.dlock) for r in caplog.records] == [("ERROR", heard[1])]


def test_a_receiver_can_choose_its_task_and_cannot_break_a_run(site):
    chosen = []

    def fail(event, **_):
        chosen.append(event.task)
        raise RuntimeError

    signals.lock_acquired.connect(fail, sender="work")
    try:
        with Lock("other", app=site.app):
            assert site.work.apply(["k"]).successful()
    finally:
        signals.lock_acquired.disconnect(fail, sender="work")
    assert chosen == ["work"]


def test_with_no_listener_no_event_is_made(site, monkeypatch, caplog):
    monkeypatch.setattr(events, "LockEvent", None)
    with caplog.at_level(logging.INFO, "celery_dlock"):
        assert site.work.apply(["k"]).successful()


def test_metrics_count_by_task_and_never_by_key(site, metrics):
    for key in "abc":
        site.work.apply([key])
    with site.held_elsewhere():
        site.work.apply(["k"])
    points = metrics()
    assert {tuple(p.attributes.values()): p.value for p in points["dlock.events"]} == {
        ("work", "acquired"): 3,
        ("work", "released"): 3,
        ("work", "contended"): 1,
        ("work", "skipped"): 1,
        ("Lock", "acquired"): 1,
        ("Lock", "released"): 1,
    }
    for name in "dlock.waited", "dlock.held":
        assert {tuple(p.attributes.values()): p.count for p in points[name]} == {
            ("work",): 3,
            ("Lock",): 1,
        }


def test_a_span_that_starts_with_the_task_gets_the_grant_before_it(site, metrics):
    # As OpenTelemetry's instrumentation of Celery does it.
    scope, spans = TracerProvider().get_tracer("test").start_as_current_span("run"), []

    def start(**_):
        spans.append(scope.__enter__())

    celery_signals.task_prerun.connect(start)
    try:
        site.work.apply(["k"])
    finally:
        celery_signals.task_prerun.disconnect(start)
        scope.__exit__(None, None, None)
    assert [(event.name, set(event.attributes)) for event in spans[0].events] == [
        ("dlock.acquired", {"task", "waited"}),
        ("dlock.released", {"task", "held"}),
    ]


def test_a_span_gets_the_loss_that_another_thread_saw(site, metrics, heard):
    span = TracerProvider().get_tracer("test").start_as_current_span("run")
    with span as span, pytest.raises(LockLost), Lock("k", app=site.app) as lock:
        lose(site, lock)
        until(lambda: len(heard) == 2)
    assert [e.name for e in span.events] == ["dlock.acquired", "dlock.lost", "dlock.released"]


def test_instrumenting_again_replaces_the_recorder(metrics):
    otel.instrument()
    assert len(signals.lock_acquired.receivers) == 1
    otel.uninstrument()
    assert not signals.lock_acquired.receivers


def test_without_opentelemetry_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, otel.__name__)
    with pytest.raises(ConfigurationError, match=r"\[otel\]"):
        __import__(otel.__name__)


def test_flower_shows_a_skip_as_revoked_and_the_log_has_each_event(site):
    site.options("class_based", on_contention="wait", lock_key="{key}")
    port = free_port()
    options = ["--address=127.0.0.1", f"--port={port}"]
    site.celery("flower", *options, env={"FLOWER_UNAUTHENTICATED_API": "true"})
    worker = site.worker(arguments=["--task-events", "-l", "DEBUG"])
    until(lambda: ask(port), 90)

    def state(result):
        return (fetch(port, f"/api/task/info/{result.id}")[1] or {}).get("state")

    # Flower misses whatever happens before it has subscribed.
    until(lambda: site.app.tasks["plain"].delay().get(30) and fetch(port, "/api/tasks")[1], 90)
    holder = site.hold()
    skipped = site.send()
    with pytest.raises(TaskSkipped):
        skipped.get(30)
    waiter = site.app.tasks["class_based"].delay("k")
    site.wait_for_waiters(1)
    until(lambda: list(map(state, [holder, skipped, waiter])) == ["STARTED", "REVOKED", "RECEIVED"])
    site.open("go")
    until(lambda: state(holder) == "SUCCESS")
    assert state(skipped) == "REVOKED"

    until(lambda: f"work[{holder.id}] released, key 'k'" in worker.logs())
    for result, kind in (holder, "acquired"), (skipped, "contended"), (skipped, "skipped"):
        assert worker.logs().count(f"work[{result.id}] {kind}, key 'k'") == 1
