"""Inboxes, for stores that learn of a turn in another thread than the one that listens."""

from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Inboxes(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[str, SimpleQueue[T | None]] = {}

    def put(self, inbox: str, item: T | None) -> None:
        """None tells the listener that it may have missed something."""
        if queue := self._queues.get(inbox):
            queue.put(item)

    def wake_all(self) -> None:
        """Tell every listener that it may have missed something."""
        for inbox in list(self._queues):
            self.put(inbox, None)

    def take(self, inbox: str, timeout: float) -> list[T] | None:
        if inbox not in self._queues:
            self._queues[inbox] = SimpleQueue()
            return None
        try:
            item = self._queues[inbox].get(timeout=timeout)
        except Empty:
            return []
        return None if item is None else [item]
