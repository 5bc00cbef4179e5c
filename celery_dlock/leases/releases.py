"""Sends releases to the store, and repeats each one until the store has confirmed it."""

import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.hold import Hold
from celery_dlock.stores.base import Claim, Store

BUSY_WITHIN = 0.05
"""A process counts as busy if it releases twice within this many seconds."""
REPLY_DUE_AFTER = 0.05


class Release(NamedTuple):
    hold: Hold
    claims: Sequence[Claim]
    retry_at: float


class Releases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.unconfirmed: dict[str, Release] = {}
        """By owner: those that were deferred, or sent without waiting for the reply."""
        self._last_time = 0.0

    def send(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        self._store.release(hold.key, hold.owner, claims)
        self._confirm(hold)

    def send_without_waiting(self, hold: Hold) -> None:
        """A busy process reads the reply along with that to its next acquire request."""
        before, self._last_time = self._last_time, monotonic()
        # Only one at a time: if no acquire request followed a burst, all of it would be repeated.
        if self._last_time - before > BUSY_WITHIN or self.unconfirmed:
            self.send(hold)
            return
        # If the release is lost on its way, the supervisor must not go on renewing the hold.
        hold.deadline = 0
        hold.ledger.update(hold)
        self.unconfirmed[hold.owner] = Release(hold, (), self._last_time + REPLY_DUE_AFTER)
        self._store.post_release(hold.key, hold.owner, partial(self._confirm, hold))

    def defer(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        self.unconfirmed[hold.owner] = Release(hold, claims, monotonic())

    def _confirm(self, hold: Hold) -> None:
        self.unconfirmed.pop(hold.owner, None)
        hold.ledger.remove(hold)

    def retry(self, until: float = math.inf, only_due: bool = True) -> bool:
        """Send unconfirmed releases again. False if it had to stop at the time `until`."""
        for owner, release in self.unconfirmed.copy().items():
            hold, claims, retry_at = release
            if only_due and monotonic() < retry_at:
                continue
            # After this long, the hold has expired by itself and the claims would have too.
            give_up = retry_at + max([2 * self._store.lease, *(claim.ttl for claim in claims)])
            try:
                if monotonic() < give_up:
                    self._store.release(hold.key, owner, claims)
            except StoreUnavailable:
                # Moved to the back, so that a dead shard does not hold up releases on the others.
                self.unconfirmed[owner] = self.unconfirmed.pop(owner, release)
                raise
            self._confirm(hold)
            if monotonic() > until:
                return False
        return True
