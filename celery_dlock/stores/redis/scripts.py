"""Runs the scripts in `lua/`, each with what this process knows of the store's past."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import Space
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.past import Past
from celery_dlock.stores.redis.server import Server

ONE_TRY = 0.001


class Scripts:
    def __init__(self, client: Client, lease: float, is_watched: bool) -> None:
        self._client = client
        self.pasts = {
            space: Past(f"{client.address} {space.mark}", client.layout.everyone, lease, is_watched)
            for space in client.layout.spaces
        }
        self._needs_greeting = len(self.pasts) > 1
        self._closed_until: dict[Server, float] = {}

    def run(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool = False,
        patience: float = 0,
    ) -> Any:
        if self._needs_greeting:
            self.greet()
        keys, args = (*keys, space.token, space.mark), (*args, self.pasts[space])
        return self._client.script(name, space, keys, args, replicated, patience)

    def post(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        then: Callable[[], object],
        patience: float,
    ) -> None:
        keys, args = (space.index, *keys, space.token, space.mark), (*args, self.pasts[space])
        self._client.on(space, Server.post, name, keys, args, then, patience=patience)

    def greet(self) -> None:
        """Meet every space once, so that a loss is noticed also in one that we have not used."""
        self._needs_greeting = False
        if not any(past.epoch for past in self.pasts.values()):
            self.is_closed(self.pasts, each=True)
        self._needs_greeting = len(self.pasts) > 1 and not any(p.epoch for p in self.pasts.values())

    def close_shard(self, space: Space, seconds: float) -> None:
        """Start the pauses of a shard's other spaces now, or each would cost a caller its own."""
        server = self._client.server(space)
        if len(self.pasts) > 1 and monotonic() > self._closed_until.get(server, 0):
            self._closed_until[server] = monotonic() + seconds
            shard = self._client.shard(space)
            self.is_closed([s for s in self.pasts if self._client.shard(s) == shard], each=True)

    def is_closed(self, spaces: Iterable[Space], each: bool = False) -> bool:
        """Asks for one of the spaces of each server, or for `each`. Passes over silent servers."""
        found = False
        done: set[Server] = set()
        with suppress(StoreUnavailable):
            for space in spaces:
                if (server := self._client.on(space, _itself, patience=ONE_TRY)) in done:
                    continue
                try:
                    found |= self.run("probe", space, (), (), patience=ONE_TRY) > 0
                except StoreUnavailable:
                    done.add(server)
                if not each:
                    done.add(server)
        return found


def _itself(server: Server) -> Server:
    return server
