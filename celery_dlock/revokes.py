"""Frees the claims of the calls that this process revokes, without waiting for a silent store."""

import os
import threading
from collections.abc import Iterable
from time import monotonic

from celery import Celery

from celery_dlock.compat import threads
from celery_dlock.features import revocation as promises

PATIENCE = 0.25


class _Pending:
    def __init__(self) -> None:
        self.apps: dict[str, Celery] = {}
        """By task id."""
        self._mutex = threads.mutex()
        self._done = threading.Event()
        self._wait_until = 0.0

    def add(self, app: Celery, task_ids: Iterable[str]) -> None:
        with self._mutex:
            is_first = not self.apps
            self.apps |= dict.fromkeys(task_ids, app)
            if is_first:
                self._done, self._wait_until = threading.Event(), monotonic() + PATIENCE
            done = self._done
        if is_first:
            threading.Thread(None, self._free_all, "dlock-revokes", [done], daemon=True).start()
        # A short wait, so that a send from another process that follows is not dropped.
        done.wait(self._wait_until - monotonic())

    def _free_all(self, done: threading.Event) -> None:
        while not done.is_set():
            for task_id, app in self.apps.copy().items():
                promises.revoke(app, [task_id])
                with self._mutex:
                    del self.apps[task_id]
                    if not self.apps:
                        done.set()


_pending = _Pending()
os.register_at_fork(after_in_child=lambda: _Pending.__init__(_pending))


def free(app: Celery, task_ids: list[str]) -> None:
    if task_ids:
        _pending.add(app, task_ids)


def is_pending(task_id: str) -> bool:
    """Whether the call is revoked, though its claims may still be in the store."""
    return task_id in _pending.apps
