"""What each app has in each process: its settings and its lease manager, made on first use."""

import atexit
import os
from typing import NamedTuple

from celery import Celery

from celery_dlock.compat import threads
from celery_dlock.config.options import is_locked
from celery_dlock.config.settings import Settings, read_settings
from celery_dlock.errors import ConfigurationError
from celery_dlock.leases.manager import LeaseManager


class Runtime(NamedTuple):
    settings: Settings
    leases: LeaseManager


_runtimes: dict[Celery, Runtime] = {}
_inherited: list[Runtime] = []
_opening = threads.mutex()
stand_in: LeaseManager | None = None
"""Serves every app while `celery_dlock.testing` says so."""


def runtime_of(app: Celery) -> Runtime:
    if stand_in:
        return Runtime(read_settings(app, "memory://"), stand_in)
    if known := _runtimes.get(app):
        return known
    settings = read_settings(app)
    # Nothing has connected yet, so a thread that loses this race leaves nothing behind.
    fresh = Runtime(settings, LeaseManager(settings.open_store()))
    with _opening:
        # A spawned child has two copies of its app, and one must re-enter the other's holds.
        same = (runtime for runtime in _runtimes.values() if runtime.settings == settings)
        _runtimes[app] = next(same, fresh)
        return _runtimes[app]


def check_tasks(app: Celery) -> None:
    """Raise ConfigurationError for the first locked task whose options cannot be used."""
    for task in filter(is_locked, app.tasks.values()):
        limit, store = task.lock_options.lock_limit, runtime_of(app).leases.store
        try:
            store.check_limit(limit)
        except ConfigurationError as error:
            raise ConfigurationError(f"Task {task.name}: lock_limit: {error}") from None


def install(app: Celery, runtime: Runtime) -> None:
    _runtimes[app] = runtime


def close(app: Celery) -> None:
    if (runtime := _runtimes.pop(app, None)) and runtime not in _runtimes.values():
        runtime.leases.close()


@atexit.register
def _close_all() -> None:
    for app in list(_runtimes):
        close(app)


def _start_afresh() -> None:
    global _opening
    _opening = threads.mutex()
    # Closing a parent's client, or letting it be collected, could end the parent's session.
    _inherited.extend(_runtimes.values())
    _runtimes.clear()


os.register_at_fork(after_in_child=_start_afresh)
