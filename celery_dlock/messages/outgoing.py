"""A message on its way to the broker: when it is due, and what the app has made of it."""

from collections.abc import Callable, Mapping
from datetime import datetime
from time import time
from typing import Any, NamedTuple

from celery import Task
from celery.utils.time import maybe_iso8601, maybe_make_aware


class Outgoing(NamedTuple):
    """A message of either protocol. Its headers may still be changed."""

    producer: Any
    body: Any
    headers: dict[str, Any]
    options: dict[str, Any]

    def publish(self) -> None:
        self.producer.publish(self.body, headers=self.headers, **self.options)

    def field(self, name: str) -> Any:
        """Such as `id` or `eta`, which protocol 1 has in the body."""
        return (self.body if isinstance(self.body, dict) else self.headers).get(name)

    def arguments(self) -> tuple[Any, Any]:
        body = self.body
        return (body["args"], body["kwargs"]) if isinstance(body, dict) else (body[0], body[1])

    def send_options(self) -> dict[str, Any]:
        """Those options of `apply_async` that the message shows, as they are by now."""
        shown = {"eta": self.field("eta"), "countdown": None, "expires": self.field("expires")}
        shown["time_limit"], shown["soft_time_limit"] = self.field("timelimit") or (None, None)
        shown["priority"] = self.options.get("priority")
        for queue in self.options.get("declare") or ():
            shown["queue"] = queue
            if (routing_key := self.options["routing_key"]) not in (queue.name, queue.routing_key):
                shown["routing_key"] = routing_key
        return shown


class InterceptingProducer:
    def __init__(self, producer: Any, intercept: Callable[[Outgoing], None]) -> None:
        self._producer = producer
        self._intercept = intercept

    def publish(self, body: Any, headers: dict[str, Any], **options: Any) -> None:
        self._intercept(Outgoing(self._producer, body, headers, options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)


def due_of(task: Task, options: Mapping[str, Any]) -> float:
    """As a timestamp, or 0 for at once, which no sender's clock can get wrong."""
    due = _timestamp(task, options.get("countdown") or options.get("eta"))
    return due if due > time() else 0


def expiry_of(task: Task, options: Mapping[str, Any]) -> float:
    """As a timestamp, or 0 for never."""
    return _timestamp(task, options.get("expires", task.expires))


def lifetime_of(task: Task, options: Mapping[str, Any], due: float) -> float:
    lifetime: float = max(due - time(), 0) + task.lock_options.unique_for
    expiry = expiry_of(task, options)
    return max(min(lifetime, expiry - time()), 0.001) if expiry else lifetime


def _timestamp(task: Task, when: float | str | datetime | None) -> float:
    if isinstance(when, str | datetime):
        return float(maybe_make_aware(maybe_iso8601(when), task.app.timezone).timestamp())
    return 0 if when is None else time() + float(when)
