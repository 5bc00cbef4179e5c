"""Reaches the server of a space: again if the link was stale, or while a failover lasts."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic, sleep
from typing import Any

import redis

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.redis.layout import Layout, Space
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.replies import is_denial, may_pass
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.topology import topology_of

FAILOVER_PAUSE = 0.05


class Client:
    """The one place where redis-py's errors become ours."""

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, patience: float) -> None:
        self._patience = patience
        self._topology = topology_of(url, options, timeout=patience)
        self.layout = Layout(prefix, self._topology.buckets)
        self.address = f"{url.partition('://')[0].lower()}://{self._topology.address}"

    def on(self, space: Space, use: Callable[..., Any], *args: object, patience: float = 0) -> Any:
        """`use(server, *args)`."""
        give_up, tries = monotonic() + (patience or self._patience), 0
        while True:
            try:
                return use(self._topology.server(space.index), *args)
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

    def script(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool = False,
        patience: float = 0,
    ) -> Any:
        keys = (space.index, *keys)
        return self.on(space, Server.script, name, keys, args, replicated, patience=patience)

    def post(
        self,
        name: str,
        space: Space,
        keys: Sequence[str],
        args: Sequence[Argument],
        then: Callable[[], object],
        patience: float,
    ) -> None:
        self.on(space, Server.post, name, (space.index, *keys), args, then, patience=patience)

    def server(self, space: Space) -> Server:
        server: Server = self.on(space, lambda server: server)
        return server

    def one_space_a_server(self) -> list[Space]:
        if self._topology.fails_over:
            # No server redirects a SCAN, so a shard that was added would go unseen.
            self._topology.forget()
        return list({self.server(space): space for space in self.layout.spaces}.values())

    def close(self) -> None:
        self._topology.forget()
