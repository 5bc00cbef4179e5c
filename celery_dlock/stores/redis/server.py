"""One Redis primary: its connections, and its epoch."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import redis

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.idle import Idle
from celery_dlock.stores.redis.link import Argument, Link
from celery_dlock.stores.redis.past import Past
from celery_dlock.stores.redis.replicas import Replicas, Vet, field

CENSUS_INTERVAL = 1.0


class Server:
    def __init__(
        self, arguments: Mapping[str, Any], patience: float = 0, vet: Vet | None = None
    ) -> None:
        """`patience` and `vet` are for the replicas."""
        self.arguments = dict(arguments)
        self.run_id = ""
        """Made anew whenever the server starts."""
        self.epoch = ""
        """Changes when the server starts or is promoted, as either can lose writes."""
        self._is_vetted = vet is not None
        timeout = float(arguments["socket_timeout"])
        self._replicas = Replicas(timeout, patience or timeout, vet)
        # A failed link is kept too: a new one for each failure piles up as cyclic garbage.
        self._idle = Idle(partial(Link, self.arguments))
        # Apart, because at the server's limit an idle link may be the only one for renewals.
        self._listeners = Idle(partial(Link, self.arguments))
        self._next_census = 0.0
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
            is_due = (replicated or self._is_vetted) and monotonic() >= self._next_census
            if is_due or link.epoch != self.epoch:
                self._take_census(link)
            awaited = replicated and self._replicas.are_awaited
            epoch = link.epoch or ""
            reply = link.evaluate(name, keys, _with_context(args, epoch, awaited))
            if awaited:
                self._replicas.await_writes(link)
            if args and isinstance(past := args[-1], Past):
                past.note_answer(epoch)
            return reply
        finally:
            self._idle.keep(link)

    def post(
        self, name: str, keys: Sequence[str], args: Sequence[Argument], then: Callable[[], object]
    ) -> None:
        link = self._idle.take()
        try:
            if link.epoch != self.epoch:
                self._take_census(link)
            link.post(name, keys, _with_context(args, link.epoch or "", False), then)
        finally:
            self._idle.keep(link)

    def subscribe(self, *channels: str) -> Any:
        """A connection that listens on the channels, and is the caller's from now on."""
        link = self._listeners.take()
        try:
            link.pipeline(*(("SUBSCRIBE", channel) for channel in channels))
        except BaseException:
            link.close()
            self._listeners.keep(link)
            raise
        return link.connection

    def _take_census(self, link: Link) -> None:
        if link.epoch == self.epoch:
            replication = link.exchange("INFO", "replication")
        else:
            server, replication = link.pipeline(("INFO", "server"), ("INFO", "replication"))
            self.run_id = field(server, "run_id")
        self._replicas.count(replication)
        # Not the present replication id, which also changes when a first replica attaches.
        predecessor = field(replication, "master_replid2")
        link.epoch = self.epoch = f"{self.run_id[:12]}-{predecessor[:12]}"
        self._next_census = monotonic() + CENSUS_INTERVAL

    def info(self, section: str) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):(.*?)\r?$", self.command("INFO", section), re.MULTILINE))

    def disconnect(self) -> None:
        self._next_census = 0
        for link in self._idle.take_all():
            link.close()
            self._idle.keep(link)


def _with_context(args: Sequence[Argument], epoch: str, awaited: bool) -> Sequence[Argument]:
    """Ends a script's arguments with the one that `lua/epoch.lua` takes."""
    if args and isinstance(past := args[-1], Past):
        return (*args[:-1], ("1 " if awaited else "0 ") + past.describe(epoch))
    return (*args, "")
