"""Lock events as OpenTelemetry metrics and span events."""

from typing import Any

from celery_dlock.errors import ConfigurationError
from celery_dlock.locking.events import SIGNALS, LockEvent

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ConfigurationError("Metrics need the extra: pip install 'celery-dlock[otel]'.") from error

__all__ = ["instrument", "uninstrument"]

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)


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
        times = {"waited": event.waited, "held": event.held}
        if event.waited is not None:
            waited.record(event.waited, task)
        if event.kind == "released" and event.held is not None:
            held.record(event.held, task)
        known = {name: value for name, value in times.items() if value is not None}
        trace.get_current_span().add_event(f"dlock.{event.kind}", {**task, **known})

    uninstrument()
    for signal in SIGNALS.values():
        signal.connect(record, weak=False, dispatch_uid=__name__)


def uninstrument() -> None:
    for signal in SIGNALS.values():
        signal.disconnect(dispatch_uid=__name__)
