"""Connections that wait for their next use."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from celery_dlock import native

MAX_IDLE = 64


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Idle(Generic[T]):
    """Hands out the connection that was used last, and never makes a caller wait for one."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._domain = native.socket_domain()
        self._idle: defaultdict[int, list[T]] = defaultdict(list)

    def take(self) -> T:
        try:
            return self._idle[self._domain()].pop()
        except IndexError:
            return self._create()

    def keep(self, connection: T) -> None:
        if len(idle := self._idle[self._domain()]) < MAX_IDLE:
            idle.append(connection)
        else:
            connection.close()

    def take_all(self) -> list[T]:
        idle, taken = self._idle[self._domain()], []
        # One by one, because another thread may be taking from the same list.
        with suppress(IndexError):
            while True:
                taken.append(idle.pop())
        return taken
