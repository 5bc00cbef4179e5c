"""Claims on ZooKeeper: persistent nodes, `<root>/claims/<bucket>/<name>:<key>`.

A node holds "<lifetime in ms> <value>", and its lifetime runs from its mtime.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any

from kazoo import exceptions

from celery_dlock.stores.base import ABSENT, Claim, Conditions
from celery_dlock.stores.zookeeper.paths import leaf, node_name, parent, text_of
from celery_dlock.stores.zookeeper.session import Conflict, Session

BUCKETS = 256


def whose(path: str) -> tuple[str, str]:
    """The name and the key of the claim at a path."""
    name, _, key = text_of(leaf(path)).partition(":")
    return name, key


def _data(claim: Claim) -> bytes:
    return f"{math.ceil(claim.ttl * 1000)} {claim.value}".encode()


class Claims:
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

    def request(self, key: str, names: Sequence[str]) -> dict[str, Any]:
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

    def write(
        self, key: str, claims: Sequence[Claim], provided: Conditions | None = None, hold: str = ""
    ) -> bool:
        """The node at `hold` is removed in the same transaction."""
        session, provided = self._session, provided or {}
        latest = {claim.name: claim for claim in claims}
        # An old view makes a write fail and try again, but would leave a removal undone.
        if provided or not all(claim.ttl for claim in claims):
            session.client.sync_async(self.folder)
        requests = self.request(key, [*provided, *latest])
        buckets = {parent(self._path(key, c.name)) for c in latest.values() if c.ttl}
        stats = {bucket: session.client.exists_async(bucket) for bucket in buckets}
        held = session.client.exists_async(hold) if hold else None
        nodes = {name: session.find(request) for name, request in requests.items()}
        transaction = session.client.transaction()
        # A write that fails for want of a bucket would cost as much as one that succeeds.
        for bucket in [bucket for bucket, stat in stats.items() if not session.wait(stat)]:
            transaction.create(bucket)
        for name, value in provided.items():
            found = self._live(name, nodes[name])
            if (found.value if found else ABSENT) != value:
                return False
            if nodes[name]:
                transaction.check(self._path(key, name), nodes[name][1].version)
        for name, claim in latest.items():
            path, data, ttl = self._path(key, name), _data(claim), claim.ttl
            if nodes[name] and ttl:
                transaction.set_data(path, data)
            elif nodes[name]:
                if nodes[name][0].decode().partition(" ")[2].endswith(claim.value):
                    transaction.delete(path, nodes[name][1].version)
            elif ttl:
                transaction.create(path, data)
        if held and session.wait(held):
            transaction.delete(hold)
        if not transaction.operations:
            return True
        try:
            session.results(transaction.commit_async())
        except (exceptions.NodeExistsError, exceptions.BadVersionError):
            raise Conflict from None
        except exceptions.NoNodeError:
            session.ensure(self.folder)
            raise Conflict from None
        self._written += len(latest)
        return True

    def inspect(self, paths: Sequence[str]) -> list[tuple[str, Claim]]:
        """The live claims among these nodes, with their keys. Lapsed ones are removed."""
        session, live, removals = self._session, [], []
        for path, request in [(path, session.client.get_async(path)) for path in paths]:
            name, key = whose(path)
            node = session.find(request)
            if claim := self._live(name, node):
                live.append((key, claim))
            elif node:
                removals.append(session.client.delete_async(path, node[1].version))
        for removal in removals:
            try:
                session.find(removal)
            except exceptions.BadVersionError:
                continue
        return live
