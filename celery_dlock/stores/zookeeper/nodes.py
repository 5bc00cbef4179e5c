"""The ephemeral nodes that this process has made, or may have made, and which session owns each."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from celery_dlock.stores.base import QueueEntry

# The transaction that ends a session lists the paths of all its ephemeral nodes. If that is more
# than the servers can read, they all stop and cannot load their data again (ZOOKEEPER-4306).
PATH_BYTES_PER_SESSION = 800_000
# Of the first session, so that holds have room even if the server allows no further connection.
RESERVED_FOR_HOLDS = 400_000


@dataclass
class Node:
    session: int
    """The number of its session."""
    renewed: float = 0
    """0 while the node is known not to exist."""
    alone: bool = False
    """It was its folder's only child, so both can probably be removed in one transaction."""
    watched_in: int = -1
    """The generation of the connection in which a watch shows that the node exists."""
    entry: QueueEntry | None = None
    on_event: Callable[[Any], None] | None = None


def _size(path: str) -> int:
    return 4 + len(path.encode())


class OwnNodes:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._path_bytes = [0]
        self._changing: set[str] = set()
        self._changed = threading.Condition()

    @contextmanager
    def changing(self, *paths: str) -> Iterator[None]:
        """One at a time for a node: a removal that overtook its creation would leak the node."""
        with self._changed:
            self._changed.wait_for(lambda: self._changing.isdisjoint(paths))
            self._changing.update(paths)
        try:
            yield
        finally:
            with self._changed:
                for path in paths:
                    if (node := self.nodes.get(path)) and not node.renewed:
                        del self.nodes[path]
                        self._path_bytes[node.session] -= _size(path)
                self._changing.difference_update(paths)
                self._changed.notify_all()

    def reserve(self, path: str, *, is_hold: bool) -> None:
        """Within `changing`: give a new node to the first session that has room for it."""
        with self._changed:
            if path not in self.nodes:
                session = self._find_room(_size(path), is_hold)
                self._path_bytes[session] += _size(path)
                self.nodes[path] = Node(session)

    def _find_room(self, size: int, is_hold: bool) -> int:
        for session, used in enumerate(self._path_bytes):
            reserved = 0 if is_hold or session else RESERVED_FOR_HOLDS
            if not used or used + size + reserved <= PATH_BYTES_PER_SESSION:
                return session
        self._path_bytes.append(0)
        return len(self._path_bytes) - 1

    def mark_gone(self, path: str) -> None:
        """Within `changing`, at whose end the node is forgotten."""
        if node := self.nodes.get(path):
            node.renewed = 0

    def session_of(self, path: str) -> int:
        """Any session can read or remove the node of another process."""
        return node.session if (node := self.nodes.get(path)) else 0
