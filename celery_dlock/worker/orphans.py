"""Calls that came on a connection to the broker that is gone."""

from collections.abc import Iterable
from typing import Any

from celery_dlock import internals
from celery_dlock.worker.call import Call


class Orphans:
    def __init__(self) -> None:
        self._calls: dict[Call, None] = {}
        self.ranks: dict[str, str] = {}
        """By task id, for when the broker delivers them again."""

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._calls[call] = None
            internals.unreserve(call.request, forget=True)

    def note_ranks(self) -> None:
        self.ranks = {call.request.id: call.rank for call in self._calls}

    def restore(self, consumer: Any) -> None:
        latest_first = sorted(self._calls, key=lambda call: -call.arrived)
        requests = [call.request for call in latest_first if not call.request.acknowledged]
        internals.restore(consumer, requests)
        self._calls.clear()
