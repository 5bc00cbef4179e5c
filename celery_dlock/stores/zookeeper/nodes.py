"""The ephemeral nodes that this session has made, or may have made."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kazoo import exceptions

from celery_dlock.stores.base import Claim, Place
from celery_dlock.stores.zookeeper.paths import parent
from celery_dlock.stores.zookeeper.session import Session
from celery_dlock.stores.zookeeper.tree import Tree

T = TypeVar("T")


@dataclass
class Node:
    renewed: float
    alone: bool = False
    watched_in: int = -1
    """The generation of the connection in which a watch vouches that the node exists."""
    place: Place | None = None
    on_event: Callable[[Any], None] | None = None


class OwnNodes:
    def __init__(self, session: Session, tree: Tree) -> None:
        self._session, self._client, self._tree = session, session.client, tree
        self._claims = tree.claims
        self.nodes: dict[str, Node] = {}
        self._changing: set[str] = set()
        self._changed = threading.Condition()

    def change(self, operation: Callable[..., T], path: str, *args: object) -> T:
        """One at a time for a node: a removal that overtook its creation would leave an orphan."""
        with self._changed:
            self._changed.wait_for(lambda: path not in self._changing)
            self._changing.add(path)
        try:
            return self._session.run(operation, path, *args)
        finally:
            with self._changed:
                self._changing.discard(path)
                self._changed.notify_all()

    def remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        folder, node = parent(path), self.nodes.get(path)
        if claims:
            self._claims.write(key, claims, hold=path)
            self._tree.remove_empty([folder])
        elif not (node and node.alone and self._remove_with_folder(path, folder)):
            removal = self._client.delete_async(path)
            self._tree.remove_empty([folder])
            self._session.find(removal)
        self.nodes.pop(path, None)

    def _remove_with_folder(self, path: str, folder: str) -> bool:
        transaction = self._client.transaction()
        transaction.delete(path)
        transaction.delete(folder)
        try:
            return bool(self._session.results(transaction.commit_async()))
        except (exceptions.NotEmptyError, exceptions.NoNodeError):
            return False
