"""Removes the claims that say a call is on its way, once the call is revoked or discarded.

A revoke knows only the task id, so such a call leaves a pointer to its claims under its id.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from celery import Celery, signals

from celery_dlock.compat import control, threads
from celery_dlock.compat.tasks import registered_tasks
from celery_dlock.config.options import is_locked
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockError, StoreUnavailable
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.feature import Feature, kind_of
from celery_dlock.keys import checked_key
from celery_dlock.leases.events import logger
from celery_dlock.leases.label import label_id
from celery_dlock.stores.base import Claim, Removal, Store

POINTER = "pointer"
REVOKED = "revoked"
REVOKE_WAITS_AT_MOST = 0.25

Job = Callable[[Store, str], None]
"""Is given a task id."""


class Revocation(Feature):
    claims = {POINTER: "", REVOKED: ""}

    def install(self) -> None:
        control.before_revoke_is_sent(_on_revoke_sent)
        signals.task_revoked.connect(_on_discarded, weak=False)
        signals.task_unknown.connect(_on_unknown, weak=False)

    def on_consumer_start(self, consumer: Any, on_stop: ExitStack) -> None:
        control.before_revoke_is_handled(_on_revoke)


def write_pointer(store: Store, task_id: str, key: str, names: Sequence[str], ttl: float) -> None:
    """Say which claims on `key` a revoke of this call must remove."""
    store.write(_key_of(task_id), [Claim(POINTER, json.dumps([key, *names]), ttl)])


def remove_pointer(attempt: Attempt) -> None:
    """For a call whose claims on the attempt's key have been removed."""
    with suppress(StoreUnavailable):
        if attempt.delivery.header.key in ("", attempt.key):
            attempt.store.write(_key_of(attempt.delivery.id), [Removal(POINTER)])
        else:
            # Its sender derived another key, and the claims there would go on dropping sends.
            remove_claims(attempt.store, label_id(attempt.delivery.id))


def remove_claims(store: Store, task_id: str) -> None:
    if pointer := store.read(_key_of(task_id), [POINTER]).claims.get(POINTER):
        key, *names = json.loads(pointer.value)
        # A later call may have a claim of the same name. All but a retry's end with the task id.
        store.write(key, [Removal(n, "" if kind_of(n) == "retry" else task_id) for n in names])
        store.write(_key_of(task_id), [Removal(POINTER)])


def mark_revoked(store: Store, task_id: str) -> None:
    """A running call has no claims left to remove, yet must stand for no more unique sends."""
    store.write(_key_of(task_id), [Claim(REVOKED, "yes", store.lease)])


def is_revoked(store: Store, task_id: str) -> bool:
    return is_pending(task_id) or REVOKED in store.read(_key_of(task_id), [REVOKED]).claims


def is_pending(task_id: str) -> bool:
    """Whether this process has revoked the call, and its claims may still be in the store."""
    return (remove_claims, task_id) in _background.jobs


def _key_of(task_id: str) -> str:
    return checked_key(f"id:{task_id}")


class _Background:
    """Does jobs in a thread of its own, so that nobody waits for a silent store."""

    def __init__(self) -> None:
        self.jobs: dict[tuple[Job, str], Celery] = {}
        self._mutex = threads.mutex()
        self._done = threading.Event()
        self._wait_until = 0.0

    def add(self, app: Celery, job: Job, task_ids: Iterable[str]) -> None:
        with self._mutex:
            was_idle = not self.jobs
            self.jobs |= {(job, task_id): app for task_id in task_ids}
            if not (was_idle and self.jobs):
                return
            self._done = done = threading.Event()
            self._wait_until = monotonic() + REVOKE_WAITS_AT_MOST
        threading.Thread(None, self._run, "dlock-revokes", [done], daemon=True).start()

    def wait_briefly(self) -> None:
        self._done.wait(self._wait_until - monotonic())

    def _run(self, done: threading.Event) -> None:
        while not done.is_set():
            for (job, task_id), app in self.jobs.copy().items():
                try:
                    job(runtime_of(app).leases.store, task_id)
                except Exception as error:
                    if not isinstance(error, LockError):
                        logger.exception("The claims of a revoked call were not removed.")
                with self._mutex:
                    del self.jobs[job, task_id]
                    if not self.jobs:
                        done.set()


_background = _Background()
os.register_at_fork(after_in_child=lambda: _Background.__init__(_background))


def _on_revoke(app: Celery, task_ids: list[str]) -> None:
    locked = [task for task in list(registered_tasks(app).values()) if is_locked(task)]
    if any(task.unique for task in locked):
        _background.add(app, mark_revoked, task_ids)
    if locked:
        _background.add(app, remove_claims, task_ids)


def _on_revoke_sent(app: Celery, task_ids: list[str]) -> None:
    """A worker would remove the claims too, but only after the send that often follows a revoke."""
    _on_revoke(app, task_ids)
    _background.wait_briefly()


def _on_discarded(sender: Any, request: Any, **_: object) -> None:
    if is_locked(sender):
        _background.add(sender.app, remove_claims, [request.id])


def _on_unknown(sender: Any, id: str, **_: object) -> None:
    """In a deploy, a worker that does not have a new task yet discards its message."""
    _background.add(sender.app, remove_claims, [id])
