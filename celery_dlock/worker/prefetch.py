"""Keeps other messages flowing while waiting ones stay unacknowledged."""

from typing import Any

from celery_dlock import internals


class Prefetch:
    """Lives as long as one connection to the broker."""

    def __init__(self, consumer: Any, most: int) -> None:
        self._consumer = consumer
        self._most = most
        self.is_static = internals.has_static_prefetch(consumer)
        self._extra = 0
        self._in_window: set[object] = set()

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

    def add(self, call: object) -> None:
        if self.is_static:
            self._in_window.add(call)

    def discard(self, call: object) -> None:
        self._in_window.discard(call)

    def reopen(self, waiting: int) -> None:
        """A static window cannot grow, but a new consumer on the same channel gets a new one."""
        consumer = self._consumer
        if self._in_window and consumer.qos.value and waiting <= self._most:
            spare = max(consumer.qos.value - consumer.pool.num_processes, 0)
            if len(self._in_window) > spare:
                self._in_window.clear()
                consumer.task_consumer.cancel()
                consumer.task_consumer.consume()
