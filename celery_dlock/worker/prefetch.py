"""Keeps other messages flowing while waiting ones stay unacknowledged."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from celery_dlock import internals
from celery_dlock.worker.call import Call

QUIET_AFTER = 0.2


class Prefetch:
    """Widens the consumer's window by a message for each that waits, up to `most`."""

    def __init__(self, consumer: Any, most: int) -> None:
        self._consumer = consumer
        self._most = most
        self._widen = internals.prefetch_widener(consumer.qos) if most else None

    def add(self, call: Call, waiting: int) -> None:
        self._fit(waiting)

    def discard(self, call: Call, waiting: int) -> None:
        self._fit(waiting)

    def _fit(self, waiting: int) -> None:
        if self._widen:
            self._widen(min(waiting, self._most))

    def reopen(self, waiting: int) -> None:
        """Only a static window needs this."""


class StaticPrefetch(Prefetch):
    """A quorum queue's window cannot grow, but a new consumer on the channel gets a new one."""

    def __init__(self, consumer: Any, most: int, reopen_soon: Callable[[], None]) -> None:
        super().__init__(consumer, most)
        self._reopen_soon = reopen_soon
        self._in_window: set[Call] = set()
        self._opened_at = self._last_arrival = 0.0

    def add(self, call: Call, waiting: int) -> None:
        if call.arrived > self._opened_at:
            self._in_window.add(call)
            self._last_arrival = call.arrived
            self._reopen_soon()

    def discard(self, call: Call, waiting: int) -> None:
        self._in_window.discard(call)

    def reopen(self, waiting: int) -> None:
        consumer, taken = self._consumer, len(self._in_window)
        if not taken or not (size := consumer.qos.value) or waiting > self._most:
            return
        # A message that is on its way to a cancelled consumer is requeued out of order.
        is_quiet = taken >= size or monotonic() - self._last_arrival > QUIET_AFTER
        if is_quiet and taken > size - consumer.pool.num_processes:
            self._in_window.clear()
            consumer.task_consumer.cancel()
            self._opened_at = monotonic()
            consumer.task_consumer.consume()


def prefetch_of(consumer: Any, most: int, reopen_soon: Callable[[], None]) -> Prefetch:
    if internals.has_static_prefetch(consumer):
        return StaticPrefetch(consumer, most, reopen_soon)
    return Prefetch(consumer, most)
