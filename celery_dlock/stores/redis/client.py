"""Finds the server of a space, and retries after a stale connection or during a failover."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

import redis

from celery_dlock.compat import threads
from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.redis import BORROWED_PREFIX, errors
from celery_dlock.stores.redis.layout import Layout, Space
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.topology import Cluster, topology_of

QUEUE_FOR = 1.0
FAILOVER_PAUSE = 0.05
MOVED_AFTER = 3600


class Client:
    """Only here do redis-py's errors become ours."""

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, max_wait: float) -> None:
        options = dict(options)
        self._borrowed_prefix: str = options.pop(BORROWED_PREFIX, "")
        self._max_wait = max_wait
        self._topology = topology_of(url, options, timeout=max_wait)
        self._limit = ConnectionLimit(alive_for=max_wait / 2)
        self.layout = Layout(prefix, self._topology.hash_tags)
        self.address = f"{url.partition('://')[0].lower()}://{self._topology.address}"

    def on(self, space: Space, use: Callable[..., Any], *args: object, max_wait: float = 0) -> Any:
        """Call `use(server, *args)`, and retry for up to `max_wait` seconds."""
        if (borrowed := self._borrowed_prefix) and use is not _last_grant:
            self._check_prefix_is_kept(borrowed, max_wait)
        give_up, tries = monotonic() + (max_wait or self._max_wait), 0
        while True:
            server = None
            try:
                server = self._topology.server(space.index)
                if server in self._limit.reached:
                    with self._limit.turn(server, give_up):
                        reply = use(server, *args)
                else:
                    reply = use(server, *args)
                # Merely looking the server up does not show that it is alive.
                if reply is not server:
                    self._limit.answered[server] = monotonic()
                return reply
            except (redis.RedisError, OSError) as error:
                tries += 1
                # At the limit, a connection that we close is taken by another client.
                if not (is_at_limit := server and self._limit.notice(server, error)):
                    self._topology.forget()
                may_retry = is_at_limit or self._is_worth_retrying(error, tries)
                if not may_retry or monotonic() >= give_up:
                    raise self._translate(error, server) from None
            sleep(FAILOVER_PAUSE if tries > 1 else 0)

    def _is_worth_retrying(self, error: Exception, tries: int) -> bool:
        if errors.is_denial(error) or not errors.is_transient(error):
            return False
        if self._topology.fails_over:
            return not errors.remedy_for(error, None)
        # A managed service demotes its primary some seconds before its name points to the next.
        return tries == 1 or isinstance(error, redis.TimeoutError) or errors.is_read_only(error)

    def _translate(self, error: Exception, server: Server | None) -> StoreUnavailable:
        if errors.is_denial(error):
            return AccessDenied(f"Redis at {self.address}: {error}")
        remedy = errors.remedy_for(error, server)
        if not remedy and not self._topology.fails_over:
            remedy = errors.remedy_for_one_server(error, self.layout.prefix)
        if remedy:
            return self.refusal(remedy)
        return StoreUnavailable(f"Redis at {self.address}: {error}")

    def refusal(self, remedy: str) -> errors.UnusableServer:
        return errors.UnusableServer(f"Redis at {self.address} {remedy}")

    def _check_prefix_is_kept(self, borrowed: str, max_wait: float) -> None:
        """Refuse a new `dlock_url` that would move the app's locks to another prefix.

        Settings cannot tell which prefix its other processes use, but the last tokens can.
        """
        space = Layout(borrowed, self._topology.hash_tags).spaces[0]
        # A user that may not read under that prefix has not locked there.
        with suppress(AccessDenied):
            there, here = (
                self.on(each, _last_grant, each, max_wait=max_wait)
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

    def server(self, space: Space, max_wait: float = 0) -> Server:
        server: Server = self.on(space, lambda server: server, max_wait=max_wait)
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


class ConnectionLimit:
    """Notices such a server, and has callers use it one at a time for a while.

    They go in the order of arrival, or busy threads could keep a renewal waiting for ever.
    """

    def __init__(self, alive_for: float) -> None:
        """A server counts as alive for `alive_for` seconds after an answer."""
        self.answered: dict[Server, float] = {}
        self.reached: dict[Server, float] = {}
        self._alive_for = alive_for
        self._domain = threads.socket_domain()
        self._queues: defaultdict[tuple[Server, int], list[threading.Lock]] = defaultdict(list)

    def notice(self, server: Server, error: Exception) -> bool:
        """Tell whether the limit explains an error. Under TLS, the refusal has no message."""
        now, answered = monotonic(), self.answered.get(server)
        if answered and now < answered + self._alive_for and errors.is_from_connecting(error):
            self.reached[server] = now
            return True
        self.answered.pop(server, None)
        self.reached.pop(server, None)
        return False

    @contextmanager
    def turn(self, server: Server, give_up: float) -> Iterator[None]:
        if monotonic() > self.reached.get(server, -QUEUE_FOR) + QUEUE_FOR:
            self.reached.pop(server, None)
            yield
            return
        queue, ours = self._queues[server, self._domain()], threading.Lock()
        ours.acquire()
        try:
            queue.append(ours)
            if queue[0] is not ours:
                ours.acquire(timeout=max(give_up - monotonic(), 0))
            yield
        finally:
            with suppress(ValueError, IndexError, RuntimeError):
                queue.remove(ours)
                queue[0].release()
