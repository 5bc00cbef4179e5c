"""Other inputs and interfaces than those that the goals name."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache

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
    return float(subprocess.check_output([sys.executable, "-c", program])) * 1000


def list_keys(url: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "celery", "-b", url, "dlock", "list", "--json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def crowd(url: str, keys: int) -> None:
    # Imported late, like every contender: it adds a header to all that its process sends.
    from celery_dlock.stores import open_store
    from celery_dlock.stores.base import Bid

    store = open_store(url, {}, "dlock", 3600)
    for number in range(keys):
        store.acquire(Bid(f"crowd-{number}", "owner"))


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
    names = ["plain", f"{skip} on ZooKeeper"]
    rates = rig.compare(throughput, names, 500, slots=SLOTS)
    yield Result("Empty tasks on ZooKeeper", "/s", rates, names[1], ["plain"], None, True)

    for title, eager in ("A direct call", False), ("apply()", True):
        yield Result(title, "µs", rig.compare(call_locally, ["plain", skip], 300, eager))
    names = ["dlock", *PEERS, "celery-heimdall"]
    yield Result("Import", "ms", rig.compare(import_time, names), "dlock", PEERS)

    crowd(rig.redis.url, 100_000)
    yield Result("dlock list, 100,000 keys", "s", {"dlock": list_keys(rig.redis.url)})
    times = rig.compare(lock_new_keys, ["dlock", "redis-py"], 300)
    yield Result("Lock among 100,000 keys", "µs", times, "dlock", ["redis-py"])
