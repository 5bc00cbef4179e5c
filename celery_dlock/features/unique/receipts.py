"""Ties the claims of the unique calls that a worker has received to the life of that worker.

A broker may hide a dead worker's messages for an hour, and sends must not be dropped for those.
"""

import threading
from collections import deque
from time import monotonic
from typing import Any

from celery import bootsteps, signals

from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import StoreUnavailable
from celery_dlock.features.unique.queued import ALIVE, MAX_CONFLICTS, Queued, worker_key
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.messages.header import read_header
from celery_dlock.stores.base import Claim, Store

ALIVE_FOR = 2.0
HEARTBEAT_EVERY = 0.25
# Most calls have started by then, and cost nothing here.
SIGN_AFTER = 0.01


class UniqueReceipts(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.consumer.tasks:Tasks",)
    _receipts: "Receipts | None" = None

    def start(self, consumer: Any) -> None:
        self._receipts = Receipts(runtime_of(consumer.app).leases.store)
        signals.task_received.connect(self._receipts.receive, sender=consumer, weak=False)

    def stop(self, consumer: Any) -> None:
        if self._receipts:
            signals.task_received.disconnect(self._receipts.receive, sender=consumer)
            self._receipts.close()

    shutdown = stop


class Receipts:
    """Signs each call's terms with this worker's id, and shows by a heartbeat that it lives.

    It lasts as long as one connection to the broker, as do the messages that came on it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._worker = new_id()
        self._unsigned: deque[Any] = deque()
        self._signed: list[Any] = []
        self._next_heartbeat = 0.0
        self._received, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def receive(self, request: Any, **_: object) -> None:
        if read_header(request.request_dict).call:
            self._unsigned.append(request)
            self._received.set()
            if not self._thread:
                self._thread = threading.Thread(
                    target=self._run, name="dlock-receipts", daemon=True
                )
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._received.set()

    def _run(self) -> None:
        while not self._closed.wait(SIGN_AFTER):
            self._received.clear()
            try:
                self._heartbeat()
                for _ in range(len(self._unsigned)):
                    self._sign_next()
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    logger.exception("Signing for a unique call failed.")
                self._closed.wait(HEARTBEAT_EVERY)
            if not (self._unsigned or self._closed.is_set()):
                self._received.wait(HEARTBEAT_EVERY if self._signed else None)

    def _heartbeat(self, is_needed: bool = False) -> None:
        if monotonic() >= self._next_heartbeat:
            self._signed = list(filter(_is_waiting, self._signed))
            if self._signed or is_needed:
                alive = Claim(ALIVE, self._worker, min(ALIVE_FOR, self._store.lease))
                self._store.show_presence(worker_key(self._worker))
                self._store.write(worker_key(self._worker), [alive])
                self._next_heartbeat = monotonic() + HEARTBEAT_EVERY

    def _sign_next(self) -> None:
        request, is_done = self._unsigned.popleft(), False
        try:
            is_done = not _is_waiting(request) or self._sign(request)
        finally:
            if not is_done:
                self._unsigned.append(request)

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
