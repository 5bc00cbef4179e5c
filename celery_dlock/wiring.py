"""Hooks into an app, made when its first locked task is bound."""

from functools import cache
from weakref import WeakSet

from celery import Celery, signals

from celery_dlock import internals, revokes
from celery_dlock.features import beat
from celery_dlock.features import revocation as promises

_apps: WeakSet[Celery] = WeakSet()


def install(app: Celery) -> None:
    _apps.add(internals.behind_proxy(app))
    app.steps["worker"].add("celery_dlock.worker.steps:Locks")
    app.steps["consumer"].add("celery_dlock.worker.steps:Admission")
    _install_once()


@cache
def _install_once() -> None:
    internals.before_revoking(_free_revoked)
    internals.after_purging(promises.free_purged)
    signals.worker_process_init.connect(_join_supervisor, weak=False)


def _free_revoked(app: Celery, task_ids: list[str]) -> None:
    if app in _apps:
        revokes.free(app, task_ids)


def _join_supervisor(**_: object) -> None:
    from celery_dlock.prefork import child

    child.join()


# Beat may bind no task until its first tick is due.
signals.beat_init.connect(beat.share_ticks, weak=False, dispatch_uid=__name__)
