"""Ends holds in the store, and goes on trying until the store has confirmed it."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from celery_dlock.locking.hold import Hold
from celery_dlock.stores.base import Claim, Store

BUSY_WITHIN = 0.05
ANSWER_DUE_AFTER = 0.05


class Releases:
    def __init__(self, store: Store, repeat_soon: Callable[[], None]) -> None:
        """`repeat_soon` gets another thread to call `repeat`."""
        self._store = store
        self._repeat_soon = repeat_soon
        self._owed: dict[Hold, tuple[Sequence[Claim], float]] = {}
        self.posted: dict[Hold, float] = {}
        """Sent at these times, with the answer not read yet."""
        self._last_post = 0.0

    def make(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        self._store.release(hold.key, hold.owner, claims)
        self._confirm(hold)

    def post(self, hold: Hold) -> None:
        """A busy process reads the answer with that to its next bid, and saves a wait."""
        before, self._last_post = self._last_post, monotonic()
        if self._last_post - before > BUSY_WITHIN:
            self.make(hold)
        else:
            self.posted[hold] = self._last_post
            self._store.post_release(hold.key, hold.owner, partial(self._confirm, hold))

    def _confirm(self, hold: Hold) -> None:
        self.posted.pop(hold, None)
        hold.witness.forget(hold)

    def put_off(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        pointless_after = max([2 * self._store.lease, *(claim.ttl for claim in claims)])
        self._owed[hold] = (claims, monotonic() + pointless_after)
        self._repeat_soon()

    def chase(self, older_than: float = ANSWER_DUE_AFTER) -> None:
        """No bid has followed these posts, or they were lost."""
        for hold, sent in self.posted.copy().items():
            if monotonic() - sent >= older_than:
                self.posted.pop(hold, None)
                self.put_off(hold)

    def repeat(self) -> None:
        for hold, (claims, pointless_at) in self._owed.copy().items():
            if monotonic() < pointless_at:
                self._store.release(hold.key, hold.owner, claims)
            self._owed.pop(hold, None)
            self._confirm(hold)
