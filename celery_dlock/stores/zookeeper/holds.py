"""Taking and renewing holds: `hold-<owner>` nodes, whose token is the zxid that created them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from kazoo import exceptions

from celery_dlock.stores.base import AcquireRequest, Granted, Refused, Snapshot
from celery_dlock.stores.zookeeper.heartbeat import Heartbeat
from celery_dlock.stores.zookeeper.nodes import Node, OwnNodes
from celery_dlock.stores.zookeeper.paths import parent
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import HOLD, WAIT, Tree, admits_among, named


class Holds:
    """For use within `Session.run`."""

    def __init__(self, session: Session, tree: Tree, own: OwnNodes, heartbeat: Heartbeat) -> None:
        self._session, self._client, self._tree, self._own = session, session.client, tree, own
        self._claims, self._heartbeat = tree.claims, heartbeat

    def acquire(self, path: str, bid: AcquireRequest, asked: float) -> Granted | Refused:
        node, began, generation = self._own.nodes[path], monotonic(), self._session.generation
        first_try, node.renewed = not node.renewed, began
        token = self._take_unused(bid, path) if first_try and not bid.rank else None
        answer = token or self._take_in_turn(bid, path, first_try)
        if isinstance(answer, Snapshot):
            self._own.mark_gone(path)
            return Refused(answer)
        self._heartbeat.confirm(asked, began, generation)
        if bid.claims:
            self._claims.write(bid.key, bid.claims)
        return Granted(answer)

    def _take_unused(self, bid: AcquireRequest, path: str) -> int | None:
        """The usual case in the fewest requests: the key has no folder, and no claim bars it."""
        # Unseen, a barrier would leave a hold for a moment, for which another call is skipped.
        if bid.conditions:
            children, claims = self._tree.look(bid.key, bid.conditions, fresh=False)
            if children is not None or bid.is_refused_by(claims):
                return None
        with suppress(Conflict):
            creation = self._create(bid, path, folder_exists=False)
            # Again, for a holder that has come, written a claim and gone meanwhile.
            barriers = self._claims.request(bid.key, bid.conditions)
            token = self._created(creation)
            if bid.is_refused_by(self._claims.collect(barriers)):
                self._back_out(path)
            self._own.nodes[path].alone = True
            return token
        return None

    def _take_in_turn(self, bid: AcquireRequest, path: str, first_try: bool) -> int | Snapshot:
        folder = self._tree.folder(bid.key)
        # A waiter that is refused on an old view only waits on, and a grant is verified.
        children, claims = self._tree.look(bid.key, bid.conditions, not (bid.rank and first_try))
        names = children or ()
        if HOLD + bid.owner in names:
            return self._verify(bid, path, None)
        is_refused = bid.is_refused_by(claims)
        if is_refused or not admits_among(bid.limit, bid.rank, names):
            view = self._tree.view(folder, children, claims)
            if not is_refused and len(view.holders) < len(named(HOLD, names)):
                raise Conflict
            return view
        token = self._verify(bid, path, self._create(bid, path, children is not None, names))
        if WAIT + bid.rank in names:
            self._own.mark_gone(self._tree.place(bid.key, bid.rank))
        return token

    def _create(
        self, bid: AcquireRequest, path: str, folder_exists: bool, others: Sequence[str] = ()
    ) -> Any:
        folder = self._tree.folder(bid.key)
        transaction = self._client.transaction()
        if not folder_exists:
            transaction.create(folder)
        if WAIT + bid.rank in others:
            transaction.delete(self._tree.place(bid.key, bid.rank))
        transaction.create(path, ephemeral=True)
        # Of all the steps of a transaction, only this one answers with the zxid.
        transaction.set_data(path, bid.label.encode())
        return transaction.commit_async()

    def _created(self, commit: Any) -> int:
        try:
            stat = self._session.results(commit)[-1]
        except exceptions.NodeExistsError:
            raise Conflict from None
        except exceptions.NoNodeError:
            self._session.ensure(self._tree.locks)
            raise Conflict from None
        self._session.set_clock(stat)
        return int(stat.czxid)

    def _verify(self, bid: AcquireRequest, path: str, creation: Any) -> int:
        """Look again after creating a hold: a rival or a claim may have got in between."""
        folder = self._tree.folder(bid.key)
        # Either way there is a write, and a session's reads are at least as new as that.
        children, claims = self._tree.look(bid.key, bid.conditions, fresh=not creation)
        token = self._created(creation) if creation else None
        holds = named(HOLD, children)
        if token is None or len(holds) > bid.limit:
            holders = self._tree.view(folder, children, {}).holders
            senior = sorted(holders, key=lambda holder: holder.token)[: bid.limit]
            token = next((holder.token for holder in senior if holder.owner == bid.owner), None)
        # A repeated bid may meet the claims that its own grant wrote.
        ours = set() if creation else {claim[:2] for claim in bid.claims}
        others = {name: claim for name, claim in claims.items() if claim[:2] not in ours}
        if token is None or bid.is_refused_by(others):
            self._back_out(path)
        self._own.nodes[path].alone = len(children or ()) == 1
        return token

    def _back_out(self, path: str) -> NoReturn:
        self._session.find(self._client.delete_async(path))
        self._session.try_to_remove(parent(path))
        raise Conflict

    def renew(self, paths: Mapping[str, str], asked: float) -> dict[str, bool]:
        """For the owners of these paths."""
        began, generation = monotonic(), self._session.generation
        self._tree.touch()
        self._heartbeat.confirm(asked, began, generation)
        generation, held, requests = self._session.generation, {}, []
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
                if self._session.find(request) is None:
                    held[owner], node.watched_in = False, -1
        except BaseException:
            for _, node, _ in requests:
                node.watched_in = -1
            raise
        return held


def _unwatch(node: Node, event: object) -> None:
    node.watched_in = -1
