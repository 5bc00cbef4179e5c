"""Sees a message as it goes to the broker, after all that an app does to it on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any

Intercept = Callable[[Any, dict[str, Any], Callable[[], object]], object]
"""Gets a message's body and headers, which it may change, and a function that publishes them."""


class InterceptingProducer:
    def __init__(self, producer: Any, intercept: Intercept) -> None:
        self._producer = producer
        self._intercept = intercept

    def publish(self, body: Any, headers: dict[str, Any], **options: Any) -> object:
        publish = partial(self._producer.publish, body, headers=headers, **options)
        return self._intercept(body, headers, publish)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)
