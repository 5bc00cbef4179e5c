"""What one session does to holds and queue entries: the nodes `hold-<owner>` and `wait-<rank>`.

A hold's token is the zxid of its creation.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from posixpath import basename, dirname
from time import monotonic
from typing import Any

from kazoo import exceptions

from celery_dlock.stores.base import ABSENT, AcquireRequest, Claim, Granted, QueueEntry, Refused
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.zookeeper.checkup import is_standalone
from celery_dlock.stores.zookeeper.heartbeat import Heartbeat
from celery_dlock.stores.zookeeper.nodes import Node, OwnNodes
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import HOLD, WAIT, Tree, admits_among, named

Wakeups = Inboxes[tuple[str, bool]]
"""The path of a queue entry whose watch has fired, and whether that alone means its turn."""


class Entries:
    """A waiter watches the entry ahead of its own, and only the first watches the holders."""

    def __init__(self, session: Session, tree: Tree, own: OwnNodes, wakeups: Wakeups) -> None:
        self._session, self._client, self._tree, self._own = session, session.client, tree, own
        self._wakeups = wakeups

    def enqueue(self, path: str, entry: QueueEntry) -> bool:
        """Create or renew the entry, and tell whether it is its turn."""
        node = self._own.nodes[path]
        node.renewed, previous = monotonic(), node.entry
        node.on_event = node.on_event or partial(self._wake, entry.inbox, path)
        node.entry, label = entry, entry.label.encode()
        if previous and previous != entry:
            self._session.find(self._client.set_async(path, label))
        turn = self.watch(path) if previous else None
        if turn is None:
            try:
                self._session.wait(self._client.create_async(path, label, ephemeral=True))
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
        is_turn = event.type == "DELETED" and basename(event.path).startswith(HOLD)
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


class Operations:
    """Those of one session. All but `prepare` are for use within `Session.run`."""

    def __init__(self, session: Session, prefix: str, own: OwnNodes, wakeups: Wakeups) -> None:
        self.session, self._client, self._own = session, session.client, own
        self.tree = Tree(session, prefix)
        self._heartbeat = Heartbeat(session, self.tree)
        self.entries = Entries(session, self.tree, own, wakeups)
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

    def acquire(self, path: str, request: AcquireRequest, asked: float) -> Granted | Refused:
        """`asked` is when the caller began to wait for this grant."""
        node, began, generation = self._own.nodes[path], monotonic(), self.session.generation
        first_try, node.renewed = not node.renewed, began
        answer = self._take(request, path, first_try)
        if isinstance(answer, Refused):
            self._own.mark_gone(path)
            return answer
        self._heartbeat.confirm(asked, began, generation)
        if request.claims:
            self._write_claims(request)
        return answer

    def _write_claims(self, request: AcquireRequest) -> None:
        """Under a limit above 1, another holder may have written the same claim since we looked."""
        key, claims, stored = request.key, request.claims, self.tree.claims
        names = [claim.name for claim in claims] if request.limit > 1 else []
        provided = {name: ABSENT for name in names if request.conditions.get(name) == ABSENT}
        if not (stored.write(key, claims, provided) or stored.are_stored(key, claims)):
            raise Conflict

    def _take(self, request: AcquireRequest, path: str, first_try: bool) -> Granted | Refused:
        """Look at the key, create the hold, and verify it.

        An up-to-date look costs a write, so the first try makes do with one that may be old.
        """
        key, owner, limit, _, rank, conditions, _ = request
        children: list[str] | None = None
        claims: dict[str, Claim] = {}
        # Without conditions, just assume that the key is unused. With them, look: a hold that
        # had to be taken back could get another call skipped meanwhile.
        if conditions or rank or not first_try:
            children, claims = self.tree.look(key, conditions, not first_try)
        names, fails_condition = children or (), request.is_refused_by(claims)
        # An old view is good enough to take an unused key, or for a waiter, which will ask again.
        if first_try and not rank and (fails_condition or children is not None):
            raise Conflict
        if HOLD + owner in names:
            return self._verify(request, path, None)
        if fails_condition or not admits_among(limit, rank, names):
            snapshot = self.tree.snapshot(dirname(path), children, claims)
            if not fails_condition and len(snapshot.holders) < len(named(HOLD, names)):
                raise Conflict
            return Refused(snapshot)
        entry = self.tree.entry(key, rank) if WAIT + rank in names else ""
        transaction = self._client.transaction()
        if children is None:
            transaction.create(dirname(path))
        if entry:
            transaction.delete(entry)
        transaction.create(path, ephemeral=True)
        # Of all the steps of a transaction, only this one answers with the zxid.
        transaction.set_data(path, request.label.encode())
        granted = self._verify(request, path, transaction.commit_async(), children is None)
        self._own.mark_gone(entry)
        return granted

    def _created(self, commit: Any) -> int:
        try:
            stat = self.session.results(commit)[-1]
        except exceptions.NodeExistsError:
            raise Conflict from None
        except exceptions.NoNodeError:
            self.session.ensure(self.tree.locks)
            raise Conflict from None
        self.session.set_clock(stat)
        return int(stat.czxid)

    def _verify(
        self, request: AcquireRequest, path: str, creation: Any, made_folder: bool = False
    ) -> Granted:
        """Look again after creating a hold: a rival or a claim may have got in between."""
        folder = dirname(path)
        children: list[str] | None = [basename(path)]
        if made_folder:
            # No hold is older than its folder, so only the claims need a second look.
            claims = self.tree.claims.read(request.key, request.conditions)
        else:
            # Either way there is a write, and a session's reads are at least as new as that.
            children, claims = self.tree.look(request.key, request.conditions, not creation)
        token = self._created(creation) if creation else None
        holds = named(HOLD, children)
        if token is None or len(holds) > request.limit:
            holders = self.tree.snapshot(folder, children, {}).holders
            oldest = sorted(holders, key=lambda holder: holder.token)[: request.limit]
            token = next((holder.token for holder in oldest if holder.owner == request.owner), None)
        # A repeated request may meet the claims that its own grant wrote.
        ours = set() if creation else {claim[:2] for claim in request.claims}
        others = {name: claim for name, claim in claims.items() if claim[:2] not in ours}
        if token is None or request.is_refused_by(others):
            self.session.find(self._client.delete_async(path))
            self.session.try_to_remove(folder)
            raise Conflict
        self._own.nodes[path].alone = len(children or ()) == 1
        return Granted(token)

    def renew(self, paths: Mapping[str, str], asked: float) -> dict[str, bool]:
        """Whether each owner still has its node. A watch on the node saves reading it again."""
        began, generation = monotonic(), self.session.generation
        self.tree.touch()
        self._heartbeat.confirm(asked, began, generation)
        generation, held, requests = self.session.generation, {}, []
        for owner, path in paths.items():
            node = self._own.nodes.get(path)
            held[owner] = False
            if node and node.renewed:
                held[owner] = True
                node.renewed = monotonic()
                if node.watched_in != generation:
                    node.watched_in = generation
                    node.on_event = node.on_event or partial(_unwatch, node)
                    requests.append((owner, node, self._client.get_async(path, node.on_event)))
        try:
            for owner, node, request in requests:
                if self.session.find(request) is None:
                    held[owner], node.watched_in = False, -1
        except BaseException:
            for _, node, _ in requests:
                node.watched_in = -1
            raise
        return held

    def remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        """Write the claims, and remove a hold or a queue entry."""
        folder, node = dirname(path), self._own.nodes.get(path)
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


def _unwatch(node: Node, event: object) -> None:
    node.watched_in = -1
