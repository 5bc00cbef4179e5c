"""A pool of the connections that are not in use."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from time import monotonic
from typing import Generic, Protocol, TypeVar

from celery_dlock.compat import threads

MAX_IDLE = 64
TRIM_AFTER = 5.0


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Idle(Generic[T]):
    """Hands out the open connection that was used last, and never makes a caller wait for one.

    That one stays open. The others are closed once they have been unused for `TRIM_AFTER`.
    """

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._domain = threads.socket_domain()
        self._is_green = threads.is_green()
        self._idle: defaultdict[int, list[tuple[float, T]]] = defaultdict(list)
        self._timers: set[int] = set()

    def take(self) -> T:
        try:
            return self._idle[self._domain()].pop()[1]
        except IndexError:
            return self._create()

    def keep(self, connection: T) -> None:
        idle = self._idle[self._domain()]
        # A link to Redis is kept also when it has failed, and connects again at its next use.
        if getattr(connection, "is_open", True):
            idle.append((monotonic(), connection))
        else:
            idle.insert(0, (monotonic(), connection))
        if len(idle) > 1:
            self._trim()

    def _trim(self) -> None:
        domain, stale_before = self._domain(), monotonic() - TRIM_AFTER
        idle = self._idle[domain]
        for entry in idle[:-1]:
            if entry[0] < stale_before or len(idle) > MAX_IDLE:
                # It is gone if another thread has taken it meanwhile.
                with suppress(ValueError):
                    idle.remove(entry)
                    entry[1].close()
        # In a quiet process, the lease manager's sweeps cause the trimming. Its native thread
        # cannot close the sockets of greenlets, so those need a timer.
        if self._is_green and len(idle) > 1 and domain not in self._timers:
            self._timers.add(domain)
            import_module("gevent").spawn_later(TRIM_AFTER, self._trim_again)

    def _trim_again(self) -> None:
        self._timers.discard(self._domain())
        self._trim()

    def take_all(self) -> list[T]:
        idle, taken = self._idle[self._domain()], []
        # One by one, because another thread may be taking from the same list.
        with suppress(IndexError):
            while True:
                taken.append(idle.pop()[1])
        return taken
