"""One Redis primary: its connections, its epoch, and the wait for its replicas."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import redis

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.idle import Idle
from celery_dlock.stores.redis.history import History
from celery_dlock.stores.redis.link import Argument, Link

MAX_LAG = 2
_ONLINE = re.compile(r"ip=([^,]*),port=(\d+),state=online.*lag=(\d+)")
_NO_SUCH_COMMAND = re.compile("unknown command|unsupported|not (supported|allowed)", re.IGNORECASE)

Address = tuple[str, str]
FindCandidates = Callable[[set[Address], str], set[Address]]
"""Given the replicas that are online and the primary's replication id, names the others that
could be promoted. Raises if the server is no longer the primary.
"""
RECOUNT_INTERVAL = 1.0


class Replicas:
    """Told apart by address, so that one that joins is not counted for one that has left."""

    def __init__(
        self, timeout: float, max_wait: float, find_candidates: FindCandidates | None
    ) -> None:
        self._step = max(1, int(min(timeout / 4, 0.5) * 1000))
        self._max_wait = max_wait
        self._find_candidates = find_candidates
        self._last_seen: dict[tuple[Address, int], float] = {}
        self._has_wait = True
        self.are_awaited = False

    def count(self, info: str) -> None:
        """`info` is the primary's `INFO replication`."""
        present = _online(info)
        # Asked after INFO, because a frozen primary may be replaced before it answers that.
        if self._find_candidates:
            others = self._find_candidates(
                {address for address, _ in present}, field(info, "master_replid")
            )
            present |= {(address, 0) for address in others}
        now = monotonic()
        # A replica that has just left may have been promoted, which takes a moment to be known.
        since = now - min(self._max_wait / 2, 3)
        recent = {replica: seen for replica, seen in self._last_seen.items() if seen > since}
        self._last_seen = recent | dict.fromkeys(present, now)
        self.are_awaited = self._has_wait and bool(self._last_seen)

    def await_writes(self, link: Link) -> None:
        """Return once each replica has what was written on this connection."""
        give_up = monotonic() + self._max_wait
        while awaited := self._last_seen:
            try:
                wait = ("WAIT", len(awaited), self._step)
                acknowledged, info = link.pipeline(wait, ("INFO", "replication"))
            except redis.ResponseError as error:
                if not _NO_SUCH_COMMAND.search(str(error)):
                    raise
                self._has_wait = self.are_awaited = False
                return
            if acknowledged >= len(awaited) and _online(info) <= awaited.keys():
                return
            if monotonic() > give_up:
                raise redis.TimeoutError("its replicas did not acknowledge a write")
            self.count(info)


def _online(info: str) -> set[tuple[Address, int]]:
    """Numbered, because replicas behind one NAT can show the same address."""
    lags = _ONLINE.findall(info)
    addresses = Counter((host, port) for host, port, lag in lags if int(lag) <= MAX_LAG)
    return {(address, n) for address, total in addresses.items() for n in range(total)}


def field(info: str, name: str) -> str:
    """One value from a reply to INFO, or nothing if this server does not show it."""
    return found[1] if (found := re.search(f"^{name}:(.*?)\r?$", info, re.MULTILINE)) else ""


class Server:
    def __init__(
        self,
        arguments: Mapping[str, Any],
        max_wait: float = 0,
        find_candidates: FindCandidates | None = None,
    ) -> None:
        """`max_wait` bounds the wait for replicas, and `find_candidates` adds to them."""
        self.arguments = dict(arguments)
        self.run_id = ""
        """Made anew whenever the server starts."""
        self.epoch = ""
        """Changes when the server starts or is promoted, as either can lose writes."""
        self._follows_sentinel = find_candidates is not None
        timeout = float(arguments["socket_timeout"])
        self._replicas = Replicas(timeout, max_wait or timeout, find_candidates)
        # A failed link is kept too: a new one for each failure piles up as cyclic garbage.
        self._idle = Idle(partial(Link, self.arguments))
        # A subscription must not use up an idle link: at the server's limit of connections,
        # that may be the only one left for renewals.
        self._listeners = Idle(partial(Link, self.arguments))
        self._next_recount = 0.0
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
        self,
        name: str,
        keys: Sequence[str],
        args: Sequence[Argument],
        history: History | None = None,
        replicated: bool = False,
        then: Callable[[], object] | None = None,
    ) -> Any:
        """With `history`, the script first checks whether the server has lost data.

        With `replicated`, a reply counts only once the replicas have what the script wrote.
        With `then`, the reply is not awaited: see `Link.post`.
        """
        link = self._idle.take()
        try:
            counts_replicas = replicated or (self._follows_sentinel and not then)
            if link.epoch != self.epoch or (counts_replicas and monotonic() >= self._next_recount):
                self._refresh(link)
            epoch, awaited = link.epoch or "", replicated and self._replicas.are_awaited
            args = (*args, history.describe(epoch, awaited) if history else "")
            if then:
                return link.post(name, keys, args, then)
            reply = link.evaluate(name, keys, args)
            if awaited:
                self._replicas.await_writes(link)
            if history:
                history.note_answer(epoch)
            return reply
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

    def _refresh(self, link: Link) -> None:
        """Count the replicas and learn the epoch."""
        if link.epoch == self.epoch:
            replication = link.exchange("INFO", "replication")
        else:
            server, replication = link.pipeline(("INFO", "server"), ("INFO", "replication"))
            self.run_id = field(server, "run_id")
        self._replicas.count(replication)
        # Not the present replication id, which also changes when a first replica attaches.
        predecessor = field(replication, "master_replid2")
        link.epoch = self.epoch = f"{self.run_id[:12]}-{predecessor[:12]}"
        self._next_recount = monotonic() + RECOUNT_INTERVAL

    def info(self, section: str) -> str:
        return str(self.command("INFO", section))

    def disconnect(self) -> None:
        self._next_recount = 0
        for link in self._idle.take_all():
            link.close()
            self._idle.keep(link)
