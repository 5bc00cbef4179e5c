"""The cost of a lock and of a duplicate, within one process."""

import threading
import time
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import psutil
from celery.contrib.testing.worker import start_worker

from benchmarks.contenders import Setup, create_app, locker
from benchmarks.rig import Result, Rig

PEERS = ["celery-once", "celery-singleton"]
_numbers = count()
_locker, _app = cache(locker), cache(create_app)


def fresh_keys(setup: Setup, number: int, size: int = 0) -> list[Any]:
    """Short texts, or lists of records whose JSON has about `size` bytes."""
    padding = [{"sku": f"item-{n}", "cents": n} for n in range(size // 36)]
    keys = [f"{setup.queue}-{next(_numbers)}" for _ in range(number)]
    return [[key, *padding] for key in keys] if size else keys


@cache
def _embedded(setup: Setup) -> tuple[Any, threading.Barrier, Any]:
    """A worker that stands still between rounds. Polling, it would slow the other contenders."""
    app, barrier = _app(setup), threading.Barrier(2)

    @app.task(name="pause")
    def pause() -> None:
        barrier.wait()
        barrier.wait()

    app.conf.worker_prefetch_multiplier = 0
    worker = start_worker(app, pool="solo", perform_ping_check=False, loglevel="ERROR")
    worker.__enter__()
    pause.delay()
    barrier.wait()
    return app, barrier, worker


def send_and_run(setup: Setup, calls: int, size: int = 0) -> float:
    """Microseconds to send a call and then run it. The worker is held up while we send."""
    app, barrier, _ = _embedded(setup)
    task, keys = app.tasks["empty"], fresh_keys(setup, calls, size)
    started = time.perf_counter()
    for key in keys:
        task.delay(key)
    app.tasks["pause"].delay()
    barrier.wait()
    barrier.wait()
    return (time.perf_counter() - started) / calls * 1e6


def duplicate(setup: Setup, calls: int, size: int = 0) -> float:
    task, (key,) = _app(setup).tasks["empty"], fresh_keys(setup, 1, size)
    task.delay(key)
    started = time.perf_counter()
    for _ in range(calls):
        task.delay(key)
    return (time.perf_counter() - started) / calls * 1e6


def lock_new_keys(setup: Setup, calls: int) -> float:
    lock, keys = _locker(setup), fresh_keys(setup, calls)
    started = time.perf_counter()
    for key in keys:
        with lock(key):
            pass
    return (time.perf_counter() - started) / calls * 1e6


def hold_many(setup: Setup, holds: int) -> tuple[int, int]:
    """Threads and connections while a process has this many holds, through a renewal."""
    locks = [_locker(setup)(key).__enter__() for key in fresh_keys(setup, holds)]
    time.sleep(4)
    process = psutil.Process()
    found = process.num_threads(), len(process.net_connections())
    for lock in locks:
        lock.release()
    return found


def added_time(rig: Rig, names: list[str], *args: int, **fields: Any) -> dict[str, float]:
    times = rig.compare(send_and_run, ["plain", *names], *args, in_process=True, **fields)
    return {name: times[name] - times["plain"] for name in names}


def measure(rig: Rig) -> Iterator[Result]:
    names = ["dlock skip", "dlock retry", "dlock wait", *PEERS, "celery-heimdall", "floor"]
    many = rig.rounds * 3
    times = added_time(rig, names, 300, rounds=many)
    yield Result("Added to a task", "µs", times, "dlock skip", PEERS, 0.5, chart="Locking a task")
    times = added_time(rig, ["dlock skip", "dlock unique", *PEERS], 300, results=True, rounds=many)
    yield Result("Added to a task whose result is stored", "µs", times, "dlock skip", PEERS, 0.5)

    times = rig.compare(duplicate, ["dlock unique", *PEERS], 500, rounds=many)
    yield Result("A duplicate send", "µs", times, "dlock unique", PEERS, 0.5, chart="A duplicate")

    names = ["dlock", "redis-py", "python-redis-lock", "pottery"]
    times = rig.compare(lock_new_keys, names, 300, rounds=many)
    yield Result("Lock on Redis", "µs", times, "dlock", ["redis-py"], 1, chart="Lock on Redis")
    yield Result("Lock on Redis, with renewal", "µs", times, "dlock", ["python-redis-lock"], 0.5)
    ours = "dlock on ZooKeeper"
    times = rig.compare(lock_new_keys, [ours, "kazoo"], 100, rounds=many)
    yield Result("Lock on ZooKeeper", "µs", times, ours, ["kazoo"], 0.5, chart="Lock on ZooKeeper")

    for holds in 1, 10_000:
        found = rig.compare(hold_many, ["dlock", ours], holds, rounds=1)
        for index, unit in enumerate(["threads", "connections"]):
            yield Result(f"Holding {holds:,}", unit, {name: found[name][index] for name in found})
