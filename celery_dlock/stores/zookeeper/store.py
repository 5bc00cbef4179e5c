"""Holds and lines on ZooKeeper, as ephemeral children of `<root>/locks/<key>`, and claims."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.stores.base import (
    AcquireRequest,
    Claim,
    Conditions,
    Granted,
    QueueEntry,
    Refused,
    Snapshot,
    Store,
)
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.zookeeper.checkup import refuse_mistakes
from celery_dlock.stores.zookeeper.nodes import OwnNodes
from celery_dlock.stores.zookeeper.paths import parent
from celery_dlock.stores.zookeeper.places import Wakings
from celery_dlock.stores.zookeeper.session import Session
from celery_dlock.stores.zookeeper.shard import Shard
from celery_dlock.stores.zookeeper.tree import WAIT

SWEEP_NODES = 100


class ZooKeeperStore(Store):
    tied_to_process = True
    has_threads = True

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self._inboxes: Wakings = Inboxes()
        self._own = OwnNodes()
        self._prefix = prefix
        self._new_session = partial(Session, url, options, lease, self._inboxes.unsettle)
        self._shards: list[Shard] = []
        self._growing = threading.Lock()
        first = self._grow_to(0)
        self._session, self._client, self._tree = first.session, first.session.client, first.tree
        self._sweeping: Iterator[int] = iter(())
        self._requested_lease = self.lease = lease
        self.address = first.session.address

    def acquire(self, bid: AcquireRequest) -> Granted | Refused:
        path, asked = self._tree.hold(bid.key, bid.owner), monotonic()
        # A grant also removes the bidder's place.
        places = [self._tree.place(bid.key, bid.rank)] if bid.rank else []
        with self._own.changing(path, *places):
            self._own.reserve(path, is_hold=True)
            shard = self._shard_of(path)
            return shard.session.run(shard.holds.acquire, path, bid, asked)

    def relabel(self, key: str, owner: str, label: str) -> None:
        path = self._tree.hold(key, owner)
        session = self._shard_of(path).session
        session.run(lambda: session.find(session.client.set_async(path, label.encode())))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        asked = monotonic()
        by_shard: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for key, owner in holds:
            path = self._tree.hold(key, owner)
            by_shard[self._own.shard_of(path)][owner] = path
        held: dict[str, bool] = {}
        for number, paths in by_shard.items():
            try:
                shard = self._shard(number)
                held |= shard.session.run(shard.holds.renew, paths, asked)
            except StoreUnavailable:
                if not held:
                    raise
                # Waiting for more sessions would make the answers that we have come too late.
                break
        return held

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        path = self._tree.hold(key, owner)
        try:
            self._remove(path, key, claims)
        except ConfigurationError:
            # Claims that are too large must not keep the key taken.
            self._remove(path)
            raise

    def ticket(self, key: str = "") -> int:
        return self._shard(0).session.run(self._tree.touch)

    def enqueue(self, place: QueueEntry) -> float:
        path = self._tree.place(place.key, place.rank)
        with self._own.changing(path):
            self._own.reserve(path, is_hold=False)
            shard = self._shard_of(path)
            return 0 if shard.session.run(shard.places.enqueue, path, place) else self.lease

    def dequeue(self, key: str, rank: str) -> None:
        if (path := self._tree.place(key, rank)) in self._own.nodes:
            self._remove(path)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        woken = self._inboxes.take(inbox, timeout)
        if woken is None:
            return None
        turns = [path for path, is_turn in woken if is_turn or self._watch(path)]
        return [path.rpartition(WAIT)[2] for path in turns]

    def _watch(self, path: str) -> bool | None:
        shard = self._shard_of(path)
        return shard.session.run(shard.places.watch, path)

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        return self._shard(0).tree.claims.compare_and_write(key, claims, provided or {})

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        tree = self._tree
        return self._shard(0).session.run(
            lambda: tree.view(tree.folder(key), *tree.look(key, names))
        )

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        return self._shard(0).tree.scan(only)

    def sweep(self) -> None:
        tree = self._shard(0).tree
        # A session outlives those whom it serves, so their nodes need a lease of their own.
        for path, node in list(self._own.nodes.items()):
            if node.renewed and monotonic() - node.renewed > self.lease:
                self._remove(path)
        # Enough reads to keep up with the writes, however many claims are alive.
        budget = SWEEP_NODES + 2 * sum(shard.tree.claims.count_written() for shard in self._shards)
        for nodes in self._sweeping:
            if (budget := budget - nodes) <= 0:
                return
        self._sweeping = tree.tidy({parent(path) for path in list(self._own.nodes)})

    def weaknesses(self) -> list[str]:
        self._session.run(refuse_mistakes, self._session, self._tree)
        timeout = self._shard(0).session.timeout
        if abs(timeout - self._requested_lease) < 0.01:
            return []
        return [
            f"ZooKeeper clamps the session timeout, so the lease is {timeout:g} s and not the "
            f"{self._requested_lease:g} s of dlock_lease. See its minSessionTimeout and "
            "maxSessionTimeout."
        ]

    def close(self) -> None:
        for shard in self._shards:
            shard.session.close()
        self._inboxes.unsettle()

    def _remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        with self._own.changing(path):
            shard = self._shard_of(path)
            shard.session.run(shard.remove, path, key, claims)

    def _shard_of(self, path: str) -> Shard:
        return self._shard(self._own.shard_of(path))

    def _shard(self, number: int) -> Shard:
        """Connected and ready for use."""
        shard = self._shards[number] if number < len(self._shards) else self._grow_to(number)
        shard.prepare()
        self.lease = min(each.lease for each in self._shards)
        return shard

    def _grow_to(self, number: int) -> Shard:
        with self._growing:
            while len(self._shards) <= number:
                session = self._new_session()
                self._shards.append(Shard(session, self._prefix, self._own, self._inboxes))
        return self._shards[number]
