"""Tells the main process that a call has its key, so that its message may be acknowledged."""

import os
import struct
from collections.abc import Callable
from weakref import WeakValueDictionary

from celery_dlock.errors import StoreUnavailable

NOTE = struct.Struct("=Q")
"""The number of a dispatch, as it is written to a pipe. 0 only wakes the reader."""

listeners: WeakValueDictionary[tuple[int, str], Callable[[int], None]] = WeakValueDictionary()
"""By process and pipe, while its `Loop` lives. A pool within the main process needs no pipe."""
writers: dict[str, int] = {}
"""This process's descriptor for each pipe."""


def report_start(pipe: str, number: int) -> None:
    """Raises StoreUnavailable if the main process cannot be told, so that the call is deferred."""
    if listener := listeners.get((os.getpid(), pipe)):
        listener(number)
    elif pipe:
        try:
            os.write(writers.get(pipe, -1), NOTE.pack(number))
        except OSError as error:
            raise StoreUnavailable(f"A child cannot report a start: {error}.") from error
