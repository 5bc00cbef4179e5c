"""Tells the main process that a call has its key, so that its message may be acknowledged."""

import os
from collections.abc import Iterator
from typing import Protocol
from weakref import WeakValueDictionary

from celery_dlock.errors import StoreUnavailable

NOTE_SIZE = 8


class Listener(Protocol):
    def on_start(self, number: int, /) -> None: ...


listeners: WeakValueDictionary[tuple[int, str], Listener] = WeakValueDictionary()
"""By process and pipe. A pool within the main process needs no pipe."""
writers: dict[str, int] = {}
"""This process's descriptor for each pipe."""


def report_start(pipe: str, number: int) -> None:
    """Raises StoreUnavailable if the main process cannot be told, so that the call is deferred."""
    if listener := listeners.get((os.getpid(), pipe)):
        listener.on_start(number)
    elif pipe:
        try:
            os.write(writers.get(pipe, -1), number.to_bytes(NOTE_SIZE, "big"))
        except OSError as error:
            raise StoreUnavailable(f"A child cannot report a start: {error}.") from error


def numbers_in(notes: bytes) -> Iterator[int]:
    for offset in range(0, len(notes), NOTE_SIZE):
        yield int.from_bytes(notes[offset : offset + NOTE_SIZE], "big")
