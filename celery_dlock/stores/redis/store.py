"""Holds, lines and claims on Redis. `lua/prelude.lua` describes the layout."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote

import redis

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.base import Bid, Claim, Holder, Place, Store, View
from celery_dlock.stores.redis.address import describe
from celery_dlock.stores.redis.replies import is_denial, may_pass
from celery_dlock.stores.redis.server import Argument, Server
from celery_dlock.stores.redis.topology import topology_of

BATCH = 500
FAILOVER_PAUSE = 0.05
# With as many arguments as the server's check of permissions insists on.
KEY_COMMANDS = (
    *("GET", "SET v", "DEL", "EXISTS", "PTTL", "HGET f", "HGETALL", "HSET f v", "HDEL f"),
    *("ZADD 0 m", "ZREM m", "ZRANGEBYSCORE 0 0"),
)
OTHER_COMMANDS = ("EVAL s 0", "EVALSHA s 0", "WAIT 0 0", "PING")


class RedisStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self.lease = lease
        self._lease_ms = _milliseconds(lease)
        self._prefix = prefix
        self._topology = topology_of(url, options, timeout=lease / 2)
        self.address = f"{url.partition('://')[0].lower()}://{self._topology.address}"
        # One thread renews, sweeps and repeats releases, and must not linger on a dead shard.
        self._keeper_patience = lease / (2 if len(self._topology.buckets) == 1 else 8)
        self._sweep_order = cycle(self._topology.buckets)
        self._subscriptions: dict[str, Any] = {}
        self._pinged: set[str] = set()

    def acquire(self, bid: Bid) -> int | View:
        key, owner, limit, label, rank, barriers, claims = bid
        space = self._space(key)
        keys = [f"{space}lock:{key}", f"{space}token"]
        args: list[Argument] = [owner, limit, self._lease_ms, label, rank, len(barriers)]
        for name in barriers:
            keys.append(f"{space}claim:{name}:{key}")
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

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        space = self._space(key)
        keys = [f"{space}lock:{key}", *(f"{space}claim:{name}:{key}" for name in names)]
        return _view(self._script("read", space, keys, ()), names)

    def survey(self) -> Iterator[tuple[str, View]]:
        ours = re.compile(
            re.escape(self._prefix) + r":(?:\{\d+\}:)?(?:lock|claim:([^:]+)):(.*)", re.DOTALL
        )
        pattern = re.sub(r"([][*?\\])", r"\\\1", self._prefix) + ":*"
        found: defaultdict[str, set[str]] = defaultdict(set)
        for space in self._one_space_a_server():
            cursor = None
            while cursor != "0":
                step = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH)
                cursor, names = self._on(space, Server.command, *step)
                for match in filter(None, map(ours.fullmatch, names)):
                    found[match[2]].update(filter(None, [match[1]]))
        for key, claims in found.items():
            remaining = iter(claims)
            view = self.read(key, list(islice(remaining, BATCH)))
            while batch := list(islice(remaining, BATCH)):
                view.claims.update(self.read(key, batch).claims)
            if any(view):
                yield key, view

    def sweep(self) -> None:
        space = f"{self._prefix}:{next(self._sweep_order)}"
        self._script("sweep", space, [], [BATCH], patience=self.lease / 8)

    def weaknesses(self) -> list[str]:
        found = []
        for space in self._one_space_a_server():
            found += self._on(space, _weaknesses)
            self._check_permissions(space)
        return list(dict.fromkeys(found))

    def _check_permissions(self, space: str) -> None:
        """A missing permission would otherwise show later, as an outage that never ends."""
        commands = [
            *([name, f"{space}lock:k", *args] for name, *args in map(str.split, KEY_COMMANDS)),
            ["PUBLISH", self._channel("inbox"), "rank"],
            ["SUBSCRIBE", self._channel("inbox")],
            *map(str.split, OTHER_COMMANDS),
        ]
        if refused := self._script("permitted", space, [], list(map(json.dumps, commands))):
            raise AccessDenied(
                f"Redis at {self.address} does not let this user run {', '.join(refused)} on "
                f"the keys and channels that start with {self._prefix + ':'!r}."
            )

    def close(self) -> None:
        self._topology.forget()

    def _space(self, key: str) -> str:
        return f"{self._prefix}:{self._topology.bucket(key)}"

    def _channel(self, inbox: str) -> str:
        return quote(f"{self._prefix}:wake:{inbox}", safe=":@{}")

    def _one_space_a_server(self) -> list[str]:
        if self._topology.fails_over:
            # No server redirects a SCAN, so a shard that was added would go unseen.
            self._topology.forget()
        spaces = (f"{self._prefix}:{bucket}" for bucket in self._topology.buckets)
        return list({self._on(space, lambda server: server): space for space in spaces}.values())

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


def _weaknesses(server: Server) -> list[str]:
    found, memory, replication = [], server.info("memory"), server.info("replication")
    where, policy = describe(server.arguments), memory.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}, which can evict a held lock. "
            "Use noeviction."
        )
    elif policy.startswith("volatile") and memory.get("maxmemory") != "0":
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}. Held locks are safe, but a full "
            "server evicts claims, so a duplicate may run after its original. Use noeviction."
        )
    if replication.get("connected_slaves", "0") != "0":
        found.append(
            f"Redis at {where} has replicas. A failover can forget a hold if the primary was cut "
            "off from all of them, or if one that lagged is promoted."
        )
        if "min_slaves_good_slaves" not in replication:
            found[-1] += " Set min-replicas-to-write 1 and min-replicas-max-lag 2 to narrow that."
    return found


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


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
