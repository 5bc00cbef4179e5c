"""Sees a message as it goes to the broker, after all that an app does to it on the way."""

from collections.abc import Callable
from typing import Any, NamedTuple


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
        hard, soft = self.field("timelimit") or (None, None)
        shown = {"eta": self.field("eta"), "countdown": None, "expires": self.field("expires")}
        shown |= {
            "time_limit": hard,
            "soft_time_limit": soft,
            "priority": self.options.get("priority"),
        }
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
