"""Reaches the server of a space: again if the link was stale or silent, or during a failover."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import redis

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.redis import BORROWED_PREFIX, mistakes, replies
from celery_dlock.stores.redis.layout import Layout, Space
from celery_dlock.stores.redis.limit import ConnectionLimit
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.topology import Cluster, topology_of

FAILOVER_PAUSE = 0.05
MOVED_AFTER = 3600


class Client:
    """The one place where redis-py's errors become ours."""

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, patience: float) -> None:
        options = dict(options)
        self._borrowed_prefix: str = options.pop(BORROWED_PREFIX, "")
        self._patience = patience
        self._topology = topology_of(url, options, timeout=patience)
        self._limit = ConnectionLimit(alive_for=patience / 2)
        self.layout = Layout(prefix, self._topology.buckets)
        self.address = f"{url.partition('://')[0].lower()}://{self._topology.address}"

    def on(self, space: Space, use: Callable[..., Any], *args: object, patience: float = 0) -> Any:
        """`use(server, *args)`."""
        if (borrowed := self._borrowed_prefix) and use is not _last_grant:
            self._refuse_to_leave(borrowed, patience)
        give_up, tries = monotonic() + (patience or self._patience), 0
        while True:
            server = None
            try:
                server = self._topology.server(space.index)
                if server in self._limit.reached:
                    with self._limit.turn(server, give_up):
                        reply = use(server, *args)
                else:
                    reply = use(server, *args)
                # Merely finding the server is no sign of its life.
                if reply is not server:
                    self._limit.answered[server] = monotonic()
                return reply
            except (redis.RedisError, OSError) as error:
                tries += 1
                # At the limit, a connection that we close is taken by another client.
                if not (is_at_limit := server and self._limit.notice(server, error)):
                    self._topology.forget()
                if not (is_at_limit or self._may_pass(error, tries)) or monotonic() >= give_up:
                    raise self._translate(error, server) from None
            sleep(FAILOVER_PAUSE if tries > 1 else 0)

    def _may_pass(self, error: Exception, tries: int) -> bool:
        if replies.is_denial(error) or not replies.may_pass(error):
            return False
        if self._topology.fails_over:
            return not mistakes.remedy_for(error, None)
        # A managed service demotes its primary some seconds before its name points to the next.
        return tries == 1 or isinstance(error, redis.TimeoutError) or replies.is_read_only(error)

    def _translate(self, error: Exception, server: Server | None) -> StoreUnavailable:
        if replies.is_denial(error):
            return AccessDenied(f"Redis at {self.address}: {error}")
        remedy = mistakes.remedy_for(error, server)
        if not remedy and not self._topology.fails_over:
            remedy = mistakes.remedy_for_one_server(error, self.layout.prefix)
        if remedy:
            return self.refusal(remedy)
        return StoreUnavailable(f"Redis at {self.address}: {error}")

    def refusal(self, remedy: str) -> mistakes.UnusableServer:
        return mistakes.UnusableServer(f"Redis at {self.address} {remedy}")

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

    def _refuse_to_leave(self, borrowed: str, patience: float) -> None:
        """The settings cannot tell which prefix the app's other processes use, but a token can."""
        space = Layout(borrowed, self._topology.buckets).spaces[0]
        # A user that may not read under that prefix has not locked there.
        with suppress(AccessDenied):
            there, here = (
                self.on(each, _last_grant, each, patience=patience)
                for each in (space, self.layout.spaces[0])
            )
            # An app that moved long ago has left its last token behind.
            if there and here < there + MOVED_AFTER:
                raise self.refusal(
                    f"has had this app's locks under the prefix {borrowed!r}, and with dlock_url "
                    f"they would move to {self.layout.prefix!r}. Set dlock_prefix = {borrowed!r}. "
                    f"If no process uses that prefix any more, delete the key {space.token!r}."
                )
        self._borrowed_prefix = ""

    def server(self, space: Space) -> Server:
        server: Server = self.on(space, lambda server: server)
        return server

    def shard(self, space: Space) -> str:
        return self._topology.shard(space.index) if isinstance(self._topology, Cluster) else ""

    def one_space_a_server(self) -> list[Space]:
        if self._topology.fails_over:
            # No server redirects a SCAN, so a shard that was added would go unseen.
            self._topology.forget()
        return list({self.server(space): space for space in self.layout.spaces}.values())

    def close(self) -> None:
        self._topology.forget()


def _last_grant(server: Server, space: Space) -> float:
    """In seconds on the server's clock, or 0 if there was none."""
    return int(server.command("GET", space.token) or 0) / 1e6
