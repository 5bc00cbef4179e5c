"""Throughput, waiting and crashes, through real workers and the Redis broker."""

import math
import os
import signal
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil
import redis

from benchmarks.contenders import Setup, create_app
from benchmarks.cost import PEERS, fresh_keys
from benchmarks.rig import Result, Rig
from harness.processes import ask

SLOTS = 4
_app = cache(create_app)
_memory_at_first: dict[int, int] = {}


class Run:
    """One round's calls to a worker, and the notes that its bodies write."""

    def __init__(self, setup: Setup) -> None:
        self.tasks = _app(setup).tasks
        self._path = Path(f"{setup.queue}.notes")
        self._path.write_text("")
        self.mark()
        self._path.write_text("")

    def notes(self, what: str, count: int) -> list[tuple[float, int]]:
        """Times and pids, once there are enough."""
        give_up = time.monotonic() + 600
        while self._path.read_bytes().count(f"{what} ".encode()) < count:
            assert time.monotonic() < give_up, f"no {count} of {what}"
            time.sleep(0.05)
        rows = [line.split() for line in self._path.read_text().splitlines()]
        return [(float(at), int(pid)) for kind, at, pid in rows if kind == what]

    def mark(self) -> float:
        """Send an unrelated task, and return when it started."""
        self.tasks["mark"].delay()
        return self.notes("mark", 1)[0][0]


def throughput(setup: Setup, calls: int) -> float:
    """From the first send to the last run, since the peers do half their work when sending."""
    run, keys = Run(setup), fresh_keys(setup, calls)
    started = time.monotonic()
    for key in keys:
        run.tasks["empty"].delay(key)
    return calls / (run.mark() - started)


def backlog(setup: Setup) -> tuple[float, float]:
    """100 tasks of 50 ms on one key: seconds to drain, and ms until an unrelated task starts."""
    run, (key,) = Run(setup), fresh_keys(setup, 1)
    started = time.monotonic()
    for _ in range(100):
        run.tasks["guarded"].delay(key, 0.05)
    time.sleep(0.25)
    sent = time.monotonic()
    unrelated = run.mark() - sent
    return run.notes("end", 100)[-1][0] - started, unrelated * 1000


def crash(setup: Setup) -> float:
    """Seconds from killing a holder's process to the start of the next run."""
    run, (key,) = Run(setup), fresh_keys(setup, 1)
    run.tasks["guarded"].delay(key, 600)
    ((_, pid),) = run.notes("start", 1)
    run.tasks["guarded"].delay(key, 0)
    time.sleep(0.3 + time.monotonic() % 0.1)
    killed = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    return run.notes("start", 2)[1][0] - killed


def peers_default_timeouts(setup: Setup) -> float:
    """Seconds for which a dead holder's key stays in Redis."""
    client = redis.Redis.from_url(setup.redis_url)
    client.flushall()
    _app(setup).tasks["empty"].delay(fresh_keys(setup, 1)[0])
    lifetime = max(client.ttl(name) for name in client.scan_iter())
    return lifetime if lifetime > 0 else math.inf


def long_line(setup: Setup, waiters: int) -> tuple[float, float, float]:
    """Milliseconds for a handoff, KB for a waiter, and calls to the store in 12 idle seconds."""
    from celery_dlock import Lock, key_status

    run, (key,) = Run(setup), fresh_keys(setup, 1)
    task = run.tasks["guarded"]
    task.delay(key, 0)
    main = psutil.Process(run.notes("end", 1)[0][1]).parent()
    holder = Lock(key_status(task.s(key, 0)).key, app=task.app)
    holder.acquire()
    # From before the first round: a process keeps the memory that it has once needed.
    before = _memory_at_first.setdefault(main.pid, main.memory_info().rss)
    for _ in range(waiters):
        task.delay(key, 0)
    while key_status(holder.key, app=task.app).waiting < waiters:
        time.sleep(0.1)
    grown = main.memory_info().rss - before
    calls = _store_calls(setup)
    time.sleep(12)
    calls = _store_calls(setup) - calls
    holder.release()
    # With the line at its longest, and by the mean, so that pauses count.
    starts = [at for at, _ in run.notes("start", waiters + 1)][1 : 1 + min(waiters, 1000)]
    return (starts[-1] - starts[0]) / (len(starts) - 1) * 1000, grown / waiters / 1000, calls


def _store_calls(setup: Setup) -> int:
    if setup.store_url:
        answer = ask(int(setup.store_url.rpartition(":")[2]), b"srvr").decode()
        return int(answer.partition("Received: ")[2].split()[0])
    stats = redis.Redis.from_url(setup.redis_url).info("commandstats")
    return int(stats["cmdstat_evalsha"]["calls"])


def measure_throughput(rig: Rig) -> Iterator[Result]:
    ours, peers = ["dlock skip", "dlock retry", "dlock wait"], [*PEERS, "celery-heimdall"]
    rates = rig.compare(throughput, ["plain", "floor", *ours, *peers], 1500, slots=SLOTS)
    slowest = min(ours, key=rates.__getitem__)
    yield Result("Empty tasks, beside plain Celery", "/s", rates, slowest, ["plain"], 0.9, True)
    yield Result("Empty tasks, beside the peers", "/s", rates, slowest, peers, 1, True)


def measure_waiting(rig: Rig) -> Iterator[Result]:
    on_redis, ours = ["python-redis-lock", "redis-py"], ["dlock wait", "dlock wait on ZooKeeper"]
    found = rig.compare(backlog, [*ours, *on_redis, "kazoo", "self.retry"], slots=SLOTS, rounds=3)
    drain, delay = ({name: pair[index] for name, pair in found.items()} for index in (0, 1))
    title, blocking = "An unrelated task starts after", [*on_redis, "kazoo"]
    yield Result(title, "ms", delay, ours[0], blocking, 0.01, chart="Delay to other tasks")
    yield Result(f"{title}, on ZooKeeper", "ms", delay, ours[1], blocking, 0.01)
    yield Result("A backlog drains in", "s", drain, ours[0], on_redis, 1.05)
    yield Result("A backlog drains in, on ZooKeeper", "s", drain, ours[1], ["kazoo"], 1.05)
    yield Result("A backlog drains in, beside retries", "s", drain, ours[0], ["self.retry"], 0.5)


def measure_long_lines(rig: Rig) -> Iterator[Result]:
    for name in "dlock wait", "dlock wait on ZooKeeper":
        found = {
            f"{waiters:,} waiters": rig.compare(long_line, [name], waiters, slots=SLOTS, rounds=1)[
                name
            ]
            for waiters in (100, 10_000)
        }
        short, long = found
        handoff, memory, calls = ({n: row[index] for n, row in found.items()} for index in range(3))
        yield Result(f"A handoff, {name}", "ms", handoff, long, [short], 1.5)
        yield Result(f"Memory for a waiter, {name}", "KB", {long: memory[long]})
        yield Result(f"Calls to the store in 12 idle seconds, {name}", "calls", calls)


def measure_crashes(rig: Rig) -> Iterator[Result]:
    times = rig.compare(crash, ["dlock wait", "dlock wait on ZooKeeper"], slots=12)
    times |= rig.compare(peers_default_timeouts, [*PEERS, "celery-heimdall"], rounds=1)
    yield Result("From a killed child to the next run", "s", times)
