"""Each library, set up as its own docs advise. A process imports only the one that it runs."""

import json
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import redis
from celery import Celery, Task

Locker = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Setup:
    contender: str
    redis_url: str
    store_url: str = ""
    """Where the locks are, if not on `redis_url`."""
    queue: str = "bench"
    in_process: bool = False
    results: bool = False
    pool: str = "prefork"


def locker(setup: Setup) -> Locker:
    """A lock for code outside tasks."""
    name, url = setup.contender, setup.store_url or setup.redis_url
    if name.startswith("dlock"):
        from celery_dlock import Lock

        app = Celery(set_as_current=False)
        app.conf.dlock_url = url
        return lambda key: Lock(key, app=app)
    if name == "kazoo":
        from kazoo.client import KazooClient

        zookeeper = KazooClient(url.partition("://")[2])
        zookeeper.start()
        return lambda key: zookeeper.Lock(f"/kazoo/{key}")
    client = redis.Redis.from_url(url)
    if name == "python-redis-lock":
        import redis_lock

        return lambda key: redis_lock.Lock(client, key, expire=30, auto_renewal=True)
    if name == "pottery":
        from pottery import Redlock

        return lambda key: Redlock(key=key, masters={client})
    return lambda key: client.lock(key, timeout=30)


def task_options(app: Celery, setup: Setup) -> dict[str, Any]:
    name, _, variant = setup.contender.partition(" ")
    url = setup.store_url or setup.redis_url
    if name == "dlock":
        from celery_dlock import LockedTask

        app.conf.dlock_url = url
        chosen = {"unique": True} if variant == "unique" else {"on_contention": variant or "skip"}
        return {"base": LockedTask, "lock_args": ["key"], "on_contention": "skip", **chosen}
    if name == "floor":
        return {"base": _pinging(url)}
    if name == "celery-once":
        from celery_once import QueueOnce

        app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": url}}
        return {"base": QueueOnce, "once": {"graceful": True}}
    if name == "celery-singleton":
        from celery_singleton import Singleton

        app.conf.singleton_backend_url = url
        return {"base": Singleton}
    if name == "celery-heimdall":
        from celery_heimdall import HeimdallTask

        class OnOurRedis(HeimdallTask):
            def setup_redis(self) -> redis.Redis:
                return redis.Redis.from_url(url)

        # By default each run blocks for a second on the lock that its own sender took.
        return {"base": OnOurRedis, "heimdall": {"unique": True, "unique_lock_blocking": False}}
    return {}


def _pinging(url: str) -> type[Task]:
    """The least that any lock must do: wait for one answer, and send one more command."""
    connection = redis.ConnectionPool.from_url(url, protocol=2).make_connection()

    class Pinging(Task):
        unread = 0

        def __call__(self, *args: Any) -> None:
            connection.send_packed_command([b"PING\r\n"])
            for _ in range(self.unread + 1):
                connection.read_response()
            connection.send_packed_command([b"PING\r\n"])
            self.unread = 1

    return Pinging


def create_app(setup: Setup) -> Celery:
    app = Celery(broker="memory://" if setup.in_process else setup.redis_url)
    app.conf.task_default_queue = setup.queue
    app.conf.broker_transport_options = {"polling_interval": 0.001} if setup.in_process else {}
    app.conf.result_backend = "cache+memory://" if setup.results else None
    options = task_options(app, setup)
    own_locker, is_kazoo = cache(partial(locker, setup)), setup.contender == "kazoo"

    def busy(key: str, seconds: float) -> None:
        note(setup, "start")
        time.sleep(seconds)
        note(setup, "end")

    @app.task(name="empty", **options)
    def empty(key: Any) -> None:
        if is_kazoo:
            with own_locker()(key):
                pass

    @app.task(name="guarded", bind=True, max_retries=None, **options)
    def guarded(self: Any, key: str, seconds: float) -> None:
        if options:
            return busy(key, seconds)
        lock: Any = own_locker()(key)
        if not lock.acquire(blocking=setup.contender != "self.retry"):
            raise self.retry(countdown=1)
        try:
            return busy(key, seconds)
        finally:
            lock.release()

    @app.task(name="mark")
    def mark() -> None:
        note(setup, "mark")

    return app


def note(setup: Setup, what: str) -> None:
    with open(f"{setup.queue}.notes", "a") as notes:
        notes.write(f"{what} {time.monotonic()} {os.getpid()}\n")


def environment(setup: Setup) -> dict[str, str]:
    return {"BENCH_SETUP": json.dumps(asdict(setup))}


def __getattr__(name: str) -> Celery:
    if name != "app":
        raise AttributeError(name)
    return create_app(Setup(**json.loads(os.environ["BENCH_SETUP"])))
