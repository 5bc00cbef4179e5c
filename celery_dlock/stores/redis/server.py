"""One Redis primary: its connections, and the wait for its replicas."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import redis

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.idle import Idle
from celery_dlock.stores.redis.link import Argument, Link

REPLICA_CENSUS_INTERVAL = 1.0
REPLICA_MAX_LAG = 2


class Server:
    def __init__(
        self,
        arguments: Mapping[str, Any],
        patience: float = 0,
        vet: Callable[["Server"], int] | None = None,
    ) -> None:
        """`patience` is for the replicas. `vet` raises if the server is no longer the primary,
        and otherwise tells how many replicas could be promoted in its place.
        """
        self.arguments = dict(arguments)
        self._vet = vet
        self._timeout = float(arguments["socket_timeout"])
        self._patience = patience or self._timeout
        # A failed link is kept too: a new one for each failure piles up as cyclic garbage.
        self._idle = Idle(partial(Link, self.arguments))
        self._replicas = 0
        self._replicas_seen = self._next_census = 0.0
        try:
            self._idle.keep(self._idle.take())
        except (TypeError, redis.DataError) as error:
            raise ConfigurationError(f"Redis does not take these dlock_options: {error}") from None

    def command(self, *command: Argument) -> Any:
        link = self._idle.take()
        try:
            return link.exchange(*command)
        finally:
            self._idle.keep(link)

    def script(
        self, name: str, keys: Sequence[str], args: Sequence[Argument], replicated: bool = False
    ) -> Any:
        """With `replicated`, a reply counts only once the replicas have what the script wrote."""
        link = self._idle.take()
        try:
            if (replicated or self._vet) and monotonic() >= self._next_census:
                self._count_replicas(link)
            reply = link.evaluate(name, keys, args)
            if replicated and self._replicas:
                self._await_replicas(link)
            return reply
        finally:
            self._idle.keep(link)

    def post(
        self, name: str, keys: Sequence[str], args: Sequence[Argument], then: Callable[[], object]
    ) -> None:
        link = self._idle.take()
        try:
            link.post(name, keys, args, then)
        finally:
            self._idle.keep(link)

    def subscribe(self, channel: str) -> Any:
        """A connection that listens on the channel, and is the caller's from now on."""
        link = self._idle.take()
        try:
            link.exchange("SUBSCRIBE", channel)
        except BaseException:
            link.close()
            self._idle.keep(link)
            raise
        return link.connection

    def _await_replicas(self, link: Link) -> None:
        give_up = monotonic() + self._patience
        step = max(1, int(min(self._timeout / 4, 0.5) * 1000))
        while (wanted := self._replicas) and link.exchange("WAIT", wanted, step) < wanted:
            if monotonic() > give_up:
                raise redis.TimeoutError("its replicas did not acknowledge a write")
            self._count_replicas(link)

    def _count_replicas(self, link: Link) -> None:
        lags = re.findall(r"state=online.*lag=(\d+)", link.exchange("INFO", "replication"))
        # In this order: a frozen primary may be replaced while it keeps the question waiting.
        candidates = self._vet(self) if self._vet else 0
        online = max(sum(int(lag) <= REPLICA_MAX_LAG for lag in lags), candidates)
        now = monotonic()
        # A replica that has just left may have been promoted, which takes a moment to be known.
        if online >= self._replicas or now > self._replicas_seen + min(self._patience / 2, 3):
            self._replicas, self._replicas_seen = online, now
        self._next_census = now + REPLICA_CENSUS_INTERVAL

    def info(self, section: str) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):(.*?)\r?$", self.command("INFO", section), re.MULTILINE))

    def disconnect(self) -> None:
        self._next_census = 0
        for link in self._idle.take_all():
            link.close()
            self._idle.keep(link)
