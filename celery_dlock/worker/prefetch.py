"""Keeps other messages flowing while waiting ones stay unacknowledged."""

from time import monotonic
from typing import Any

from celery_dlock import internals
from celery_dlock.worker.call import Call

QUIET_AFTER = 0.2


class Prefetch:
    """Lives as long as one connection to the broker."""

    def __init__(self, consumer: Any, most: int) -> None:
        self._consumer = consumer
        self._most = most
        self.is_static = internals.has_static_prefetch(consumer)
        self._extra = 0
        self._in_window: set[Call] = set()
        self._opened_at = self._last_arrival = 0.0

    def resize(self, waiting: int) -> None:
        if not self.is_static:
            qos, before = self._consumer.qos, self._consumer.qos.value
            change = min(waiting, self._most) - self._extra
            # `worker_eta_task_limit` may cap the increase, so count what it really was.
            if change > 0:
                self._extra += max(qos.increment_eventually(change) - before, 0)
            elif change < 0:
                qos.decrement_eventually(-change)
                self._extra += change

    def add(self, call: Call) -> None:
        if self.is_static and call.arrived > self._opened_at:
            self._in_window.add(call)
            self._last_arrival = call.arrived

    def discard(self, call: Call) -> None:
        self._in_window.discard(call)

    def reopen(self, waiting: int) -> None:
        """A static window cannot grow, but a new consumer on the same channel gets a new one."""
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
