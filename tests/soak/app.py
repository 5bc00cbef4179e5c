"""The soak's Celery app. Its bodies only take time, and say in the history when they ran."""

import gc
import itertools
import json
import os
import time
from pathlib import Path

import redis
from celery import Celery, signals
from celery.exceptions import WorkerLostError

from celery_dlock import LockedTask, LockLost
from celery_dlock.signals import lock_acquired, lock_skipped
from soak.history import History

PULSE = 0.05
COLLECT_EVERY = 20
POLICIES = {
    "wait": {"on_contention": "wait"},
    "skip": {"on_contention": "skip"},
    "retry": {"on_contention": "retry", "lock_retry_delay": 0.1, "lock_retry_delay_max": 1},
    "unique_wait": {"on_contention": "wait", "unique": True},
    "unique_skip": {"on_contention": "skip", "unique": True},
    # These leave no record when they finish, so a busy worker does not wait for their release.
    "early_wait": {"on_contention": "wait", "acks_late": False},
    "early_skip": {"on_contention": "skip", "acks_late": False},
}


def create_app(conf, history, worker=""):
    app = Celery("soak", set_as_current=False)
    app.conf.update(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_ignore_result=True,
        task_default_delivery_mode="transient",
        broker_heartbeat=0,
        # RabbitMQ has no visibility timeout, but records of finished calls last longer with it.
        broker_transport_options={"confirm_publish": True, "visibility_timeout": 10},
        worker_enable_remote_control=False,
        worker_lost_wait=0.1,
        **conf,
    )

    class Recorded(LockedTask):
        def on_failure(self, exc, task_id, args, kwargs, einfo):
            history.note("failed", id=task_id, error=type(exc).__name__)

    def body(task, key, seconds=0.002, retries=0):
        request, lock, outcome = task.request, task.lock, "stopped"
        run = f"{os.getpid()}-{time.monotonic_ns()}-{request.id[:8]}"
        call = {"id": request.id, "attempt": request.retries, "worker": worker}
        call["redelivered"] = bool(request.delivery_info.get("redelivered"))
        try:
            history.note("start", run=run, key=key, token=lock.token, **call)
            until = time.monotonic() + seconds
            while (left := until - time.monotonic()) > PULSE:
                time.sleep(PULSE)
                history.note("pulse", run=run)
            time.sleep(max(left, 0))
            outcome = "retry" if request.retries < retries else "done"
        except LockLost:
            outcome = "lost"
            raise
        finally:
            # In this order, a freeze in between cannot make a stale hold look untold.
            at, told = time.monotonic(), lock.lost
            history.note("end", at, run=run, id=request.id, outcome=outcome, told=told)
        if outcome == "retry":
            raise task.retry(countdown=0.05)

    shared = {"base": Recorded, "bind": True, "shared": False, "lock_key": "{key}", "unique_for": 5}
    for name, options in POLICIES.items():
        app.task(name=name, **shared, **options)(body)
    return app


def _behind(proxies):
    """Connections that reach each server, also one that Sentinel names, through its proxy."""

    class Connection(redis.Connection):
        def __init__(self, port, **arguments):
            super().__init__(port=proxies[str(port)], **arguments)

    return {"connection_class": Connection}


def _break_the_lock():
    """Two may hold a key, and no claim refuses an acquire request."""
    from celery_dlock.stores.redis.store import RedisStore

    acquire, enqueue = RedisStore.try_acquire, RedisStore.enqueue
    RedisStore.try_acquire = lambda store, request: acquire(
        store, request._replace(limit=2, conditions={})
    )
    RedisStore.enqueue = lambda store, entry: enqueue(store, entry._replace(limit=2))


def _note_posted_releases(history):
    from celery_dlock.leases.releases import Releases

    send = Releases.send_without_waiting

    def send_and_note(releases, hold):
        send(releases, hold)
        if hold.owner in releases.unconfirmed:
            history.note("posted", id=hold.task_id)

    Releases.send_without_waiting = send_and_note


def _worker_app(name, history, conf, proxies, broken):
    history = History(history)
    _note_posted_releases(history)
    if broken:
        _break_the_lock()
    if proxies:
        conf["dlock_options"] |= _behind(proxies)
        if "master_name" in conf["dlock_options"]:
            conf["dlock_options"]["sentinel_kwargs"] = _behind(proxies)

    @signals.task_postrun.connect(weak=False)
    def on_finished(task_id, task, state, **_):
        history.note("finished", id=task_id, attempt=task.request.retries, state=state)

    finished = itertools.count()

    @signals.task_postrun.connect(weak=False)
    def collect_garbage(**_):
        # Each retry, locked or not, leaves Celery's copy of a traceback in a cycle. Left to
        # Python's rare full collections, these would hide a leak under tens of megabytes.
        if (number := next(finished)) % COLLECT_EVERY == 0:
            gc.collect()
            if number == 0:
                gc.freeze()

    @lock_acquired.connect(weak=False)
    def on_acquired(event, **_):
        history.note("acquired", id=event.task_id, task=event.task)

    @signals.task_failure.connect(weak=False)
    def on_failure(task_id, exception, **_):
        if isinstance(exception, WorkerLostError):
            history.note("child died", id=task_id)

    @lock_skipped.connect(weak=False)
    def on_skipped(event, **_):
        history.note("skipped", id=event.task_id)

    @signals.worker_ready.connect(weak=False)
    def on_ready(**_):
        os.write(1, b"soak: ready\n")

    return create_app(conf, history, name)


def __getattr__(name):
    if name != "app":
        raise AttributeError(name)
    globals()["app"] = app = _worker_app(**json.loads(Path(os.environ["SOAK"]).read_text()))
    app.set_current()
    return app
