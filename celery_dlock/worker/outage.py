"""Calls that are put off while the store is unavailable."""

import random
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Executor
from contextlib import suppress

from celery_dlock.claims import PROBE
from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import Claim, Store
from celery_dlock.worker.call import Call


class Outage:
    def __init__(self, store: Store, errands: Executor, on_recovery: Callable[[], None]) -> None:
        """`on_recovery` is called in a thread of `errands`."""
        self._store = store
        self._errands = errands
        self._on_recovery = on_recovery
        self._is_probing = False
        self.calls: dict[Call, None] = {}

    def put_off(self, calls: Iterable[Call]) -> None:
        self.calls |= dict.fromkeys(calls)

    def end(self) -> list[Call]:
        """The calls that were put off, in the order of their arrival."""
        calls, self.calls = self.calls, {}
        return sorted(calls, key=lambda call: call.arrived)

    def review(self, parked: Container[Call]) -> None:
        self.calls = {call: None for call in self.calls if call in parked}
        if self.calls and not self._is_probing:
            self._is_probing = True
            self._errands.submit(self._probe, random.choice(list(self.calls)).key)

    def _probe(self, key: str) -> None:
        try:
            with suppress(StoreUnavailable):
                # A write, because a full or read-only server answers all else.
                self._store.write(key, [Claim(PROBE, ttl=0.001)])
                self._on_recovery()
        finally:
            self._is_probing = False
