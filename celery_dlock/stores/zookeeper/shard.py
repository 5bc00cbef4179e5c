"""One session, and all that works through it. Most processes need only one."""

from collections.abc import Sequence

from kazoo import exceptions

from celery_dlock.stores.base import Claim
from celery_dlock.stores.zookeeper.checkup import is_standalone
from celery_dlock.stores.zookeeper.heartbeat import Heartbeat
from celery_dlock.stores.zookeeper.holds import Holds
from celery_dlock.stores.zookeeper.nodes import OwnNodes
from celery_dlock.stores.zookeeper.paths import parent
from celery_dlock.stores.zookeeper.places import Places, Wakings
from celery_dlock.stores.zookeeper.session import Session
from celery_dlock.stores.zookeeper.tree import Tree


class Shard:
    def __init__(self, session: Session, prefix: str, own: OwnNodes, wakings: Wakings) -> None:
        self.session, self._client, self._own = session, session.client, own
        self.tree = Tree(session, prefix)
        self._heartbeat = Heartbeat(session, self.tree)
        self.holds = Holds(session, self.tree, own, self._heartbeat)
        self.places = Places(session, self.tree, own, wakings)
        self._prepared_in = -1

    @property
    def lease(self) -> float:
        """How long the session surely outlives the sending of a grant or a renewal."""
        return self.session.timeout - self._heartbeat.lag

    def prepare(self) -> None:
        """Once for each connection: make our folders, and learn the server's time and kind."""
        if self._prepared_in != (generation := self.session.generation):
            self.session.run(self.tree.touch)
            if not self.session.run(is_standalone, self.session):
                self._heartbeat.start()
            self._prepared_in = generation

    def remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        """Within `Session.run`: write the claims, and remove a hold or a place."""
        folder, node = parent(path), self._own.nodes.get(path)
        if claims:
            # An old view makes a write fail and try again, but would leave a removal undone.
            if not all(claim.ttl for claim in claims):
                self._client.sync_async(self.tree.root)
            self.tree.claims.write(key, claims, hold=path)
            self.tree.remove_empty([folder])
        elif not (node and node.alone and self._remove_with_folder(path, folder)):
            removal = self._client.delete_async(path)
            self.tree.remove_empty([folder])
            self.session.find(removal)
        self._own.mark_gone(path)

    def _remove_with_folder(self, path: str, folder: str) -> bool:
        transaction = self._client.transaction()
        transaction.delete(path)
        transaction.delete(folder)
        try:
            return bool(self.session.results(transaction.commit_async()))
        except (exceptions.NotEmptyError, exceptions.NoNodeError):
            return False
