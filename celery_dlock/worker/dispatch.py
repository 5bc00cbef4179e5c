"""One trip of a message to the pool.

Celery acknowledges a message, and calls it started, when the pool accepts it. A locked task
may come back without its key, so we hold that callback back until the pool reports a start.
"""

from collections.abc import Callable
from typing import Any

from celery.exceptions import TimeLimitExceeded

from celery_dlock.compat.worker import REQUEST_CALLBACKS
from celery_dlock.execution.decision import Action, Decision
from celery_dlock.execution.pool import DispatchContext
from celery_dlock.messages.context import DISPATCH_FIELD
from celery_dlock.worker.loop import Loop

OnEnd = Callable[[Decision | None], None]
"""Is given the decision, or None when the call has started."""


class Dispatch:
    def __init__(self, request: Any, context: DispatchContext, loop: Loop, on_end: OnEnd) -> None:
        self._request, self._loop, self._on_end = request, loop, on_end
        self._context = request.request_dict[DISPATCH_FIELD] = [tuple(context), False]
        self._acceptance: tuple[int, float] | None = None
        self._has_started = self._has_ended = False
        for name in REQUEST_CALLBACKS:
            setattr(request, name, getattr(self, name))

    def recall(self) -> None:
        """Stops a request that is queued for a thread or greenlet. Prefork empties its queue."""
        self._context[1] = True

    def end(self, decision: Decision | None = None) -> None:
        """The call has come back with a decision, or else has started. Only the first counts."""
        if self._has_ended:
            return
        for name in REQUEST_CALLBACKS:
            delattr(self._request, name)
        self._has_ended, self._has_started = True, not decision
        # The start and the pool's acceptance come by different ways, in either order.
        if self._has_started and self._acceptance:
            self._request.on_accepted(*self._acceptance)
        self._on_end(decision)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        with self._loop.lock:
            self._acceptance = (pid, time_accepted)
            if self._has_started:
                self._request.on_accepted(pid, time_accepted)

    def on_success(self, outcome: tuple[Any, Any, Any], **kwargs: Any) -> None:
        with self._loop.lock:
            self.end(outcome[1] if isinstance(outcome[1], Decision) else None)
        if self._has_started:
            self._request.on_success(outcome, **kwargs)

    def on_failure(self, failure: Any, **kwargs: Any) -> None:
        with self._loop.lock:
            if issubclass(failure.type, TimeLimitExceeded):
                self._defer_unless_started()
            self.end()
        if self._has_started:
            self._request.on_failure(failure, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._defer_unless_started()
        if self._has_started:
            self._request.on_timeout(soft, timeout)

    def _defer_unless_started(self) -> None:
        """If a slow store has used up the time limit, the call itself has not failed."""
        with self._loop.lock:
            self._loop.read_starts()
            self.end(Decision(Action.DEFER, "", "It outlasted a task's time limit."))
