"""Renews holds, and puts back those that the store has lost."""

from collections import defaultdict
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import BATCH, Space, milliseconds
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.past import WATCHED_PAUSE
from celery_dlock.stores.redis.scripts import Scripts
from celery_dlock.stores.redis.server import Server

UNKNOWN = "0 "
"""How the record of a hold starts that was put back by a process with no copy of it."""


class _Copy(NamedTuple):
    """What it takes to put a hold back."""

    record: str
    """As in the store, without the deadline. Empty if the hold has ended."""
    last_token: int
    """The store's, when it last confirmed the hold."""
    limit: int
    """0 for the hold of another process."""
    confirmed_at: float


class Renewals:
    def __init__(self, client: Client, scripts: Scripts, lease: float, patience: float) -> None:
        self._client, self._scripts = client, scripts
        self._lease, self._patience = lease, patience
        self._copies: dict[str, _Copy] = {}

    def note_grant(self, owner: str, token: str, label: str, limit: int) -> None:
        # A token is the server's clock in microseconds, which also dates the hold.
        record = f"{token} {token[:-3]} {label}"
        self._copies[owner] = _Copy(record, int(token), limit, monotonic())

    def note_token(self, owner: str, token: int) -> None:
        if (copy := self._copies.get(owner)) and copy.record:
            record = f"{token} {copy.record.partition(' ')[2]}"
            self._copies[owner] = _Copy(record, max(token, copy.last_token), *copy[2:])

    def note_release(self, owner: str) -> None:
        self._copies.pop(owner, None)

    def are_urgent(self, holds: Sequence[tuple[str, str]]) -> bool:
        # Only a renewal gives us a copy of the hold of another process.
        if any(owner not in self._copies for _, owner in holds):
            return True
        return self._scripts.is_closed({self._client.layout.space(key) for key, _ in holds})

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        spaces: defaultdict[Space, list[tuple[str, str]]] = defaultdict(list)
        for key, owner in holds:
            space = self._client.layout.space(key)
            spaces[space].append((owner, space.hash(key)))
        held: dict[str, bool] = {}
        failures: dict[Server, StoreUnavailable] = {}
        for space, members in spaces.items():
            # One shard's outage must not cost the holds on the others their renewal.
            server = self._client.server(space)
            for start in range(0, len(members), BATCH):
                if server in failures:
                    break
                try:
                    held |= self._renew_batch(space, dict(members[start : start + BATCH]))
                except StoreUnavailable as error:
                    failures[server] = error
        self._drop_copies_except({owner for _, owner in holds})
        if failures and not held:
            raise failures.popitem()[1]
        return held

    def _renew_batch(self, space: Space, hashes: dict[str, str]) -> dict[str, bool]:
        args: list[Argument] = [milliseconds(self._lease), *hashes]
        closed_for, last_token, records = self._scripts.run(
            "renew", space, list(hashes.values()), args, True, self._patience
        )
        held, lost, now = {}, {}, monotonic()
        for owner, record in zip(hashes, records, strict=True):
            held[owner] = bool(record)
            copy = self._copies.get(owner) or _Copy(UNKNOWN, 0, 0, now)
            is_alive = copy.record and now < copy.confirmed_at + self._lease
            lacks_token = record.startswith(UNKNOWN) and not copy.record.startswith(UNKNOWN)
            if is_alive and (lacks_token or (closed_for and not record)):
                lost[owner] = copy
            else:
                self._copies[owner] = _Copy(record, int(last_token), copy.limit, now)
        for owner, is_back in self._restore(space, hashes, lost).items():
            if is_back and not lost[owner].limit:
                del held[owner]
            else:
                held[owner] = is_back
        return held

    def _restore(
        self, space: Space, hashes: dict[str, str], lost: dict[str, _Copy]
    ) -> dict[str, bool]:
        """Another process may have released its hold just before the loss. So that hold comes
        back for a moment only, and stays in doubt until it is renewed once more.
        """
        if not lost:
            return {}
        args: list[Argument] = []
        for owner, (record, last_token, limit, _) in lost.items():
            lifetime = self._lease if limit else min(WATCHED_PAUSE, self._lease)
            args += (owner, record, last_token, limit, milliseconds(lifetime))
        keys = [hashes[owner] for owner in lost]
        reply = self._scripts.run("restore", space, keys, args, True, self._patience)
        restored = dict(zip(lost, map(bool, reply), strict=True))
        for owner, copy in lost.items():
            record = copy.record if restored[owner] else ""
            self._copies[owner] = copy._replace(record=record, confirmed_at=monotonic())
        return restored

    def _drop_copies_except(self, owners: set[str]) -> None:
        lapsed_before = monotonic() - self._lease
        for owner, copy in self._copies.copy().items():
            if copy.confirmed_at < lapsed_before and owner not in owners:
                self._copies.pop(owner, None)
