"""Renews holds, and puts back those that the store has lost."""

from collections import defaultdict
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.history import POLLED_PAUSE
from celery_dlock.stores.redis.layout import BATCH, Space, milliseconds
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.scripts import Scripts
from celery_dlock.stores.redis.server import Server

UNKNOWN = "0 "
"""The start of a hold's record, if it was put back by a process that did not know its token."""


class _Backup(NamedTuple):
    """What it takes to put a hold back."""

    record: str
    """As in the store, without the deadline. Empty if the hold has ended."""
    last_token: int
    """The store's last token when it last confirmed the hold."""
    limit: int
    """0 for the hold of another process."""
    confirmed_at: float


class Renewals:
    def __init__(self, client: Client, scripts: Scripts, lease: float, max_wait: float) -> None:
        self._client, self._scripts = client, scripts
        self._lease, self._max_wait = lease, max_wait
        self._backups: dict[str, _Backup] = {}

    def note_grant(self, owner: str, token: str, label: str, limit: int) -> None:
        # A token is the server's clock in microseconds, which also dates the hold.
        record = f"{token} {token[:-3]} {label}"
        self._backups[owner] = _Backup(record, int(token), limit, monotonic())

    def note_token(self, owner: str, token: int) -> None:
        if (backup := self._backups.get(owner)) and backup.record:
            record = f"{token} {backup.record.partition(' ')[2]}"
            self._backups[owner] = _Backup(record, max(token, backup.last_token), *backup[2:])

    def note_release(self, owner: str) -> None:
        self._backups.pop(owner, None)

    def are_urgent(self, holds: Sequence[tuple[str, str]]) -> bool:
        # Only a renewal gives us a backup of the hold of another process.
        if any(owner not in self._backups for _, owner in holds):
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
        self._drop_backups_except({owner for _, owner in holds})
        if failures and not held:
            raise failures.popitem()[1]
        return held

    def _renew_batch(self, space: Space, hashes: dict[str, str]) -> dict[str, bool]:
        args: list[Argument] = [milliseconds(self._lease), *hashes]
        closed_for, last_token, records = self._scripts.run(
            "renew", space, list(hashes.values()), args, True, self._max_wait
        )
        held, lost, now = {}, {}, monotonic()
        for owner, record in zip(hashes, records, strict=True):
            held[owner] = bool(record)
            backup = self._backups.get(owner) or _Backup(UNKNOWN, 0, 0, now)
            is_alive = backup.record and now < backup.confirmed_at + self._lease
            lacks_token = record.startswith(UNKNOWN) and not backup.record.startswith(UNKNOWN)
            if is_alive and (lacks_token or (closed_for and not record)):
                lost[owner] = backup
            else:
                self._backups[owner] = _Backup(record, int(last_token), backup.limit, now)
        for owner, is_back in self._restore(space, hashes, lost).items():
            if is_back and not lost[owner].limit:
                del held[owner]
            else:
                held[owner] = is_back
        return held

    def _restore(
        self, space: Space, hashes: dict[str, str], lost: dict[str, _Backup]
    ) -> dict[str, bool]:
        """Put lost holds back, and tell for each owner whether that worked.

        Another process may have released its hold just before the loss. So such a hold comes
        back for a moment only, and stays in doubt until it is renewed once more.
        """
        if not lost:
            return {}
        args: list[Argument] = []
        for owner, (record, last_token, limit, _) in lost.items():
            lifetime = self._lease if limit else min(POLLED_PAUSE, self._lease)
            args += (owner, record, last_token, limit, milliseconds(lifetime))
        keys = [hashes[owner] for owner in lost]
        reply = self._scripts.run("restore", space, keys, args, True, self._max_wait)
        restored = dict(zip(lost, map(bool, reply), strict=True))
        for owner, backup in lost.items():
            record = backup.record if restored[owner] else ""
            self._backups[owner] = backup._replace(record=record, confirmed_at=monotonic())
        return restored

    def _drop_backups_except(self, owners: set[str]) -> None:
        expired_before = monotonic() - self._lease
        for owner, backup in self._backups.copy().items():
            if backup.confirmed_at < expired_before and owner not in owners:
                self._backups.pop(owner, None)
