"""The store on ZooKeeper. Holds and queue entries are ephemeral nodes in `<root>/locks/<key>`."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from posixpath import dirname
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
from celery_dlock.stores.zookeeper.checkup import refuse_mistakes
from celery_dlock.stores.zookeeper.nodes import OwnNodes
from celery_dlock.stores.zookeeper.operations import Operations, Wakeups
from celery_dlock.stores.zookeeper.session import Session
from celery_dlock.stores.zookeeper.tree import WAIT

SWEEP_NODES = 100


class ZooKeeperStore(Store):
    tied_to_process = True
    has_threads = True

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self._inboxes = Wakeups()
        self._own = OwnNodes()
        self._prefix = prefix
        self._new_session = partial(Session, url, options, lease, self._inboxes.wake_all)
        self._sessions: list[Operations] = []
        self._growing = threading.Lock()
        first = self._grow_to(0)
        self._session, self._tree = first.session, first.tree
        self._sweeping: Iterator[int] = iter(())
        self._requested_lease = self.lease = lease
        self.address = first.session.address

    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        path, asked = self._tree.hold(request.key, request.owner), monotonic()
        # A grant also removes the caller's entry.
        entries = [self._tree.entry(request.key, request.rank)] if request.rank else []
        with self._own.changing(path, *entries):
            self._own.reserve(path, is_hold=True)
            ops = self._for_node(path)
            return ops.session.run(ops.acquire, path, request, asked)

    def relabel(self, key: str, owner: str, label: str) -> None:
        path = self._tree.hold(key, owner)
        session = self._for_node(path).session
        session.run(lambda: session.find(session.client.set_async(path, label.encode())))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        asked = monotonic()
        by_session: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for key, owner in holds:
            path = self._tree.hold(key, owner)
            by_session[self._own.session_of(path)][owner] = path
        held: dict[str, bool] = {}
        for number, paths in by_session.items():
            try:
                ops = self._ready(number)
                held |= ops.session.run(ops.renew, paths, asked)
            except StoreUnavailable:
                if not held:
                    raise
                # Waiting for more sessions would make the renewals so far come too late.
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
        return self._ready(0).session.run(self._tree.touch)

    def enqueue(self, entry: QueueEntry) -> float:
        path = self._tree.entry(entry.key, entry.rank)
        with self._own.changing(path):
            self._own.reserve(path, is_hold=False)
            ops = self._for_node(path)
            return 0 if ops.session.run(ops.entries.enqueue, path, entry) else self.lease

    def dequeue(self, key: str, rank: str) -> None:
        if (path := self._tree.entry(key, rank)) in self._own.nodes:
            self._remove(path)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        if (woken := self._inboxes.take(inbox, timeout)) is None:
            return None
        turns = [path for path, is_turn in woken if is_turn or self._watch(path)]
        return [path.rpartition(WAIT)[2] for path in turns]

    def _watch(self, path: str) -> bool | None:
        ops = self._for_node(path)
        return ops.session.run(ops.entries.watch, path)

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        return self._ready(0).tree.claims.compare_and_write(key, claims, provided or {})

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        session, tree = self._ready(0).session, self._tree
        return session.run(lambda: tree.snapshot(tree.folder(key), *tree.look(key, names)))

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        return self._ready(0).tree.scan(only)

    def sweep(self) -> None:
        tree = self._ready(0).tree
        # A shared session outlives a child that dies, so we expire its nodes ourselves.
        for path, node in list(self._own.nodes.items()):
            if node.renewed and monotonic() - node.renewed > self.lease:
                self._remove(path)
        # Enough reads to keep up with the writes, however many claims are alive.
        budget = SWEEP_NODES + 2 * sum(ops.tree.claims.count_written() for ops in self._sessions)
        for nodes in self._sweeping:
            if (budget := budget - nodes) <= 0:
                return
        self._sweeping = tree.sweep({dirname(path) for path in list(self._own.nodes)})

    def weaknesses(self) -> list[str]:
        self._session.run(refuse_mistakes, self._session, self._tree)
        timeout = self._ready(0).session.timeout
        if abs(timeout - self._requested_lease) < 0.01:
            return []
        return [
            f"ZooKeeper clamps the session timeout, so the lease is {timeout:g} s and not the "
            f"{self._requested_lease:g} s of dlock_lease. See its minSessionTimeout and "
            "maxSessionTimeout."
        ]

    def close(self) -> None:
        for ops in self._sessions:
            ops.session.close()
        self._inboxes.wake_all()

    def _remove(self, path: str, key: str = "", claims: Sequence[Claim] = ()) -> None:
        with self._own.changing(path):
            ops = self._for_node(path)
            ops.session.run(ops.remove, path, key, claims)

    def _for_node(self, path: str) -> Operations:
        return self._ready(self._own.session_of(path))

    def _ready(self, number: int) -> Operations:
        ops = self._sessions[number] if number < len(self._sessions) else self._grow_to(number)
        ops.prepare()
        self.lease = min(each.lease for each in self._sessions)
        return ops

    def _grow_to(self, number: int) -> Operations:
        with self._growing:
            while len(self._sessions) <= number:
                session = self._new_session()
                self._sessions.append(Operations(session, self._prefix, self._own, self._inboxes))
        return self._sessions[number]
