"""Claims on ZooKeeper: persistent nodes, `<root>/claims/<bucket>/<name>:<key>`.

A node holds "<lifetime in ms> <value>", and its lifetime runs from its mtime.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from posixpath import basename, dirname
from typing import Any
from uuid import uuid4

from kazoo import exceptions
from kazoo.exceptions import NoNodeError

from celery_dlock.stores.base import ABSENT, Claim, Conditions
from celery_dlock.stores.zookeeper.paths import node_name, text_of
from celery_dlock.stores.zookeeper.session import Conflict, Session

BUCKETS = 256
_LOST_RACE = (
    exceptions.NodeExistsError,
    exceptions.NoNodeError,
    exceptions.BadVersionError,
    exceptions.NotEmptyError,
)


def whose(path: str) -> tuple[str, str]:
    """The name and the key of the claim at a path."""
    name, _, key = text_of(basename(path)).partition(":")
    return name, key


def _data(claim: Claim) -> bytes:
    return f"{math.ceil(claim.ttl * 1000)} {claim.value}".encode()


class Pins:
    """Ties a transaction to the very nodes that were read. Close it, to take unused pins back.

    A version alone cannot, because it starts at 0 again when a node is deleted and made anew. A
    pin is an ephemeral child with a unique name. No client can delete its parent and leave it, so
    a transaction that deletes the pin fails unless the parent is still the same node.
    """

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


class Claims:
    """All but `compare_and_write` is for use within `Session.run`."""

    def __init__(self, session: Session, root: str) -> None:
        self._session = session
        self.folder = f"{root}/claims"
        self._written = 0

    def count_written(self) -> int:
        """Since this was last asked."""
        written, self._written = self._written, 0
        return written

    def _path(self, key: str, name: str) -> str:
        node = node_name(f"{name}:{key}")
        return f"{self.folder}/{zlib.crc32(node.encode()) % BUCKETS:02x}/{node}"

    def read(self, key: str, names: Iterable[str]) -> dict[str, Claim]:
        return self.collect(self.request(key, names))

    def request(self, key: str, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._session.client.get_async(self._path(key, name)) for name in names}

    def collect(self, requests: dict[str, Any]) -> dict[str, Claim]:
        nodes = ((name, self._session.find(request)) for name, request in requests.items())
        return {name: claim for name, node in nodes if (claim := self._live(name, node))}

    def _live(self, name: str, node: Any) -> Claim | None:
        if node is None:
            return None
        lifetime, _, value = node[0].decode().partition(" ")
        left = (node[1].mtime + int(lifetime)) / 1000 - self._session.now()
        return Claim(name, value, left) if left > 0 else None

    def compare_and_write(self, key: str, claims: Sequence[Claim], provided: Conditions) -> bool:
        session, is_in_doubt = self._session, False
        # An old view makes a write fail and try again, but could refuse it or skip a removal.
        needs_fresh_view = provided or not all(claim.ttl for claim in claims)

        def attempt() -> bool:
            nonlocal is_in_doubt
            was_in_doubt, is_in_doubt = is_in_doubt, True
            try:
                with session.up_to_date(self.folder) if needs_fresh_view else nullcontext():
                    is_written = self.write(key, claims, provided)
            except Conflict:
                is_in_doubt = was_in_doubt
                raise
            # After a lost reply, it may be this very write that has ended a condition.
            return is_written or (was_in_doubt and self.are_stored(key, claims))

        return session.run(attempt)

    def are_stored(self, key: str, claims: Sequence[Claim]) -> bool:
        values = {claim.name: claim.value for claim in claims if claim.ttl}
        found = self.read(key, values)
        return bool(values) and values == {name: claim.value for name, claim in found.items()}

    def write(
        self, key: str, claims: Sequence[Claim], provided: Conditions | None = None, hold: str = ""
    ) -> bool:
        """The node at `hold` is removed in the same transaction."""
        session, client = self._session, self._session.client
        changes = {self._path(key, claim.name): claim for claim in claims}
        conditions = {self._path(key, name): value for name, value in (provided or {}).items()}
        endings = {path for path, claim in changes.items() if claim.value and not claim.ttl}
        # A claim that must be absent is created too, if only within the transaction.
        new = {path for path, claim in changes.items() if claim.ttl}
        new |= {path for path, value in conditions.items() if value == ABSENT}
        with closing(Pins(session)) as pins:
            for path in endings | {path for path, value in conditions.items() if value != ABSENT}:
                pins.add(path)
            requests = {path: client.get_async(path) for path in {*conditions, *changes}}
            buckets = {bucket: client.exists_async(bucket) for bucket in set(map(dirname, new))}
            held = client.exists_async(hold) if hold else None
            nodes = {path: session.find(request) for path, request in requests.items()}
            if any(self._live_value(nodes[path]) != value for path, value in conditions.items()):
                return False
            transaction = client.transaction()
            # A write that fails for want of a bucket would cost as much as one that succeeds.
            for bucket in [bucket for bucket, stat in buckets.items() if not session.wait(stat)]:
                transaction.create(bucket)
            relied_on = {path: nodes[path] for path in (*conditions, *filter(nodes.get, endings))}
            pinned = _require(transaction, pins, relied_on)
            for path, claim in changes.items():
                _change(transaction, pins, path, nodes[path], claim)
            if held and session.wait(held):
                transaction.delete(hold)
            self._commit(transaction)
            pins.used(pinned)
        self._written += len(changes)
        return True

    def _live_value(self, node: Any) -> str:
        return claim.value if (claim := self._live("", node)) else ABSENT

    def _commit(self, transaction: Any) -> None:
        try:
            if transaction.operations:
                self._session.results(transaction.commit_async())
        except _LOST_RACE as error:
            if isinstance(error, exceptions.NoNodeError):
                self._session.ensure(self.folder)
            raise Conflict from None

    def inspect(self, paths: Sequence[str]) -> list[tuple[str, Claim]]:
        """The live claims among these nodes, with their keys. Expired ones are removed."""
        session, live, expired = self._session, [], {}
        with closing(Pins(session)) as pins:
            for path, request in [(path, session.client.get_async(path)) for path in paths]:
                name, key = whose(path)
                node = session.find(request)
                if claim := self._live(name, node):
                    live.append((key, claim))
                    # A lost connection can leave a pin, which earlier releases cannot remove.
                    for pin in pins.of_others(path, node[1]):
                        session.client.delete_async(pin)
                elif node:
                    expired[path] = node
            self._remove(pins, expired)
        return live

    def _remove(self, pins: Pins, expired: Mapping[str, Any]) -> None:
        commits = {}
        for path in pins.secure({path: node[1] for path, node in expired.items()}):
            transaction = self._session.client.transaction()
            pins.require(transaction, path, expired[path][1])
            _change(transaction, pins, path, expired[path], Claim(""))
            commits[path] = transaction.commit_async()
        for path, commit in commits.items():
            with suppress(*_LOST_RACE):
                self._session.results(commit)
                pins.used([path])


def _require(transaction: Any, pins: Pins, nodes: Mapping[str, Any]) -> list[str]:
    """Make a transaction fail unless these nodes are as they were read. Returns the pinned ones."""
    stats = {path: node[1] for path, node in nodes.items() if node}
    if len(pinned := pins.secure(stats)) < len(stats):
        raise Conflict
    for path in nodes:
        if path in stats:
            pins.require(transaction, path, stats[path])
        else:
            transaction.create(path)
            transaction.delete(path)
    return pinned


def _change(transaction: Any, pins: Pins, path: str, node: Any, claim: Claim) -> None:
    if claim.ttl and node:
        transaction.set_data(path, _data(claim))
    elif claim.ttl:
        transaction.create(path, _data(claim))
    elif node and node[0].decode().partition(" ")[2].endswith(claim.value):
        for pin in pins.of_others(path, node[1]):
            transaction.delete(pin)
        transaction.delete(path)
