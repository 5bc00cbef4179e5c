"""Lock events as OpenTelemetry metrics and span events."""

from time import time_ns
from typing import Any

from celery_dlock.errors import ConfigurationError
from celery_dlock.leases.events import SIGNALS, LockEvent

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ConfigurationError("Metrics need the extra: pip install 'celery-dlock[otel]'.") from error

__all__ = ["instrument", "uninstrument"]

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)
_SpanEvent = tuple[str, dict[str, Any], int]
_early: dict[tuple[str, int | None], list[_SpanEvent]] = {}
"""For each hold, the span events that wait for its release."""


def instrument(meter_provider: metrics.MeterProvider | None = None) -> None:
    """Record this process's lock events, and those of the children that it forks."""
    meter = metrics.get_meter("celery_dlock", meter_provider=meter_provider)
    events = meter.create_counter("dlock.events", description="Lock events, by task and outcome")
    waited, held = (
        meter.create_histogram(name, "s", text, explicit_bucket_boundaries_advisory=_SECONDS)
        for name, text in [("dlock.waited", "Time until a grant"), ("dlock.held", "Time held")]
    )

    def record(event: LockEvent, **_: Any) -> None:
        # Never the key: there is no bound on how many there are.
        task = {"task": event.task or "Lock"}
        events.add(1, task | {"outcome": event.kind})
        if event.waited is not None:
            waited.record(event.waited, task)
        if event.kind == "released" and event.held is not None:
            held.record(event.held, task)
        _add_to_span(event, task)

    uninstrument()
    for signal in SIGNALS.values():
        signal.connect(record, weak=False, dispatch_uid=__name__)


def _add_to_span(event: LockEvent, task: dict[str, str]) -> None:
    """A task's span starts after the grant, and a loss is seen in another thread."""
    times = {"waited": event.waited, "held": event.held}
    known = {name: value for name, value in times.items() if value is not None}
    hold = (event.key, event.token)
    entry: _SpanEvent = (f"dlock.{event.kind}", {**task, **known}, time_ns())
    if event.kind == "acquired":
        _early[hold] = [entry]
    elif event.kind == "lost":
        _early.get(hold, []).append(entry)
    else:
        for name, attributes, time in [*_early.pop(hold, ()), entry]:
            trace.get_current_span().add_event(name, attributes, time)


def uninstrument() -> None:
    """Stop recording."""
    _early.clear()
    for signal in SIGNALS.values():
        signal.disconnect(dispatch_uid=__name__)
