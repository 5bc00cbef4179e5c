"""Waiters that piled up have passed their task's rate limit long ago, and must not burst out."""

from time import monotonic
from typing import Any


class Pace:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._next_start: dict[str, float] = {}

    def take(self, task: str) -> float:
        """0 if a waiter of this task may start now, else the seconds until one may."""
        bucket, now = self._consumer.task_buckets[task], monotonic()
        if not bucket or self._consumer.disable_rate_limits:
            return 0
        if (pause := self._next_start.get(task, 0) - now) > 0:
            return pause
        self._next_start[task] = now + 1 / bucket.fill_rate
        return 0
