"""Waiting for a key by blocking the calling thread, as a `Lock` or an inline call does."""

import threading
from contextlib import AbstractContextManager
from time import monotonic

from celery_dlock.leases.wait_queue import WaitQueue
from celery_dlock.leases.waiter import Waiter


class Turns(Waiter, AbstractContextManager["Turns"]):
    """Keeps a thread in a wait queue, from its first `wait` to the end of the `with` block."""

    def __init__(self, queue: WaitQueue, key: str, limit: int, timeout: float | None) -> None:
        self._queue, self._turn, self._since = queue, threading.Event(), monotonic()
        self._timeout = threading.TIMEOUT_MAX if timeout is None else timeout
        super().__init__(key, limit, self._turn.set)

    @property
    def waited(self) -> float:
        return monotonic() - self._since

    @property
    def time_left(self) -> float:
        return min(self._timeout - self.waited, threading.TIMEOUT_MAX)

    def wait(self) -> bool:
        """Sleep until it is worth trying to acquire the key. False if the time ran out first."""
        if self.time_left <= 0:
            return False
        self._turn.clear()
        self._queue.join(self)
        return self._turn.wait(self.time_left)

    def step_aside(self) -> None:
        """Leave the queue until the next `wait`, which joins it with the same rank."""
        self._queue.leave(self)

    def __exit__(self, *exc_info: object) -> None:
        self.step_aside()
