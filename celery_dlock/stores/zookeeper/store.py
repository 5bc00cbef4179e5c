"""Holds and lines on ZooKeeper, as ephemeral children of `<root>/locks/<key>`, and claims."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, TypeVar

from celery_dlock.stores.base import Bid, Claim, Conditions, Place, Store, View
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.zookeeper.holds import Holds
from celery_dlock.stores.zookeeper.nodes import OwnNodes
from celery_dlock.stores.zookeeper.paths import parent
from celery_dlock.stores.zookeeper.places import Places, Wakings
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import WAIT, Tree

T = TypeVar("T")

SWEEP_NODES = 100


class ZooKeeperStore(Store):
    tied_to_process = True
    has_threads = True

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self._inboxes: Wakings = Inboxes()
        self._session = session = Session(url, options, lease, self._inboxes.unsettle)
        self._tree = tree = Tree(session, prefix)
        self._own = OwnNodes(session, tree)
        self._holds = Holds(session, tree, self._own)
        self._places = Places(session, tree, self._own, self._inboxes)
        self._client, self._claims = session.client, tree.claims
        self._prepared_in = -1
        self._sweeping: Iterator[int] = iter(())
        self.address = session.address
        self.lease = lease

    def acquire(self, bid: Bid) -> int | View:
        return self._change(self._holds.acquire, self._tree.hold(bid.key, bid.owner), bid)

    def relabel(self, key: str, owner: str, label: str) -> None:
        path = self._tree.hold(key, owner)
        self._run(lambda: self._session.find(self._client.set_async(path, label.encode())))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        return self._run(self._holds.renew, holds)

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        self._change(self._own.remove, self._tree.hold(key, owner), key, claims)

    def ticket(self) -> int:
        return self._run(self._touch)

    def _touch(self) -> int:
        if not (stat := self._session.find(self._client.set_async(self._tree.locks, b""))):
            self._session.ensure(self._tree.locks)
            raise Conflict
        self._session.set_clock(stat)
        return int(stat.mzxid)

    def stand(self, place: Place) -> float:
        path = self._tree.place(place.key, place.rank)
        return 0 if self._change(self._places.stand, path, place) else self.lease

    def leave(self, key: str, rank: str) -> None:
        if (path := self._tree.place(key, rank)) in self._own.nodes:
            self._change(self._own.remove, path)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        woken = self._inboxes.take(inbox, timeout)
        if woken is None:
            return None
        turns = [path for path, is_turn in woken if is_turn or self._run(self._places.watch, path)]
        return [path.rpartition(WAIT)[2] for path in turns]

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        return self._run(self._claims.write, key, claims, provided)

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        return self._run(
            lambda: self._tree.view(self._tree.folder(key), *self._tree.look(key, names))
        )

    def survey(self, only: str = "") -> Iterator[tuple[str, View]]:
        self._prepare()
        return self._tree.survey(only)

    def sweep(self) -> None:
        self._prepare()
        # The session outlives those whom it serves, so their nodes need a lease of their own.
        for path, node in list(self._own.nodes.items()):
            if monotonic() - node.renewed > self.lease:
                self._change(self._own.remove, path)
        # Enough reads to keep up with the writes, however many claims are alive.
        budget = SWEEP_NODES + 2 * self._claims.count_written()
        for nodes in self._sweeping:
            if (budget := budget - nodes) <= 0:
                return
        self._sweeping = self._tree.tidy({parent(path) for path in list(self._own.nodes)})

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
        self._prepare()
        return self._own.change(operation, path, *args)

    def _run(self, operation: Callable[..., T], *args: object) -> T:
        self._prepare()
        return self._session.run(operation, *args)

    def _prepare(self) -> None:
        """Once for each connection: make our folders, and learn the server's time and the lease."""
        if self._prepared_in != (generation := self._session.generation):
            self._session.run(self._touch)
            self._prepared_in, self.lease = generation, self._session.lease
