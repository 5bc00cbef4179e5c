"""One trip of a message to the pool.

Celery acknowledges a message, and calls it started, when the pool accepts it. A locked task
may come back without its key, so that news is held up until the pool reports a start.
"""

from collections.abc import Callable
from typing import Any

from celery.exceptions import TimeLimitExceeded

from celery_dlock import internals
from celery_dlock.execution.decision import Action, Verdict
from celery_dlock.worker.loop import Loop


class Launch:
    def __init__(self, request: Any, loop: Loop, on_end: Callable[[Verdict | None], None]) -> None:
        """`on_end` gets the verdict, or None when the call has started."""
        self._request = request
        self._loop = loop
        self._on_end = on_end
        self._acceptance: tuple[int, float] | None = None
        self._has_started = self._came_back = False
        for name in internals.REQUEST_CALLBACKS:
            setattr(request, name, getattr(self, name))

    def start(self) -> None:
        if self._end():
            self._has_started = True
            # The two reports travel apart, so either can be the first.
            if self._acceptance:
                self._request.on_accepted(*self._acceptance)
            self._on_end(None)

    def _come_back(self, verdict: Verdict) -> None:
        if self._end():
            self._came_back = True
            self._on_end(verdict)

    def _end(self) -> bool:
        if self._has_started or self._came_back:
            return False
        for name in internals.REQUEST_CALLBACKS:
            delattr(self._request, name)
        return True

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        with self._loop.lock:
            self._acceptance = (pid, time_accepted)
            if self._has_started:
                self._request.on_accepted(pid, time_accepted)

    def on_success(self, outcome: tuple[Any, Any, Any], **kwargs: Any) -> None:
        with self._loop.lock:
            if isinstance(outcome[1], Verdict):
                self._come_back(outcome[1])
            self.start()
        if self._has_started:
            self._request.on_success(outcome, **kwargs)

    def on_failure(self, failure: Any, **kwargs: Any) -> None:
        with self._loop.lock:
            if issubclass(failure.type, TimeLimitExceeded):
                self._spare_if_still_bidding()
            self.start()
        if self._has_started:
            self._request.on_failure(failure, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._spare_if_still_bidding()
        if self._has_started:
            self._request.on_timeout(soft, timeout)

    def _spare_if_still_bidding(self) -> None:
        """A time limit that the store used up is no failure of the call."""
        with self._loop.lock:
            self._loop.read_starts()
            self._come_back(Verdict(Action.PUT_OFF, "", "It outlasted a task's time limit."))
