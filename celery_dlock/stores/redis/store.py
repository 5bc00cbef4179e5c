"""Holds, lines and claims on Redis, each change as one of the scripts in `lua/`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import Bid, Claim, Conditions, Place, Store, View
from celery_dlock.stores.redis.checkup import check_up
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import BATCH, Space, milliseconds, read_view
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.subscription import Subscription
from celery_dlock.stores.redis.survey import survey


class RedisStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        self._client = client = Client(url, options, prefix, patience=lease / 2)
        self._space = client.layout.space
        self._epochs: dict[Space, str] = {}
        self.address, self.lease = client.address, lease
        self._lease_ms = milliseconds(lease)
        # One thread renews and repeats releases, and must not linger on a dead shard.
        self._keeper_patience = lease / (2 if len(client.layout.spaces) == 1 else 8)
        self._sweep_order = cycle(client.layout.spaces)
        self._subscriptions: dict[str, Subscription] = {}

    def _script(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool = False,
        patience: float = 0,
    ) -> Any:
        def run(server: Server) -> Any:
            reply = server.script(name, (space.index, *keys), args, replicated)
            self._epochs[space] = server.epoch
            return reply

        return self._client.on(space, run, patience=patience)

    def epoch(self, key: str) -> str:
        return self._epochs.get(self._space(key), "")

    def acquire(self, bid: Bid) -> int | View:
        key, owner, limit, label, rank, barriers, claims = bid
        space = self._space(key)
        keys = [space.token, *space.names(key, barriers)]
        args: list[Argument] = [f"h{owner}", limit, self._lease_ms, label, rank, len(barriers)]
        space.add_claims(keys, args, key, claims)
        reply = self._script("acquire", space, keys, args, replicated=True)
        return int(reply) if isinstance(reply, str) else read_view(reply, barriers)

    def relabel(self, key: str, owner: str, label: str) -> None:
        space = self._space(key)
        self._script("relabel", space, [space.hash(key)], [owner, label])

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        spaces = defaultdict(list)
        for key, owner in holds:
            space = self._space(key)
            spaces[space].append((space.hash(key), owner))
        held: dict[str, bool] = {}
        failures: dict[Server, StoreUnavailable] = {}
        for space, members in spaces.items():
            # One shard's outage must not cost the holds on the others their renewal.
            server = self._client.server(space)
            for start in range(0, len(members), BATCH):
                if server in failures:
                    break
                hashes, owners = zip(*members[start : start + BATCH], strict=True)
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
        keys = [space.hash(key)]
        args: list[Argument] = [f"h{owner}"]
        space.add_claims(keys, args, key, claims)
        self._script("remove", space, keys, args, bool(claims), self._keeper_patience)

    def post_release(self, key: str, owner: str, then: Callable[[], object]) -> None:
        space, patience = self._space(key), self._keeper_patience
        self._client.post("remove", space, [space.hash(key)], [f"h{owner}"], then, patience)

    def adopt_token(self, key: str, owner: str, token: int) -> None:
        """Give a hold the token of another server, and make this one's later tokens higher."""
        space = self._space(key)
        self._script("adopt_token", space, [space.hash(key), space.token], [owner, token])

    def ticket(self) -> int:
        seconds, microseconds = self._client.on(self._space(""), Server.command, "TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    def stand(self, place: Place) -> float:
        key, rank, limit, label, inbox = place
        space, channel = self._space(key), self._client.layout.channel(inbox)
        args: list[Argument] = [rank, limit, self._lease_ms, channel, label]
        return float(self._script("stand", space, [space.hash(key)], args) / 1000)

    def leave(self, key: str, rank: str) -> None:
        space = self._space(key)
        self._script("remove", space, [space.hash(key)], [f"p{rank}"])

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        if inbox not in self._subscriptions:
            channel = self._client.layout.channel(inbox)
            connection = self._client.on(self._space(""), Server.subscribe, channel)
            self._subscriptions[inbox] = Subscription(connection)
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

    def write_many(self, claims: Mapping[str, Sequence[Claim]]) -> None:
        writes: dict[Space, tuple[list[str], list[Argument]]] = {}
        for key in claims:
            space = self._space(key)
            space.add_claims(*writes.setdefault(space, ([], [0])), key, claims[key])
        for space, (keys, args) in writes.items():
            self._script("write", space, keys, args, replicated=True)

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        space = self._space(key)
        reply = self._script("read", space, space.names(key, names), (), replicated=True)
        return read_view(reply, names)

    def survey(self, only: str = "") -> Iterator[tuple[str, View]]:
        return survey(self._client, only)

    def sweep(self) -> None:
        self._script("sweep", next(self._sweep_order), [], [BATCH], patience=self.lease / 8)

    def weaknesses(self) -> list[str]:
        return check_up(self._client)

    def close(self) -> None:
        self._client.close()
