"""Other inputs and interfaces than those that the goals name."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from benchmarks.contenders import Setup, create_app
from benchmarks.cost import PEERS, added_time, duplicate, fresh_keys, lock_new_keys
from benchmarks.rig import Result, Rig
from benchmarks.workers import SLOTS, throughput
from harness.proxy import Proxy

_app = cache(create_app)


def call_locally(setup: Setup, calls: int, eager: bool) -> float:
    task, keys = _app(setup).tasks["empty"], fresh_keys(setup, calls)
    started = time.perf_counter()
    for key in keys:
        task.apply([key]) if eager else task(key)
    return (time.perf_counter() - started) / calls * 1e6


def import_time(setup: Setup) -> float:
    """Milliseconds on top of an app that has imported Celery's task class and redis-py."""
    module = "celery_dlock" if setup.contender == "dlock" else setup.contender.replace("-", "_")
    program = (
        "import celery.app.task, redis, time; started = time.perf_counter()\n"
        f"import {module}; print(time.perf_counter() - started)"
    )
    # With bytecode, as after an install. The round that warms up writes it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": "bytecode"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=env)) * 1000


def command_line(url: str, folder: Path, *arguments: str) -> float:
    (folder / "listed.py").write_text(f"dlock_url = {url!r}")
    started = time.perf_counter()
    command = [sys.executable, "-m", "celery", "--config", "listed", "dlock", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


@contextmanager
def crowd(url: str, keys: int) -> Iterator[None]:
    # Imported late, like every contender: it adds a header to all that its process sends.
    from celery_dlock.stores import open_store
    from celery_dlock.stores.base import AcquireRequest

    with closing(open_store(url, {}, "dlock", 3600)) as store, ThreadPoolExecutor(16) as threads:
        bids = [AcquireRequest(f"crowd-{number}", "owner") for number in range(keys)]
        list(threads.map(store.acquire, bids))
        yield


def measure(rig: Rig) -> Iterator[Result]:
    skip, unique = "dlock skip", "dlock unique"
    for size, calls in (1000, 200), (1_000_000, 3):
        times = added_time(rig, [skip, *PEERS], calls, size)
        yield Result(f"Added to a task, {size:,} bytes of arguments", "µs", times, skip, PEERS)
        times = rig.compare(duplicate, [unique, *PEERS], calls, size)
        yield Result(f"A duplicate send, {size:,} bytes of arguments", "µs", times, unique, PEERS)

    with Proxy(rig.redis.port, delay=0.0005) as link:
        url = link.route(rig.redis.url)
        times = added_time(rig, [skip, *PEERS], 100, store_url=url)
        yield Result("Added to a task, store 1 ms away", "µs", times, skip, PEERS)
        times = rig.compare(duplicate, [unique, *PEERS], 100, store_url=url)
        yield Result("A duplicate send, store 1 ms away", "µs", times, unique, PEERS)

    for pool in "threads", "gevent", "solo":
        names = ["plain", skip, "dlock wait", *PEERS]
        rates = rig.compare(throughput, names, 500, slots=SLOTS, pool=pool, rounds=3)
        yield Result(f"Empty tasks, {pool} pool", "/s", rates, skip, PEERS, None, True)
    names = ["plain", f"{skip} on ZooKeeper", "kazoo"]
    rates = rig.compare(throughput, names, 500, slots=SLOTS)
    yield Result("Empty tasks on ZooKeeper", "/s", rates, names[1], ["kazoo"], None, True)

    for title, eager in ("A direct call", False), ("apply()", True):
        yield Result(title, "µs", rig.compare(call_locally, ["plain", skip], 300, eager))
    names = ["dlock", *PEERS, "celery-heimdall"]
    yield Result("Import", "ms", rig.compare(import_time, names), "dlock", PEERS)

    for ours, peer, server in [
        ("dlock", "redis-py", rig.redis),
        ("dlock on ZooKeeper", "kazoo", rig.zookeeper),
    ]:
        with crowd(server.url, 100_000):
            commands = [("list",), ("list", "--json"), ("release", "--yes", "crowd-0")]
            times = {" ".join(c): command_line(server.url, rig.folder, *c) for c in commands}
            yield Result(f"Commands among 100,000 keys, {ours}", "s", times)
            times = rig.compare(lock_new_keys, [ours, peer], 300)
            yield Result("Lock among 100,000 keys", "µs", times, ours, [peer])
