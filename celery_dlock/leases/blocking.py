"""Waiting for a key in the calling thread."""

import threading
from time import monotonic
from types import TracebackType

from celery_dlock.leases.wait_queue import Waiter, WaitQueue


class Turns:
    """A place in a line, kept from the first `wait` to the end of the `with` block."""

    def __init__(
        self,
        line: WaitQueue,
        key: str,
        limit: int,
        timeout: float | None,
        task: str = "",
        id: str = "",
    ) -> None:
        self._line = line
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
        """Sleep until it is worth bidding. False if the time ran out first."""
        if self.time_left <= 0:
            return False
        self._turn.clear()
        self._line.join(self._waiter)
        return self._turn.wait(self.time_left)

    def step_aside(self) -> None:
        self._line.leave(self._waiter)

    def __enter__(self) -> "Turns":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.step_aside()
