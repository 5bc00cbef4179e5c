"""Holds, lines and claims on Redis. `lua/prelude.lua` describes the layout."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote
from zlib import crc32

import redis

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.base import Bid, Claim, Holder, Place, Store, View
from celery_dlock.stores.redis import checkup
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.replies import is_denial, may_pass
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.topology import topology_of

BATCH = 500
FAILOVER_PAUSE = 0.05


class RedisStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self.lease = lease
        self._lease_ms = _milliseconds(lease)
        self._prefix = prefix
        self._topology = topology_of(url, options, timeout=lease / 2)
        self._spaces = [f"{prefix}:{bucket}" for bucket in self._topology.buckets]
        """What comes before the names of a bucket's keys."""
        self.address = f"{url.partition('://')[0].lower()}://{self._topology.address}"
        # One thread renews and repeats releases, and must not linger on a dead shard.
        self._keeper_patience = lease / (2 if len(self._spaces) == 1 else 8)
        self._sweep_order = cycle(self._spaces)
        self._subscriptions: dict[str, Any] = {}
        self._pinged: set[str] = set()

    def acquire(self, bid: Bid) -> int | View:
        key, owner, limit, label, rank, barriers, claims = bid
        space = self._space(key)
        keys = [f"{space}token", *_names_of(space, key, barriers)]
        args: list[Argument] = [f"h{owner}", limit, self._lease_ms, label, rank, len(barriers)]
        if claims:
            _add_claims(keys, args, space, key, claims)
        reply = self._script("acquire", space, keys, args, replicated=True)
        return int(reply) if isinstance(reply, str) else _view(reply, barriers)

    def relabel(self, key: str, owner: str, label: str) -> None:
        space = self._space(key)
        self._script("relabel", space, [f"{space}lock:{key}"], [owner, label])

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        spaces = defaultdict(list)
        for key, owner in holds:
            spaces[self._space(key)].append((key, owner))
        held: dict[str, bool] = {}
        failures: dict[Server, StoreUnavailable] = {}
        for space, members in spaces.items():
            # One shard's outage must not cost the holds on the others their renewal.
            server = self._on(space, lambda server: server)
            for start in range(0, len(members), BATCH):
                if server in failures:
                    break
                keys, owners = zip(*members[start : start + BATCH], strict=True)
                hashes = [f"{space}lock:{key}" for key in keys]
                try:
                    args = [self._lease_ms, *owners]
                    reply = self._script("renew", space, hashes, args, True, self._keeper_patience)
                    held.update(zip(owners, map(bool, reply), strict=True))
                except StoreUnavailable as error:
                    failures[server] = error
        if failures and not held:
            raise failures.popitem()[1]
        return held

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        space = self._space(key)
        keys = [f"{space}lock:{key}"]
        args: list[Argument] = [f"h{owner}"]
        _add_claims(keys, args, space, key, claims)
        self._script("remove", space, keys, args, bool(claims), self._keeper_patience)

    def post_release(self, key: str, owner: str, then: Callable[[], object]) -> None:
        space = self._space(key)
        keys = (f"{space}deadlines", f"{space}lock:{key}")
        self._on(
            space, Server.post, "remove", keys, [f"h{owner}"], then, patience=self._keeper_patience
        )

    def adopt_token(self, key: str, owner: str, token: int) -> None:
        """Give a hold the token of another server, and make this one's later tokens higher."""
        space = self._space(key)
        self._script("adopt_token", space, [f"{space}lock:{key}", f"{space}token"], [owner, token])

    def ticket(self) -> int:
        seconds, microseconds = self._on(self._space(""), Server.command, "TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    def stand(self, place: Place) -> float:
        key, rank, limit, label, inbox = place
        space = self._space(key)
        args: list[Argument] = [rank, limit, self._lease_ms, self._channel(inbox), label]
        return float(self._script("stand", space, [f"{space}lock:{key}"], args) / 1000)

    def leave(self, key: str, rank: str) -> None:
        space = self._space(key)
        self._script("remove", space, [f"{space}lock:{key}"], [f"p{rank}"])

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        connection = self._subscriptions.get(inbox)
        if connection is None:
            channel = self._channel(inbox)
            self._subscriptions[inbox] = self._on(self._space(""), Server.subscribe, channel)
            return None
        try:
            if connection.can_read(timeout):
                self._pinged.discard(inbox)
                kind, *_, rank = connection.read_response()
                return [rank] if kind == "message" else []
            # A link that has gone silent looks like a quiet one until it is asked something.
            if inbox not in self._pinged:
                self._pinged.add(inbox)
                connection.send_command("PING", check_health=False)
                return []
        except redis.RedisError:
            pass
        self._pinged.discard(inbox)
        self._subscriptions.pop(inbox).disconnect()
        return []

    def write(self, key: str, claims: Sequence[Claim], provided: str = "") -> None:
        space = self._space(key)
        keys = [f"{space}claim:{provided}:{key}" if provided else f"{space}deadlines"]
        args: list[Argument] = []
        _add_claims(keys, args, space, key, claims)
        self._script("write", space, keys, args, replicated=True)

    def write_many(self, claims: Mapping[str, Sequence[Claim]]) -> None:
        batches: dict[str, tuple[list[str], list[Argument]]] = {}
        for key in claims:
            space = self._space(key)
            keys, args = batches.setdefault(space, ([f"{space}deadlines"], []))
            _add_claims(keys, args, space, key, claims[key])
        for space, (keys, args) in batches.items():
            self._script("write", space, keys, args, replicated=True)

    def post_write(self, key: str, claims: Sequence[Claim]) -> None:
        space = self._space(key)
        keys = [f"{space}deadlines"] * 2
        args: list[Argument] = []
        _add_claims(keys, args, space, key, claims)
        self._on(space, Server.post, "write", keys, args, lambda: None)

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        space = self._space(key)
        return _view(self._script("read", space, _names_of(space, key, names), ()), names)

    def survey(self, only: str = "") -> Iterator[tuple[str, View]]:
        batches: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)
        sizes: Counter[str] = Counter()
        for key, names in self._scan(only).items():
            space = self._space(key)
            batches[space].append((key, list(names)))
            sizes[space] += 1 + len(names)
            if sizes[space] >= BATCH:
                del sizes[space]
                yield from self._read_many(space, batches.pop(space))
        for space, batch in batches.items():
            yield from self._read_many(space, batch)

    def _scan(self, only: str) -> dict[str, set[str]]:
        """Each key in use, with the names of its claims."""
        ours = re.compile(
            re.escape(self._prefix) + r":(?:\{\d+\}:)?(?:lock|claim:([^:]+)):(.*)", re.DOTALL
        )
        pattern = f"{_literal(self._prefix)}:*{_literal(only)}"
        found: defaultdict[str, set[str]] = defaultdict(set)
        for space in self._one_space_a_server():
            cursor = None
            while cursor != "0":
                step = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH)
                cursor, names = self._on(space, Server.command, *step)
                for match in filter(None, map(ours.fullmatch, names)):
                    if only in ("", match[2]):
                        found[match[2]].update(filter(None, [match[1]]))
        return found

    def _read_many(
        self, space: str, batch: list[tuple[str, list[str]]]
    ) -> Iterator[tuple[str, View]]:
        keys = [name for key, names in batch for name in _names_of(space, key, names[:BATCH])]
        replies = self._script("survey", space, keys, [len(names[:BATCH]) for _, names in batch])
        for (key, names), reply in zip(batch, replies, strict=True):
            view = _view(reply, names[:BATCH])
            for start in range(BATCH, len(names), BATCH):
                view.claims.update(self.read(key, names[start : start + BATCH]).claims)
            if any(view):
                yield key, view

    def sweep(self) -> None:
        self._script("sweep", next(self._sweep_order), [], [BATCH], patience=self.lease / 8)

    def weaknesses(self) -> list[str]:
        found = []
        for space in self._one_space_a_server():
            found += self._on(space, checkup.weaknesses)
            names = (f"{space}lock:k", self._channel("inbox"))
            if refused := self._on(space, checkup.refused_commands, *names):
                raise AccessDenied(
                    f"Redis at {self.address} does not let this user run {', '.join(refused)} on "
                    f"the keys and channels that start with {self._prefix + ':'!r}."
                )
        return list(dict.fromkeys(found))

    def close(self) -> None:
        self._topology.forget()

    def _space(self, key: str) -> str:
        spaces = self._spaces
        return spaces[crc32(key.encode()) % len(spaces) if len(spaces) > 1 else 0]

    def _channel(self, inbox: str) -> str:
        return quote(f"{self._prefix}:wake:{inbox}", safe=":@{}")

    def _one_space_a_server(self) -> list[str]:
        if self._topology.fails_over:
            # No server redirects a SCAN, so a shard that was added would go unseen.
            self._topology.forget()
        spaces = {self._on(space, lambda server: server): space for space in self._spaces}
        return list(spaces.values())

    def _script(
        self,
        name: str,
        space: str,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool = False,
        patience: float = 0,
    ) -> Any:
        keys = (f"{space}deadlines", *keys)
        return self._on(space, Server.script, name, keys, args, replicated, patience=patience)

    def _on(self, space: str, use: Callable[..., Any], *args: object, patience: float = 0) -> Any:
        """Use the server of a bucket: again if the link was stale, or while a failover lasts."""
        give_up, tries = monotonic() + (patience or self.lease / 2), 0
        while True:
            try:
                return use(self._topology.server(space), *args)
            except (redis.RedisError, OSError) as error:
                self._topology.forget()
                problem = f"Redis at {self.address}: {error}"
                if is_denial(error):
                    raise AccessDenied(problem) from None
                tries += 1
                again = may_pass(error) and (tries == 1 or self._topology.fails_over)
                if not again or monotonic() >= give_up:
                    raise StoreUnavailable(problem) from None
            sleep(FAILOVER_PAUSE if tries > 1 else 0)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _literal(text: str) -> str:
    return re.sub(r"([][*?\\])", r"\\\1", text)


def _names_of(space: str, key: str, claims: Sequence[str]) -> list[str]:
    """A key's hash, and these of its claims."""
    names = [f"{space}lock:{key}"]
    for claim in claims:
        names.append(f"{space}claim:{claim}:{key}")
    return names


def _add_claims(
    keys: list[str], args: list[Argument], space: str, key: str, claims: Sequence[Claim]
) -> None:
    for name, value, ttl in claims:
        keys.append(f"{space}claim:{name}:{key}")
        args += (_milliseconds(ttl), value)


def _view(reply: Any, names: Sequence[str]) -> View:
    now, fields, claims = reply
    view = View([], [], {})
    for field, value in sorted(zip(fields[::2], fields[1::2], strict=True)):
        deadline, token, since, label = value.split(" ", 3)
        if (left := (int(deadline) - now) / 1000) <= 0:
            continue
        if field[0] == "h":
            age = (now - int(since)) / 1000
            view.holders.append(Holder(field[1:], label, int(token), age, left))
        else:
            view.line.append(label)
    for name, value, ttl in zip(names, claims[::2], claims[1::2], strict=True):
        if value is not None:
            view.claims[name] = Claim(name, value, max(ttl, 1) / 1000)
    return view
