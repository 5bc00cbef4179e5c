"""The entries of a wait queue: `wait-<rank>` nodes.

A waiter watches the entry ahead of its own, and only the first watches the holders.
"""

from functools import partial
from time import monotonic
from typing import Any

from kazoo import exceptions

from celery_dlock.stores.base import QueueEntry
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.zookeeper.nodes import OwnNodes
from celery_dlock.stores.zookeeper.paths import leaf
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import HOLD, WAIT, Tree, admits_among, named

Wakeups = Inboxes[tuple[str, bool]]
"""The path of a queue entry whose watch has fired, and whether that alone means its turn."""


class Entries:
    """For use within `Session.run`."""

    def __init__(self, session: Session, tree: Tree, own: OwnNodes, wakeups: Wakeups) -> None:
        self._session, self._client, self._tree, self._own = session, session.client, tree, own
        self._wakeups = wakeups

    def enqueue(self, path: str, entry: QueueEntry) -> bool:
        """Create or renew the entry, and tell whether it is its turn."""
        node = self._own.nodes[path]
        node.renewed, previous = monotonic(), node.entry
        node.on_event = node.on_event or partial(self._wake, entry.inbox, path)
        node.entry = entry
        if previous and previous != entry:
            self._session.find(self._client.set_async(path, entry.label.encode()))
        turn = self.watch(path) if previous else None
        if turn is None:
            try:
                self._session.wait(
                    self._client.create_async(path, entry.label.encode(), ephemeral=True)
                )
            except exceptions.NoNodeError:
                self._session.ensure(self._tree.folder(entry.key))
            except exceptions.NodeExistsError:
                pass
            turn = self.watch(path)
        if turn is None:
            raise Conflict
        return turn

    def _wake(self, inbox: str, path: str, event: Any) -> None:
        # Only the first waiter watches holds, so the end of a hold means that it is its turn.
        is_turn = event.type == "DELETED" and leaf(event.path).startswith(HOLD)
        self._wakeups.put(inbox, (path, is_turn))

    def watch(self, path: str) -> bool | None:
        """Whether it is an entry's turn; if not, watch what it waits for. None if it is gone."""
        node, find = self._own.nodes.get(path), self._session.find
        if not node or not node.entry:
            return None
        folder, _, name = path.rpartition("/")
        children = find(self._client.get_children_async(folder)) or ()
        if name not in children:
            return None
        if admits_among(node.entry.limit, node.entry.rank, children):
            return True
        ahead = [entry for entry in named(WAIT, children) if entry < name]
        awaited = ahead[-1:] or named(HOLD, children)
        requests = [self._client.get_async(f"{folder}/{n}", node.on_event) for n in awaited]
        if not all([find(request) for request in requests]):  # noqa: C419
            raise Conflict
        return False
