"""Places in a line: `wait-<rank>` nodes.

A waiter watches the place before its own, and only the first watches the holders.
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

Wakings = Inboxes[tuple[str, bool]]
"""The path of a place whose watch has fired, and whether that alone means its turn."""


class Places:
    """For use within `Session.run`."""

    def __init__(self, session: Session, tree: Tree, own: OwnNodes, wakings: Wakings) -> None:
        self._session, self._client, self._tree, self._own = session, session.client, tree, own
        self._wakings = wakings

    def enqueue(self, path: str, place: QueueEntry) -> bool:
        node = self._own.nodes[path]
        node.renewed, previous = monotonic(), node.place
        node.on_event = node.on_event or partial(self._wake, place.inbox, path)
        node.place = place
        if previous and previous != place:
            self._session.find(self._client.set_async(path, place.label.encode()))
        turn = self.watch(path) if previous else None
        if turn is None:
            try:
                self._session.wait(
                    self._client.create_async(path, place.label.encode(), ephemeral=True)
                )
            except exceptions.NoNodeError:
                self._session.ensure(self._tree.folder(place.key))
            except exceptions.NodeExistsError:
                pass
            turn = self.watch(path)
        if turn is None:
            raise Conflict
        return turn

    def _wake(self, inbox: str, path: str, event: Any) -> None:
        # Only the first in line watches holds, so the end of one is its turn.
        is_turn = event.type == "DELETED" and leaf(event.path).startswith(HOLD)
        self._wakings.put(inbox, (path, is_turn))

    def watch(self, path: str) -> bool | None:
        """Whether it is a place's turn; if not, watch what it waits for. None if it is gone."""
        node, find = self._own.nodes.get(path), self._session.find
        if not node or not node.place:
            return None
        folder, _, name = path.rpartition("/")
        children = find(self._client.get_children_async(folder)) or ()
        if name not in children:
            return None
        if admits_among(node.place.limit, node.place.rank, children):
            return True
        ahead = [place for place in named(WAIT, children) if place < name]
        awaited = ahead[-1:] or named(HOLD, children)
        requests = [self._client.get_async(f"{folder}/{n}", node.on_event) for n in awaited]
        if not all([find(request) for request in requests]):  # noqa: C419
            raise Conflict
        return False
