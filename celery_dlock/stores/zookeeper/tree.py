"""Reading the nodes under our prefix, one key at a time or all of them in batches."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from posixpath import basename
from typing import Any

from celery_dlock.stores.base import Claim, Holder, Snapshot, admits
from celery_dlock.stores.zookeeper.claims import Claims, whose
from celery_dlock.stores.zookeeper.paths import node_name, text_of
from celery_dlock.stores.zookeeper.session import Conflict, Session

HOLD, WAIT = "hold-", "wait-"
BATCH = 100
BATCH_BYTES = 50_000


class Tree:
    """`touch`, `look`, `snapshot` and `remove_empty` are for use within `Session.run`."""

    def __init__(self, session: Session, prefix: str) -> None:
        self._session = session
        self._client = session.client
        self.root = f"{session.chroot}/{node_name(prefix)}"
        self.locks = f"{self.root}/locks"
        self.claims = Claims(session, self.root)

    def folder(self, key: str) -> str:
        return f"{self.locks}/{node_name(key)}"

    def hold(self, key: str, owner: str) -> str:
        return f"{self.folder(key)}/{HOLD}{owner}"

    def entry(self, key: str, rank: str) -> str:
        return f"{self.folder(key)}/{WAIT}{rank}"

    def touch(self) -> int:
        """A write, whose answer proves that a majority knows this session. Returns its zxid."""
        if not (stat := self._session.find(self._client.set_async(self.locks, b""))):
            self._session.ensure(self.locks)
            raise Conflict
        self._session.set_clock(stat)
        return int(stat.mzxid)

    def look(
        self, key: str, names: Collection[str], fresh: bool = True
    ) -> tuple[list[str] | None, dict[str, Claim]]:
        """The children of a key's folder, if there is one, and those claims that exist."""
        with self._session.up_to_date(self.locks) if fresh else nullcontext():
            # In this order: a holder writes its claims no later than it leaves.
            listing = self._client.get_children_async(self.folder(key))
            claims = self.claims.request(key, names)
            return self._session.find(listing), self.claims.collect(claims)

    def snapshot(
        self, folder: str, children: list[str] | None, claims: dict[str, Claim]
    ) -> Snapshot:
        return self._collect(self._request(folder, children), claims)

    def _request(self, folder: str, children: list[str] | None) -> dict[str, Any]:
        return {name: self._client.get_async(f"{folder}/{name}") for name in sorted(children or ())}

    def _collect(self, requests: dict[str, Any], claims: dict[str, Claim]) -> Snapshot:
        snapshot = Snapshot([], [], claims)
        for name, request in requests.items():
            if not (node := self._session.find(request)):
                continue
            label, stat = node[0].decode(), node[1]
            if name.startswith(HOLD):
                age = max(self._session.now() - stat.ctime / 1000, 0)
                owner = name.removeprefix(HOLD)
                snapshot.holders.append(Holder(owner, label, stat.czxid, age, None))
            else:
                snapshot.queue.append(label)
        return snapshot

    def scan(self, only: str) -> Iterator[tuple[str, Snapshot]]:
        run = self._session.run
        claims: defaultdict[str, dict[str, Claim]] = defaultdict(dict)
        for bucket in run(self._below, self.claims.folder):
            nodes = [path for path in run(self._below, bucket) if only in ("", whose(path)[1])]
            for paths in _batches(nodes):
                for key, claim in run(self.claims.inspect, paths):
                    claims[key][claim.name] = claim
        for folders in _batches([self.folder(only)] if only else run(self._below, self.locks)):
            for folder, snapshot in run(self._snapshots, folders):
                key = text_of(basename(folder))
                if any(snapshot := snapshot._replace(claims=claims.pop(key, {}))):
                    yield key, snapshot
        yield from ((key, Snapshot([], [], found)) for key, found in claims.items())

    def _snapshots(self, folders: Sequence[str]) -> list[tuple[str, Snapshot]]:
        listings = [(folder, self._client.get_children_async(folder)) for folder in folders]
        requests = [(f, self._request(f, self._session.find(r))) for f, r in listings]
        return [(folder, self._collect(nodes, {})) for folder, nodes in requests]

    def sweep(self, in_use: Collection[str]) -> Iterator[int]:
        """Remove empty folders and expired claims. Yields the cost of each step, in nodes."""
        run = self._session.run
        for folders in _batches([f for f in run(self._below, self.locks) if f not in in_use]):
            run(self.remove_empty, folders)
            yield len(folders)
        for bucket in run(self._below, self.claims.folder):
            for paths in _batches(run(self._below, bucket)):
                yield 1 + len(run(self.claims.inspect, paths))
            run(self.remove_empty, [bucket])

    def remove_empty(self, folders: Sequence[str]) -> None:
        # Asked first, because a write that fails costs as much as one that succeeds.
        for folder, request in [(f, self._client.exists_async(f)) for f in folders]:
            if (stat := self._session.wait(request)) and not stat.numChildren:
                self._session.try_to_remove(folder)

    def _below(self, path: str) -> list[str]:
        names = self._session.find(self._client.get_children_async(path))
        return [f"{path}/{name}" for name in names or ()]


def _batches(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    """Few bytes too, because the pins on a batch of claims are ephemeral nodes."""
    size = max(min(BATCH, BATCH_BYTES // max(map(len, paths), default=1)), 1)
    return (paths[start : start + size] for start in range(0, len(paths), size))


def named(kind: str, children: Sequence[str] | None) -> list[str]:
    return sorted(name for name in children or () if name.startswith(kind))


def admits_among(limit: int, rank: str, children: Sequence[str]) -> bool:
    ranks = [name.removeprefix(WAIT) for name in named(WAIT, children)]
    return admits(limit, rank, len(named(HOLD, children)), ranks)
