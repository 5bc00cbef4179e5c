"""Waiting for a key by blocking the calling thread, as a `Lock` or an inline call does."""

import threading
from contextlib import AbstractContextManager
from time import monotonic

from celery_dlock.leases.wait_queue import Waiter, WaitQueue


class Turns(AbstractContextManager["Turns"]):
    """Keeps a thread in a wait queue, from its first `wait` to the end of the `with` block."""

    def __init__(
        self,
        queue: WaitQueue,
        key: str,
        limit: int,
        timeout: float | None,
        task: str = "",
        id: str = "",
    ) -> None:
        self._queue = queue
        self._turn = threading.Event()
        self._waiter = Waiter(key, limit, self._turn.set, task, id)
        self._since = monotonic()
        self._timeout = threading.TIMEOUT_MAX if timeout is None else timeout

    @property
    def rank(self) -> str:
        return self._waiter.rank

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
        self._queue.join(self._waiter)
        return self._turn.wait(self.time_left)

    def step_aside(self) -> None:
        """Leave the queue until the next `wait`, which joins it with the same rank."""
        self._queue.leave(self._waiter)

    def __exit__(self, *exc_info: object) -> None:
        self.step_aside()
