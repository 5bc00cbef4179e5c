"""The replicas of one primary, and the wait for them to acknowledge a write."""

import re
from collections import Counter
from collections.abc import Callable
from time import monotonic

import redis

from celery_dlock.stores.redis.link import Link

MAX_LAG = 2
_ONLINE = re.compile(r"ip=([^,]*),port=(\d+),state=online.*lag=(\d+)")
_NO_SUCH_COMMAND = re.compile("unknown command|unsupported|not (supported|allowed)", re.IGNORECASE)

Address = tuple[str, str]
FindCandidates = Callable[[set[Address], str], set[Address]]
"""Given the replicas that are online and the primary's replication id, names the others that
could be promoted. Raises if the server is no longer the primary.
"""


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
