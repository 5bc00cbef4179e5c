"""Runs the scripts in `lua/`, each with what this process knows of the store's history."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.history import History
from celery_dlock.stores.redis.layout import EVERYONE, Space
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.server import Server

ONE_TRY = 0.001


class Scripts:
    def __init__(self, client: Client, lease: float, is_polled: bool) -> None:
        self._client = client
        everyone = client.layout.channel(EVERYONE)
        self.histories = {
            space: History(f"{client.address} {space.mark}", everyone, lease, is_polled)
            for space in client.layout.spaces
        }
        self._must_visit = len(self.histories) > 1
        self._closed_until: dict[Server, float] = {}

    def run(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool = False,
        max_wait: float = 0,
        then: Callable[[], object] | None = None,
    ) -> Any:
        """Adds the keys that every script takes. See `Server.script` for the rest."""
        if self._must_visit and not then:
            self.visit_spaces()
        keys, history = (space.index, *keys, space.token, space.mark), self.histories[space]
        return self._client.on(
            space, Server.script, name, keys, args, history, replicated, then, max_wait=max_wait
        )

    def visit_spaces(self) -> None:
        """Probe each space of a cluster, so that we notice a loss also in one we have not used."""
        self._must_visit = False
        if not any(past.epoch for past in self.histories.values()):
            self.is_closed(self.histories, each=True)
        has_answered = any(past.epoch for past in self.histories.values())
        self._must_visit = len(self.histories) > 1 and not has_answered

    def close_shard(self, space: Space, seconds: float) -> None:
        """Start the pause in all of a shard's spaces now, or each would delay a caller anew."""
        server = self._client.server(space)
        if len(self.histories) > 1 and monotonic() > self._closed_until.get(server, 0):
            self._closed_until[server] = monotonic() + seconds
            shard = self._client.shard(space)
            self.is_closed([s for s in self.histories if self._client.shard(s) == shard], each=True)

    def is_closed(self, spaces: Iterable[Space], each: bool = False) -> bool:
        """Whether any is paused. Probes one space a server, or `each`. Skips silent servers."""
        found = False
        done: set[Server] = set()
        with suppress(StoreUnavailable):
            for space in spaces:
                if (server := self._client.server(space, ONE_TRY)) in done:
                    continue
                try:
                    found |= self.run("probe", space, (), (), max_wait=ONE_TRY) > 0
                except StoreUnavailable:
                    done.add(server)
                if not each:
                    done.add(server)
        return found
