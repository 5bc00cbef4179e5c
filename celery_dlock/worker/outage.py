"""Calls that are put off while the store, or their shard of it, is unavailable."""

import random
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Executor
from contextlib import suppress

from celery_dlock.claims import PROBE
from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import Claim, Store
from celery_dlock.worker.call import Call


class Outage:
    def __init__(self, store: Store, errands: Executor, on_recovery: Callable[[str], None]) -> None:
        """`on_recovery` is called with a shard, in a thread of `errands`."""
        self._store = store
        self._errands = errands
        self._on_recovery = on_recovery
        self._probing: set[str] = set()
        self._calls: dict[str, dict[Call, None]] = {}
        """By shard."""

    def affects(self, call: Call) -> bool:
        return bool(self._calls) and self._shard_of(call) in self._calls

    def _shard_of(self, call: Call) -> str:
        call.find_key()
        return self._store.shard(call.key)

    def put_off(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._calls.setdefault(self._shard_of(call), {})[call] = None

    def end(self, shard: str) -> list[Call]:
        """The calls that were put off, in the order of their arrival."""
        return sorted(self._calls.pop(shard, ()), key=lambda call: call.arrived)

    def clear(self) -> None:
        self._calls.clear()

    def review(self, parked: Container[Call]) -> None:
        for shard, calls in list(self._calls.items()):
            self._calls[shard] = calls = {call: None for call in calls if call in parked}
            if not calls:
                del self._calls[shard]
            elif shard not in self._probing:
                self._probing.add(shard)
                self._errands.submit(self._probe, shard, random.choice(list(calls)).key)

    def _probe(self, shard: str, key: str) -> None:
        try:
            with suppress(StoreUnavailable):
                # A write, because a full or read-only server answers all else.
                self._store.write(key, [Claim(PROBE, ttl=0.001)])
                self._on_recovery(shard)
        finally:
            self._probing.discard(shard)
