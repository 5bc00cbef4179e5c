"""Keeps other messages flowing while waiting ones stay unacknowledged."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from celery_dlock.compat import brokers
from celery_dlock.worker.call import Call

QUIET_AFTER = 0.2


class Prefetch:
    """Widens the consumer's window by a message for each that waits, up to `most`."""

    def __init__(self, consumer: Any, most: int) -> None:
        self._consumer = consumer
        self._most = most
        self._waiting: set[Call] = set()
        self._widen = brokers.prefetch_widener(consumer.qos) if most else None

    def add(self, call: Call) -> None:
        self._waiting.add(call)
        self._fit()

    def discard(self, call: Call) -> None:
        self._waiting.discard(call)
        self._fit()

    def _fit(self) -> None:
        if self._widen:
            self._widen(min(len(self._waiting), self._most))

    def reopen(self) -> None:
        """Only a static window needs this."""


class StaticPrefetch(Prefetch):
    """A quorum queue's window cannot grow, but a new consumer on the channel gets a new one."""

    def __init__(self, consumer: Any, most: int, reopen_soon: Callable[[], None]) -> None:
        super().__init__(consumer, most)
        self._reopen_soon = reopen_soon
        self._in_window: set[Call] = set()
        self._opened_at = self._last_arrival = 0.0

    def add(self, call: Call) -> None:
        self._waiting.add(call)
        if call.arrived_at > self._opened_at:
            self._in_window.add(call)
            self._last_arrival = call.arrived_at
            self._reopen_soon()

    def discard(self, call: Call) -> None:
        self._waiting.discard(call)
        self._in_window.discard(call)

    def reopen(self) -> None:
        consumer, taken = self._consumer, len(self._in_window)
        if not taken or not (size := consumer.qos.value) or len(self._waiting) > self._most:
            return
        # A message that is on its way to a cancelled consumer is requeued out of order.
        is_quiet = taken >= size or monotonic() - self._last_arrival > QUIET_AFTER
        if is_quiet and taken > size - consumer.pool.num_processes:
            self._in_window.clear()
            consumer.task_consumer.cancel()
            self._opened_at = monotonic()
            consumer.task_consumer.consume()


def prefetch_of(consumer: Any, most: int, reopen_soon: Callable[[], None]) -> Prefetch:
    if brokers.has_static_prefetch(consumer):
        return StaticPrefetch(consumer, most, reopen_soon)
    return Prefetch(consumer, most)
