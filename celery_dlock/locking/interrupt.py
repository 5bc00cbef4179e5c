"""Raises LockLost inside a body, in the best way that its thread allows."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from celery_dlock import native
from celery_dlock.errors import LockLost
from celery_dlock.locking.hold import Hold

# Ignored by default, and unused by Celery.
SIGNAL = signal.SIGURG
_PUBLISH = ("kombu.messaging", "publish")

_signalled_thread: int | None = None
_signalled: list["_Body"] = []


def accept_signals() -> None:
    """Use a signal for bodies in the main thread. Only a signal ends a blocking system call."""
    global _signalled_thread
    if threading.current_thread() is threading.main_thread() and not native.is_green():
        signal.signal(SIGNAL, _on_signal)
        _signalled_thread = threading.get_ident()


def _on_signal(number: int, frame: FrameType | None) -> None:
    while _signalled:
        if (body := _signalled.pop()).may_stop_at(frame):
            raise body.hold.error()


class _Body:
    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self._running = True
        self._interrupted = False
        self._mutex = native.mutex()
        self._thread = threading.get_ident()
        self._is_green = native.is_green()
        if self._is_green:
            gevent = sys.modules["gevent"]
            self._greenlet, self._hub = gevent.getcurrent(), gevent.get_hub()

    def interrupt(self) -> None:
        """Is called again and again until the body has been interrupted."""
        with self._mutex:
            if not self._running or self._interrupted:
                return
            if self._is_green:
                self._hub.loop.run_callback_threadsafe(self._throw)
            elif self._thread == _signalled_thread:
                _signalled.append(self)
                signal.pthread_kill(self._thread, SIGNAL)
            elif self.may_stop_at(sys._current_frames().get(self._thread)):
                self._set_pending(ctypes.py_object(LockLost))

    def may_stop_at(self, frame: FrameType | None) -> bool:
        """True once. Not in a publish: kombu would wait for ever to close its half-read channel."""
        while frame and frame.f_code is not run_interruptibly.__code__:
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _PUBLISH:
                return False
            frame = frame.f_back
        if self._interrupted or not self._running:
            return False
        self._interrupted = True
        return True

    def _throw(self) -> None:
        if self.may_stop_at(self._greenlet.gr_frame):
            self._greenlet.throw(self.hold.error())

    def _set_pending(self, error: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), error)

    def end(self) -> None:
        self._running = False
        with self._mutex:
            if self._interrupted and not self._is_green:
                self._set_pending(None)


def run_interruptibly(hold: Hold, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    body, outer, results = _Body(hold), hold.interrupt, []
    try:
        try:
            hold.interrupt = body.interrupt
            hold.witness.note(hold)
            hold.check()
            results.append(function(*args, **kwargs))
        finally:
            body.end()
    except LockLost as error:
        # An interrupt that arrives just after the body returned must not cost it its result.
        if not results:
            error.args = error.args or hold.error().args
            raise
    finally:
        hold.interrupt = outer
        hold.witness.note(hold)
    return results[0]
