"""The store on Redis. Each change is one of the scripts in `lua/`."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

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
from celery_dlock.stores.redis.checkup import check_up
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.history import Closed, wait_out
from celery_dlock.stores.redis.layout import BATCH, EVERYONE, Space, milliseconds, read_snapshot
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.renewals import Renewals
from celery_dlock.stores.redis.scripts import Scripts
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.subscription import Subscription

Batch = list[tuple[str, list[str]]]
"""Keys, each with some of its claims' names."""


class RedisStore(Store):
    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        prefix: str,
        lease: float,
        is_polled: bool = True,
    ) -> None:
        """`is_polled`: whoever holds keys here asks `needs_renewal` between renewals."""
        self._client = client = Client(url, options, prefix, max_wait=lease / 2)
        self._scripts = Scripts(client, lease, is_polled)
        self._script, self._space = self._scripts.run, client.layout.space
        self.address, self.lease = client.address, lease
        self._lease_ms = milliseconds(lease)
        # One thread renews all holds and repeats releases, so a dead shard must not keep it long.
        self._short_wait = lease / (2 if len(client.layout.spaces) == 1 else 8)
        self._renewals = Renewals(client, self._scripts, lease, self._short_wait)
        self._sweep_order = cycle(client.layout.spaces)
        self._presence: dict[str, Subscription] = {}
        self._subscriptions: dict[str, Subscription] = {}

    def epoch(self, key: str) -> str:
        return self._scripts.histories[self._space(key)].epoch

    def shard(self, key: str) -> str:
        return self._client.shard(self._space(key))

    def show_presence(self, name: str) -> None:
        """By a subscription, which Redis stops counting once its process is killed."""
        former, self._presence = self._presence, {}
        shown = former.pop(name, None)
        for other in former.values():
            other.close()
        if not shown or not shown.drain():
            shown = Subscription(self._client, self._space(name), name)
        self._presence = {name: shown}

    def is_present(self, name: str) -> bool:
        channel = self._client.layout.channel(name)
        return bool(self._client.on(self._space(name), Server.command, "PUBLISH", channel, "?"))

    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        return wait_out(self, self.try_acquire, request)

    def try_acquire(self, request: AcquireRequest) -> Granted | Refused | Closed:
        """As `acquire`, but does not wait while the store is closed."""
        key, owner, limit, label, rank, conditions, claims = request
        space = self._space(key)
        keys = space.names(key, conditions)
        args: list[Argument] = [f"h{owner}", limit, self._lease_ms, label, rank, len(conditions)]
        space.add_claims(keys, args, key, claims)
        if any(conditions.values()):
            args += conditions.values()
        reply = self._script("acquire", space, keys, args, replicated=True)
        if isinstance(reply, str):
            self._renewals.note_grant(owner, reply, label, limit)
            return Granted(int(reply))
        if isinstance(reply, int):
            self._scripts.close_shard(space, reply / 1000)
            return Closed(reply / 1000)
        return Refused(read_snapshot(reply, conditions))

    def relabel(self, key: str, owner: str, label: str) -> None:
        space = self._space(key)
        self._script("relabel", space, [space.hash(key)], [owner, label])

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        return self._renewals.renew(holds)

    def needs_renewal(self, holds: Sequence[tuple[str, str]]) -> bool:
        return self._renewals.are_urgent(holds)

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        space = self._space(key)
        keys = [space.hash(key)]
        args: list[Argument] = [f"h{owner}"]
        space.add_claims(keys, args, key, claims)
        self._renewals.note_release(owner)
        if overdue := self._script("remove", space, keys, args, bool(claims), self._short_wait):
            self._script("sweep", space, overdue, [0], max_wait=self._short_wait)

    def post_release(self, key: str, owner: str, then: Callable[[], object]) -> None:
        space, max_wait = self._space(key), self._short_wait
        self._renewals.note_release(owner)
        self._script("remove", space, [space.hash(key)], [f"h{owner}"], False, max_wait, then)

    def adopt_token(self, key: str, owner: str, token: int) -> None:
        """Give a hold the token of another server, and make this one's later tokens higher."""
        space = self._space(key)
        self._renewals.note_token(owner, token)
        self._script("adopt_token", space, [space.hash(key)], [owner, token])

    def restore(self, key: str, owner: str, label: str, token: int) -> None:
        """While this server is closed, give it a hold that other servers have granted."""
        self._renewals.note_grant(owner, str(token), label, limit=1)
        self._renewals.renew([(key, owner)])

    def ticket(self, key: str = "") -> int:
        seconds, microseconds = self._client.on(self._space(key), Server.command, "TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    def enqueue(self, entry: QueueEntry) -> float:
        key, rank, limit, label, inbox = entry
        space, channel = self._space(key), self._client.layout.channel(inbox)
        args: list[Argument] = [rank, limit, self._lease_ms, channel, label]
        return float(self._script("enqueue", space, [space.hash(key)], args) / 1000)

    def dequeue(self, key: str, rank: str) -> None:
        space = self._space(key)
        self._script("remove", space, [space.hash(key)], [f"p{rank}"])

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        if inbox not in self._subscriptions:
            # A cluster passes each message to all its shards, so any that is up will do.
            space = random.choice(self._client.layout.spaces)
            opened = Subscription(self._client, space, inbox, EVERYONE, max_wait=self._short_wait)
            self._subscriptions[inbox] = opened
            return None
        if (ranks := self._subscriptions[inbox].receive(timeout)) is None:
            del self._subscriptions[inbox]
        return ranks or []

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        space, provided = self._space(key), provided or {}
        keys = [space.claim(key, name) for name in provided]
        args: list[Argument] = [len(provided), *provided.values()]
        space.add_claims(keys, args, key, claims)
        return bool(self._script("write", space, keys, args, replicated=True))

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        space = self._space(key)
        reply = self._script("read", space, space.names(key, names), (), replicated=True)
        return read_snapshot(reply, names)

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        snapshots: dict[str, Snapshot] = {}
        for space, batch in _batches(self._client, _find_keys(self._client, only)):
            keys = [name for key, claims in batch for name in space.names(key, claims)]
            counts = [len(claims) for _, claims in batch]
            replies = self._client.on(space, Server.script, "scan", [space.index, *keys], counts)
            for (key, claims), reply in zip(batch, replies, strict=True):
                snapshot = read_snapshot(reply, claims)
                snapshots.setdefault(key, snapshot).claims.update(snapshot.claims)
        return ((key, snapshot) for key, snapshot in snapshots.items() if any(snapshot))

    def sweep(self) -> None:
        space, max_wait = next(self._sweep_order), self.lease / 8
        if overdue := self._script("sweep", space, [], [BATCH], max_wait=max_wait):
            self._script("sweep", space, overdue, [0], max_wait=max_wait)

    def weaknesses(self) -> list[str]:
        found = check_up(self._client)
        # A worker asks this at its start, so its children inherit the history of every space.
        self._scripts.visit_spaces()
        return found

    @property
    def run_id(self) -> str:
        """The same under every name of a server. Empty before its first answer to a script."""
        return self._client.server(self._space("")).run_id

    def close(self) -> None:
        self._client.close()


def _find_keys(client: Client, only: str) -> dict[str, set[str]]:
    """Each key in use, with the names of its claims."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    glob, parse = client.layout.glob(only), client.layout.parser().fullmatch
    for space in client.one_space_a_server():
        cursor = None
        while cursor != "0":
            step = ("SCAN", cursor or 0, "MATCH", glob, "COUNT", BATCH)
            cursor, names = client.on(space, Server.command, *step)
            for match in filter(None, map(parse, names)):
                if only in ("", match["key"]):
                    found[match["key"]].update(filter(None, [match["claim"]]))
    return found


def _batches(client: Client, found: dict[str, set[str]]) -> Iterator[tuple[Space, Batch]]:
    batches: defaultdict[Space, Batch] = defaultdict(list)
    sizes: Counter[Space] = Counter()
    for key, names in found.items():
        space, claims = client.layout.space(key), list(names)
        for start in range(0, len(claims) or 1, BATCH):
            some = claims[start : start + BATCH]
            batches[space].append((key, some))
            sizes[space] += 1 + len(some)
            if sizes[space] >= BATCH:
                del sizes[space]
                yield space, batches.pop(space)
    yield from batches.items()
