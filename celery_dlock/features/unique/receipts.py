"""Ties the claims of the unique calls that a worker has received to the life of that worker.

A broker may hide a dead worker's messages for an hour, and sends must not be dropped for those.
"""

from contextlib import suppress
from time import monotonic
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import StoreUnavailable
from celery_dlock.features.unique.queued import ALIVE, MAX_CONFLICTS, Queued, worker_key
from celery_dlock.leases.ids import new_id
from celery_dlock.messages.header import read_header
from celery_dlock.stores.base import Claim, Store

ALIVE_FOR = 2.0
HEARTBEAT_EVERY = 0.25
# Most calls have started by then, and cost nothing here.
SIGN_AFTER = 0.01


class Receipts:
    """Writes this worker's id into each call's terms, and shows by a heartbeat that it lives.

    It lasts as long as one connection to the broker, as do the messages that came on it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._worker = new_id()
        self._unsigned: dict[Any, float] = {}
        """Requests, with the time at which to sign for each."""
        self._signed: list[Any] = []
        self._next_heartbeat, self._is_store_down = 0.0, False
        self.job = threads.Job("receipts", self.sign_due, self._pause, native=False)

    def receive(self, request: Any, **_: object) -> None:
        if read_header(request.request_dict).call:
            self._unsigned[request] = monotonic() + SIGN_AFTER
            if len(self._unsigned) == 1:
                self.job.wake()

    def _pause(self) -> float:
        return SIGN_AFTER if self._unsigned and not self._is_store_down else HEARTBEAT_EVERY

    def sign_due(self) -> None:
        self._is_store_down = True
        with suppress(StoreUnavailable):
            self._heartbeat()
            for request, due in self._unsigned.copy().items():
                # Moved to the end, so that one on a dead shard does not hold up the others.
                self._unsigned[request] = self._unsigned.pop(request)
                if not _is_waiting(request) or (monotonic() >= due and self._sign(request)):
                    del self._unsigned[request]
            self._is_store_down = False

    def _heartbeat(self, is_needed: bool = False) -> None:
        if monotonic() >= self._next_heartbeat:
            self._signed = list(filter(_is_waiting, self._signed))
            if self._signed or is_needed:
                alive = Claim(ALIVE, self._worker, min(ALIVE_FOR, self._store.lease))
                self._store.show_presence(worker_key(self._worker))
                self._store.write(worker_key(self._worker), [alive])
                self._next_heartbeat = monotonic() + HEARTBEAT_EVERY

    def _sign(self, request: Any) -> bool:
        """False if the sender has not yet written all the claims, so that this must be repeated."""
        for _ in range(MAX_CONFLICTS):
            queued = Queued.of(self._store, read_header(request.request_dict))
            if queued.id != request.id:
                break
            if queued.terms.is_publishing:
                return False
            self._heartbeat(is_needed=True)
            if queued.amend(self._store, worker=self._worker):
                self._signed.append(request)
                break
        return True


def _is_waiting(request: Any) -> bool:
    return not (request.acknowledged or request.time_start)
