"""Ties a transaction to the very nodes that were read.

A version alone cannot, because it starts at 0 again when a node is deleted and made anew. A pin
is an ephemeral child with a unique name. No client can delete its parent and leave it, so a
transaction that deletes the pin fails unless the parent is still the same node.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4

from kazoo.exceptions import NoNodeError

from celery_dlock.stores.zookeeper.session import Session


class Pins:
    """For use within `Session.run`. Close it, to take back the pins that were not used."""

    def __init__(self, session: Session) -> None:
        self._session, self._client = session, session.client
        self._name = ""
        self._creations: dict[str, Any] = {}
        self._pinned_late: set[str] = set()
        """After the node was read, so that its stat does not count our pin."""

    def add(self, path: str) -> None:
        """Pinning a node before it is read saves `secure` a round trip."""
        self._name = self._name or f"pin-{uuid4().hex}"
        self._creations[path] = self._client.create_async(f"{path}/{self._name}", ephemeral=True)

    def secure(self, stats: Mapping[str, Any]) -> list[str]:
        """Pin nodes that have been read. Returns those that are still as they were."""
        late = [path for path in stats if not self._is_pinned(path)]
        self._pinned_late.update(late)
        for path in late:
            self.add(path)
        checks = {path: self._client.exists_async(path) for path in late}
        now = {**stats, **{path: self._session.wait(check) for path, check in checks.items()}}
        return [path for path, stat in now.items() if stat and stat.mzxid == stats[path].mzxid]

    def _is_pinned(self, path: str) -> bool:
        if path in self._creations and not self._session.find(self._creations[path]):
            del self._creations[path]
        return path in self._creations

    def require(self, transaction: Any, path: str, stat: Any) -> None:
        """Make the transaction depend on a secured node being unchanged."""
        transaction.delete(f"{path}/{self._name}")
        transaction.check(path, stat.version)

    def of_others(self, path: str, stat: Any) -> list[str]:
        """The paths of other clients' pins. Whoever loses a pin reads again."""
        ours = 1 if path in self._creations and path not in self._pinned_late else 0
        if stat.numChildren <= ours:
            return []
        names = self._session.find(self._client.get_children_async(path)) or ()
        return [f"{path}/{name}" for name in names if name != self._name]

    def used(self, paths: Iterable[str]) -> None:
        """A transaction that required these nodes has succeeded."""
        for path in paths:
            del self._creations[path]

    def close(self) -> None:
        for path, creation in self._creations.items():
            if not isinstance(creation.exception, NoNodeError):
                self._client.delete_async(f"{path}/{self._name}")
