"""Threads of the operating system, which go on while a greenlet computes without yielding."""

import _thread
import importlib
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


def spawn(target: Callable[[], object], name: str) -> None:
    if is_green():
        _unpatched("start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


mutex: Callable[[], threading.Lock] = _unpatched("allocate_lock")
"""Makes a lock for sections that never yield."""

thread_id: Callable[[], int] = _unpatched("get_ident")
"""The same for all the greenlets of a thread."""


def socket_domain() -> Callable[[], int]:
    """Tells apart callers who cannot share a socket: gevent ties one to its thread's hub."""
    return thread_id if is_green() else int


class Bell:
    """Ends the sleep of one native thread, now or when it next sleeps."""

    def __init__(self) -> None:
        self._silence = mutex()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):
            self._silence.release()

    def wait(self, seconds: float) -> None:
        self._silence.acquire(timeout=max(seconds, 0))
