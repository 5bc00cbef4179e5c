"""Native threads and locks, which keep working under gevent while a greenlet does not yield."""

import _thread
import importlib
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def is_green() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def _unpatched(name: str) -> Any:
    if is_green():
        return importlib.import_module("gevent.monkey").get_original("_thread", name)
    return getattr(_thread, name)


def spawn(target: Callable[[], object], name: str, native: bool = True) -> None:
    if native and is_green():
        _unpatched("start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


mutex: Callable[[], threading.Lock] = _unpatched("allocate_lock")
"""Makes a lock for code that never switches greenlets while it holds the lock."""

thread_id: Callable[[], int] = _unpatched("get_ident")
"""The id of the native thread, which all its greenlets share."""


def socket_domain() -> Callable[[], int]:
    """A function whose result is equal for callers that may share a socket.

    gevent ties a socket to the thread that opened it. Without gevent, all threads may share.
    """
    return thread_id if is_green() else int


class Job:
    """A thread that sleeps for `pause()` seconds, calls `one_round`, and starts over.

    Under gevent each native thread leaves a hub behind, so a short-lived job must not be native.
    """

    def __init__(
        self,
        name: str,
        one_round: Callable[[], object],
        pause: Callable[[], float],
        native: bool = True,
    ) -> None:
        self._name, self._one_round, self._pause = name, one_round, pause
        self._is_native, self._is_stopped = native, False
        # Plain locks serve as events here, because gevent patches `threading.Event`.
        self._asleep, self._running = (mutex() if native else threading.Lock() for _ in range(2))
        self._asleep.acquire()

    def start(self) -> None:
        spawn(self._run, f"dlock-{self._name}", self._is_native)

    def wake(self) -> None:
        """End the present sleep, or skip the next."""
        with suppress(RuntimeError):
            self._asleep.release()

    def stop(self, wait: bool = False) -> None:
        self._is_stopped = True
        self.wake()
        if wait:
            with self._running:
                pass

    def _run(self) -> None:
        is_failing = False
        with self._running:
            while not self._is_stopped:
                self._asleep.acquire(timeout=max(self._pause(), 0))
                try:
                    if not self._is_stopped:
                        self._one_round()
                    is_failing = False
                except Exception:
                    # Only the first of a series is logged, as there are many rounds a second.
                    if not is_failing:
                        logger = logging.getLogger("celery_dlock")
                        logger.exception("The lock %s failed, and carries on.", self._name)
                    is_failing = True
