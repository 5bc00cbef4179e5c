"""Raises LockLost inside a body, at a safe point, again and again until the body ends.

A body that is running Python code is traced until it reaches such a point. A blocked body is woken
by a signal if it is in the main thread, and by `throw` under gevent. In any other thread, it is
interrupted only once its blocking call has returned.
"""

import gc
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import LockLost
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.safe_points import SafePoints, layout_of, outside_atomic_code, stack_under
from celery_dlock.leases.stepping import Stepper

# This signal is ignored by default, and Celery does not use it.
SIGNAL = signal.SIGURG

_signalled_thread: int | None = None
_signalled: list["_Body"] = []


def accept_signals() -> None:
    """Let bodies in the main thread be woken from a blocking system call, by a signal."""
    global _signalled_thread
    if threading.current_thread() is threading.main_thread() and not threads.is_green():
        signal.signal(SIGNAL, _on_signal)
        _signalled_thread = threads.thread_id()


def _on_signal(number: int, frame: FrameType | None) -> None:
    while _signalled:
        _signalled.pop().raise_if_blocked(frame)


def _frame_of(thread: int) -> FrameType | None:
    """Python 3.11 can deadlock if it collects while it reads other threads' frames (gh-106883)."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()


class _Body:
    """A running task body, as the watchdog thread sees it."""

    _safe_points: SafePoints
    _is_watched = False
    _greenlet: Any = None
    _last_seen_at: tuple[FrameType, int] | None = None
    """Where the watchdog last found the body. If it is still there next time, it is blocked."""

    def __init__(self, hold: Hold, caller: FrameType, function: object) -> None:
        self._hold, self._function = hold, function
        self._caller: FrameType | None = caller
        self._mutex = threads.mutex()
        self._thread = threads.thread_id()
        self._stepper = Stepper()
        if threads.is_green():
            gevent = sys.modules["gevent"]
            self._greenlet, self._hub = gevent.getcurrent(), gevent.get_hub()

    def interrupt(self) -> None:
        """The watchdog calls this in each round, from the loss of the hold until the body ends."""
        if self._stack(sys._getframe()):
            # The body has called us itself, through `FakeLocks.lose`.
            raise self._hold.error()
        with self._mutex:
            suspended = self._greenlet.gr_frame if self._greenlet else None
            if not (stack := self._stack(suspended or _frame_of(self._thread))):
                return
            if not self._is_watched:
                module = str(getattr(self._function, "__module__", ""))
                self._safe_points, self._is_watched = SafePoints(self._hold, module), True
            self._safe_points.forget_all_but(stack)
            before, self._last_seen_at = self._last_seen_at, (stack[0], stack[0].f_lasti)
            is_blocked = before == self._last_seen_at
            self._stepper.watch(self._step, outside_atomic_code(stack))
            if suspended:
                self._hub.loop.run_callback_threadsafe(self._throw)
            elif is_blocked and self._thread == _signalled_thread:
                _signalled.append(self)
                signal.pthread_kill(self._thread, SIGNAL)

    def _stack(self, frame: FrameType | None) -> list[FrameType]:
        caller = self._caller
        return stack_under(caller, frame) if caller else []

    def _step(self, frame: FrameType) -> None:
        if threads.thread_id() == self._thread:
            self._last_seen_at = None
            is_candidate = frame.f_lasti in layout_of(frame.f_code).candidates
            stack = self._stack(frame) if is_candidate else []
            if stack and self._safe_points.while_running(stack):
                raise self._error()

    def raise_if_blocked(self, frame: FrameType | None) -> None:
        is_blocked = frame and self._last_seen_at == (frame, frame.f_lasti)
        if is_blocked and self._safe_points.while_blocked(self._stack(frame)):
            raise self._error()

    def _throw(self) -> None:
        if self._safe_points.while_blocked(self._stack(self._greenlet.gr_frame)):
            self._greenlet.throw(self._error())

    def _error(self) -> LockLost:
        self._last_seen_at, self._hold.was_interrupted = None, True
        self._safe_points.forget_all_but([])
        return self._hold.error()

    def end(self) -> None:
        self._caller = None
        with self._mutex:
            if self._is_watched:
                self._stepper.stop(self._step)


def run_interruptibly(hold: Hold, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    body, outer = _Body(hold, sys._getframe(), function), hold.interrupt
    try:
        hold.interrupt = body.interrupt
        hold.ledger.update(hold)
        hold.check()
        return function(*args, **kwargs)
    finally:
        body.end()
        hold.interrupt = outer
        hold.ledger.update(hold)
