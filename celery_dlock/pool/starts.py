"""Tells the main process that a launch has its key, so that its message may be acknowledged."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Protocol
from weakref import WeakValueDictionary

NOTE_SIZE = 8


class Listener(Protocol):
    def on_start(self, launch: int, /) -> None: ...


listeners: WeakValueDictionary[tuple[int, str], Listener] = WeakValueDictionary()
"""By process and pipe. A pool within the main process needs no pipe."""


def report_start(pipe: str, launch: int) -> None:
    if listener := listeners.get((os.getpid(), pipe)):
        listener.on_start(launch)
    elif pipe:
        os.write(_writer(pipe), launch.to_bytes(NOTE_SIZE, "big"))


def launches_in(notes: bytes) -> Iterator[int]:
    for offset in range(0, len(notes), NOTE_SIZE):
        yield int.from_bytes(notes[offset : offset + NOTE_SIZE], "big")


@cache
def _writer(pipe: str) -> int:
    return os.open(pipe, os.O_RDWR)
