"""Ends holds in the store, and goes on trying until the store has confirmed it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.hold import Hold
from celery_dlock.stores.base import Claim, Holder, Store

BUSY_WITHIN = 0.05
ANSWER_DUE_AFTER = 0.05


class _Owed(NamedTuple):
    hold: Hold
    claims: Sequence[Claim]
    pointless_at: float


class Releases:
    def __init__(self, store: Store, repeat_soon: Callable[[], None]) -> None:
        """`repeat_soon` gets another thread to call `repeat`."""
        self._store = store
        self._repeat_soon = repeat_soon
        self._owed: dict[str, _Owed] = {}
        self.unanswered: dict[Hold, float] = {}
        """Posted at these times."""
        self._last_time = 0.0

    def make(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        self._store.release(hold.key, hold.owner, claims)
        self._confirm(hold)

    def post(self, hold: Hold) -> None:
        """A busy process reads the answer with that to its next bid, and saves a wait."""
        before, self._last_time = self._last_time, monotonic()
        # One at a time: of a burst that no bid follows, each would have to be repeated.
        if self._last_time - before > BUSY_WITHIN or self.unanswered:
            self.make(hold)
            return
        # Should the post be lost, no witness may keep the hold alive.
        hold.deadline = 0
        hold.witness.note(hold)
        self.unanswered[hold] = self._last_time
        self._store.post_release(hold.key, hold.owner, partial(self._confirm, hold))

    def _confirm(self, hold: Hold) -> None:
        self.unanswered.pop(hold, None)
        self._owed.pop(hold.owner, None)
        hold.witness.forget(hold)

    def put_off(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        pointless_after = max([2 * self._store.lease, *(claim.ttl for claim in claims)])
        self._owed[hold.owner] = _Owed(hold, claims, monotonic() + pointless_after)
        self._repeat_soon()

    def chase(self, older_than: float = ANSWER_DUE_AFTER) -> None:
        """No bid has followed these posts, or they were lost."""
        for hold, sent in self.unanswered.copy().items():
            if monotonic() - sent >= older_than:
                self.unanswered.pop(hold, None)
                self.put_off(hold)

    def catch_up(self, holders: Sequence[Holder], posted: Iterable[Hold]) -> bool:
        """Release those of a key's holders that we have given up. True if there were any."""
        owners = {holder.owner for holder in holders}
        owed = [entry[:2] for owner in owners if (entry := self._owed.get(owner))]
        behind = owed or [(hold, ()) for hold in posted if hold.owner in owners]
        for hold, claims in behind:
            self.make(hold, claims)
        return bool(behind)

    def repeat(self, until: float = math.inf) -> None:
        for owner, owed in self._owed.copy().items():
            try:
                if monotonic() < owed.pointless_at:
                    self._store.release(owed.hold.key, owner, owed.claims)
            except StoreUnavailable:
                # To the back, so that a dead shard does not hold up the releases on the others.
                self._owed[owner] = self._owed.pop(owner, owed)
                raise
            self._confirm(owed.hold)
            if monotonic() > until:
                self._repeat_soon()
                return
