"""Sends the same calls under skip, retry and wait, and draws what happened. Run `make demo`."""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from celery import Celery
from celery.contrib.testing.worker import start_worker
from demo_timeline import Call, as_svg, as_text

from celery_dlock import LockedTask, TaskSkipped

POLICIES = {
    "skip": "a call that finds its key taken is dropped",
    "retry": "it goes back to the broker and tries again later",
    "wait": "it starts the moment the key is free, in order",
}
# When each call is sent, and for which account.
SCHEDULE = [(0.0, 1), (0.15, 1), (0.3, 1), (0.45, 2), (0.85, 1)]
WORK = 0.6

app = Celery("demo")
app.conf.dlock_url = os.environ.get("DEMO_STORE")
app.conf.broker_transport_options = {"polling_interval": 0.005}
app.conf.worker_prefetch_multiplier = 8
app.conf.worker_timer_precision = 0.005


def sync(account: int, seconds: float = WORK) -> tuple[float, float]:
    started = time.time()
    time.sleep(seconds)
    return started, time.time()


tasks = {
    policy: app.task(sync, name=policy, base=LockedTask, on_contention=policy, lock_retry_delay=0.6)
    for policy in POLICIES
}


@contextmanager
def embedded_worker() -> Iterator[str]:
    os.environ.update(CELERY_BROKER_URL="memory://", CELERY_RESULT_BACKEND="cache+memory://")
    with start_worker(app, 8, "threads", "ERROR", perform_ping_check=False, shutdown_timeout=60):
        yield "one embedded worker, locks in memory"


@contextmanager
def two_workers(store: str) -> Iterator[str]:
    from harness.processes import Process, until
    from harness.servers import Redis, ZooKeeper

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dlock-demo-"))
        redis = stack.enter_context(Redis(folder))
        os.environ.update(CELERY_BROKER_URL=redis.url, CELERY_RESULT_BACKEND=redis.url)
        url = stack.enter_context(ZooKeeper(folder)).url if store == "zookeeper" else ""
        env = {"DEMO_STORE": url, "PYTHONPATH": Path(__file__).resolve().parent, "TMPDIR": folder}
        command = [sys.executable, "-m", "celery", "-A", "demo", "worker", "-c", "4", "-l", "INFO"]
        command += ["--without-mingle", "--without-gossip"]
        workers = [Process(name, [*command, "-n", name], folder, env) for name in ("one", "two")]
        for worker in workers:
            stack.enter_context(worker)
        until(lambda: all(" ready." in worker.logs() for worker in workers), 90, "workers are up")
        yield f"two worker processes, locks in {url or redis.url}"


def play() -> list[Call]:
    # The first call of each process pays for its connections, which would blur the picture.
    for result in [tasks["skip"].delay(-number, 0.1) for number in range(1, 17)]:
        result.get(60, interval=0.02)

    zero, sent = time.time(), []
    for due, account in SCHEDULE:
        time.sleep(max(zero + due - time.time(), 0))
        for policy, task in tasks.items():
            sent.append((policy, account, time.time() - zero, task.delay(account)))

    calls = []
    for policy, account, at, result in sent:
        try:
            started, ended = result.get(120, interval=0.02)
            calls.append(Call(policy, f"sync({account})", at, (started - zero, ended - zero)))
        except TaskSkipped:
            calls.append(Call(policy, f"sync({account})", at, None))
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["memory", "redis", "zookeeper"], default="memory")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the run in this file")
    options = parser.parse_args()

    with embedded_worker() if options.store == "memory" else two_workers(options.store) as setup:
        print(f"The same five calls under each policy: {setup}.\n", flush=True)
        # Collected in the middle of a call to redis-py 5, a result deadlocks it.
        gc.disable()
        calls = play()
        print(as_text(calls, POLICIES), flush=True)
        # A result that is collected after its Redis has gone spends minutes on reconnecting.
        gc.collect()
    if options.svg:
        options.svg.write_text(as_svg(calls, POLICIES), encoding="utf-8")


if __name__ == "__main__":
    main()
