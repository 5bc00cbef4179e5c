"""What runs in a worker's main process. Senders import nothing of it but this file."""

from celery import Celery, signals


def install(app: Celery) -> None:
    app.steps["worker"].add(f"{__name__}.steps:Locks")
    app.steps["consumer"].add(f"{__name__}.steps:LockedCalls")
    signals.worker_process_init.connect(_join_supervisor, weak=False)


def _join_supervisor(**_: object) -> None:
    from celery_dlock.prefork import child

    child.join()
