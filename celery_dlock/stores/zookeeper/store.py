"""Holds and lines on ZooKeeper: ephemeral children of `<root>/locks/<key>`.

`hold-<owner>` and `wait-<rank>` hold their labels. The zxid that created a hold is its token.
A waiter watches the place before its own, and only the first watches the holders.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NoReturn, TypeVar

from kazoo import exceptions

from celery_dlock.stores.base import Bid, Claim, Place, Store, View, admits
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import HOLD, WAIT, Tree

T = TypeVar("T")

SWEEP_NODES = 100


@dataclass
class _Node:
    """A node that this session has made, or may have made."""

    renewed: float
    alone: bool = False
    watched_in: int = -1
    """The generation of the connection in which a watch vouches that the node exists."""
    place: Place | None = None
    on_event: Callable[[Any], None] | None = None


class ZooKeeperStore(Store):
    tied_to_process = True
    has_threads = True

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self._inboxes: Inboxes[tuple[str, bool]] = Inboxes()
        self._session = session = Session(url, options, lease, self._inboxes.unsettle)
        self._client = session.client
        self._tree = Tree(session, prefix)
        self._claims, self._folder = self._tree.claims, self._tree.folder
        self._nodes: dict[str, _Node] = {}
        self._changing: set[str] = set()
        self._changed = threading.Condition()
        self._prepared_in = -1
        self._sweeping: Iterator[int] = iter(())
        self.address = session.address
        self.lease = lease

    def acquire(self, bid: Bid) -> int | View:
        return self._change(self._acquire, f"{self._folder(bid.key)}/{HOLD}{bid.owner}", bid)

    def _acquire(self, path: str, bid: Bid) -> int | View:
        first_try = path not in self._nodes
        self._nodes[path] = _Node(monotonic())
        token = self._take_unused(bid, path) if first_try and not bid.rank else None
        answer = token or self._take_in_turn(bid, path, first_try)
        if isinstance(answer, View):
            del self._nodes[path]
        elif bid.claims:
            self._claims.write(bid.key, bid.claims)
        return answer

    def _take_unused(self, bid: Bid, path: str) -> int | None:
        """The usual case in the fewest requests: the key has no folder, and no claim bars it."""
        # Unseen, a barrier would leave a hold for a moment, for which another call is skipped.
        if bid.barriers and self._tree.look(bid.key, bid.barriers, sync=False) != (None, {}):
            return None
        with suppress(Conflict):
            creation = self._create(bid, path, folder_exists=False)
            # Again, for a holder that has come, written a claim and gone meanwhile.
            barriers = self._claims.request(bid.key, bid.barriers)
            token = self._created(creation)
            if self._claims.collect(barriers):
                self._back_out(path)
            self._nodes[path].alone = True
            return token
        return None

    def _take_in_turn(self, bid: Bid, path: str, first_try: bool) -> int | View:
        folder = self._folder(bid.key)
        # A waiter that is refused on an old view only waits on, and a grant is verified.
        children, claims = self._tree.look(bid.key, bid.barriers, not (bid.rank and first_try))
        names = children or ()
        if HOLD + bid.owner in names:
            return self._verify(bid, path, None)
        if claims or not _admits(bid.limit, bid.rank, names):
            view = self._tree.view(folder, children, claims)
            if not claims and len(view.holders) < len(_named(HOLD, names)):
                raise Conflict
            return view
        token = self._verify(bid, path, self._create(bid, path, children is not None, names))
        if WAIT + bid.rank in names:
            self._nodes.pop(f"{folder}/{WAIT}{bid.rank}", None)
        return token

    def _create(self, bid: Bid, path: str, folder_exists: bool, others: Sequence[str] = ()) -> Any:
        folder = self._folder(bid.key)
        transaction = self._client.transaction()
        if not folder_exists:
            transaction.create(folder)
        if WAIT + bid.rank in others:
            transaction.delete(f"{folder}/{WAIT}{bid.rank}")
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
        self._claims.set_clock(stat)
        return int(stat.czxid)

    def _verify(self, bid: Bid, path: str, creation: Any) -> int:
        """Look again after creating a hold: a rival or a claim may have got in between."""
        folder = self._folder(bid.key)
        # A session's reads are at least as new as its own write.
        children, claims = self._tree.look(bid.key, bid.barriers, sync=not creation)
        token = self._created(creation) if creation else None
        holds = _named(HOLD, children)
        if token is None or len(holds) > bid.limit:
            holders = self._tree.view(folder, children, {}).holders
            senior = sorted(holders, key=lambda holder: holder.token)[: bid.limit]
            token = next((holder.token for holder in senior if holder.owner == bid.owner), None)
        # A repeated bid may meet the claims that its own grant wrote.
        ours = set() if creation else {claim[:2] for claim in bid.claims}
        barred = any(claim[:2] not in ours for claim in claims.values())
        if token is None or barred:
            self._back_out(path)
        self._nodes[path].alone = len(children or ()) == 1
        return token

    def _back_out(self, path: str) -> NoReturn:
        self._session.find(self._client.delete_async(path))
        self._session.remove_if_empty(path.rpartition("/")[0])
        raise Conflict

    def relabel(self, key: str, owner: str, label: str) -> None:
        path = f"{self._folder(key)}/{HOLD}{owner}"
        self._run(lambda: self._session.find(self._client.set_async(path, label.encode())))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        return self._run(self._renew, holds)

    def _renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        # A follower answers reads even while it is cut off; a sync has to reach the leader.
        self._session.wait(self._client.sync_async(self._tree.root))
        generation, held, requests = self._session.generation, {}, []
        for key, owner in holds:
            path = f"{self._folder(key)}/{HOLD}{owner}"
            node = self._nodes.get(path)
            held[owner] = node is not None
            if node:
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

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        self._change(self._remove, f"{self._folder(key)}/{HOLD}{owner}", key, claims)

    def _remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        folder, node = path.rpartition("/")[0], self._nodes.get(path)
        if claims:
            if not (all(claim.ttl for claim in claims) and self._claims.create(key, claims, path)):
                self._claims.write(key, claims, hold=path)
            self._tree.remove_empty([folder])
        elif not (node and node.alone and self._remove_with_folder(path, folder)):
            removal = self._client.delete_async(path)
            self._tree.remove_empty([folder])
            self._session.find(removal)
        self._nodes.pop(path, None)

    def _remove_with_folder(self, path: str, folder: str) -> bool:
        transaction = self._client.transaction()
        transaction.delete(path)
        transaction.delete(folder)
        try:
            return bool(self._session.results(transaction.commit_async()))
        except (exceptions.NotEmptyError, exceptions.NoNodeError):
            return False

    def ticket(self) -> int:
        return self._run(self._touch)

    def _touch(self) -> int:
        if not (stat := self._session.find(self._client.set_async(self._tree.locks, b""))):
            self._session.ensure(self._tree.locks)
            raise Conflict
        self._claims.set_clock(stat)
        return int(stat.mzxid)

    def stand(self, place: Place) -> float:
        path = f"{self._folder(place.key)}/{WAIT}{place.rank}"
        return 0 if self._change(self._stand, path, place) else self.lease

    def _stand(self, path: str, place: Place) -> bool:
        node = self._nodes.setdefault(path, _Node(0))
        node.renewed, previous = monotonic(), node.place
        node.on_event = node.on_event or partial(self._wake, place.inbox, path)
        node.place = place
        if previous and previous != place:
            self._session.find(self._client.set_async(path, place.label.encode()))
        turn = self._watch(path) if previous else None
        if turn is None:
            try:
                self._session.wait(
                    self._client.create_async(path, place.label.encode(), ephemeral=True)
                )
            except exceptions.NoNodeError:
                self._session.ensure(self._folder(place.key))
            except exceptions.NodeExistsError:
                pass
            turn = self._watch(path)
        if turn is None:
            raise Conflict
        return turn

    def _wake(self, inbox: str, path: str, event: Any) -> None:
        # Only the first in line watches holds, so the end of one is its turn.
        is_turn = event.type == "DELETED" and event.path.rpartition("/")[2].startswith(HOLD)
        self._inboxes.put(inbox, (path, is_turn))

    def _watch(self, path: str) -> bool | None:
        """Whether it is a place's turn; if not, watch what it waits for. None if it is gone."""
        node, find = self._nodes.get(path), self._session.find
        if not node or not node.place:
            return None
        folder, _, name = path.rpartition("/")
        children = find(self._client.get_children_async(folder)) or ()
        if name not in children:
            return None
        if _admits(node.place.limit, node.place.rank, children):
            return True
        ahead = [place for place in _named(WAIT, children) if place < name]
        awaited = ahead[-1:] or _named(HOLD, children)
        requests = [self._client.get_async(f"{folder}/{n}", node.on_event) for n in awaited]
        if not all([find(request) for request in requests]):  # noqa: C419
            raise Conflict
        return False

    def leave(self, key: str, rank: str) -> None:
        if (path := f"{self._folder(key)}/{WAIT}{rank}") in self._nodes:
            self._change(self._remove, path)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        woken = self._inboxes.take(inbox, timeout)
        if woken is None:
            return None
        turns = [path for path, is_turn in woken if is_turn or self._run(self._watch, path)]
        return [path.rpartition(WAIT)[2] for path in turns]

    def write(self, key: str, claims: Sequence[Claim], provided: str = "") -> None:
        self._run(self._claims.write, key, claims, provided)

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        return self._run(lambda: self._tree.view(self._folder(key), *self._tree.look(key, names)))

    def survey(self, only: str = "") -> Iterator[tuple[str, View]]:
        self._prepare()
        return self._tree.survey(only)

    def sweep(self) -> None:
        self._prepare()
        # The session outlives those whom it serves, so their nodes need a lease of their own.
        for path, node in list(self._nodes.items()):
            if monotonic() - node.renewed > self.lease:
                self._change(self._remove, path)
        # Enough reads to keep up with the writes, however many claims are alive.
        budget, self._claims.written = SWEEP_NODES + 2 * self._claims.written, 0
        for nodes in self._sweeping:
            if (budget := budget - nodes) <= 0:
                return
        self._sweeping = self._tree.tidy({path.rpartition("/")[0] for path in list(self._nodes)})

    def weaknesses(self) -> list[str]:
        self.ticket()
        if abs(self.lease - self._session.requested_lease) < 0.01:
            return []
        return [
            f"ZooKeeper clamps the session timeout, so the lease is {self.lease:g} s and not the "
            f"{self._session.requested_lease:g} s of dlock_lease. See its minSessionTimeout and "
            "maxSessionTimeout."
        ]

    def close(self) -> None:
        self._session.close()
        self._inboxes.unsettle()

    def _change(self, operation: Callable[..., T], path: str, *args: object) -> T:
        """One at a time for a node: a removal that overtook its creation would leave an orphan."""
        with self._changed:
            self._changed.wait_for(lambda: path not in self._changing)
            self._changing.add(path)
        try:
            return self._run(operation, path, *args)
        finally:
            with self._changed:
                self._changing.discard(path)
                self._changed.notify_all()

    def _run(self, operation: Callable[..., T], *args: object) -> T:
        self._prepare()
        return self._session.run(operation, *args)

    def _prepare(self) -> None:
        """Once for each connection: make our folders, and learn the server's time and the lease."""
        if self._prepared_in != (generation := self._session.generation):
            self._session.run(self._touch)
            self._prepared_in, self.lease = generation, self._session.lease


def _unwatch(node: _Node, event: object) -> None:
    node.watched_in = -1


def _named(kind: str, children: Sequence[str] | None) -> list[str]:
    return sorted(name for name in children or () if name.startswith(kind))


def _admits(limit: int, rank: str, children: Sequence[str]) -> bool:
    ranks = [name.removeprefix(WAIT) for name in _named(WAIT, children)]
    return admits(limit, rank, len(_named(HOLD, children)), ranks)
