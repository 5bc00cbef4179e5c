"""One soak on one store: set up, send and inflict, drain, and hand the history to the checker."""

import os
import signal
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from itertools import islice
from random import Random

import psutil

from celery_dlock.config import runtime
from soak import history as histories
from soak.app import create_app
from soak.checker import check
from soak.faults import STORES
from soak.leftovers import leftovers
from soak.traffic import Traffic
from soak.workers import Worker

POOLS = {"mortal": "prefork", "prefork": "prefork", "threads": "threads"}


def soak(
    store, folder, broker_url, *, runs, faults, seed=1, lease=4, rate=200, broken=False, say=print
):
    """`faults` is how many to draw from the store's deck, or a list of their names."""
    path, name = folder / "history.jsonl", f"soak{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        group = stack.enter_context(STORES[store].servers(folder))
        history = stack.enter_context(closing(histories.History(path)))
        conf = {"broker_url": broker_url, "task_default_queue": name, "dlock_prefix": name}
        conf |= {"dlock_url": group.url, "dlock_options": group.options, "dlock_lease": lease}
        workers = [
            stack.enter_context(closing(Worker(*each, folder, path, conf, group, broken))).launch()
            for each in POOLS.items()
        ]
        for worker in workers:
            worker.ready()
        app = stack.enter_context(create_app(conf, history))
        stack.callback(runtime.close, app)
        traffic = stack.enter_context(closing(Traffic(app, history, path, Random(seed), rate)))
        nemesis = STORES[store](group, workers, traffic, history, Random(seed))
        schedule = list(islice(nemesis.schedule(), faults)) if isinstance(faults, int) else faults

        with closing(_Gauge(workers[1:], history)):
            traffic.start()
            inflicted = 0
            while inflicted < len(schedule) or traffic.runs < runs:
                if traffic.error:
                    raise traffic.error
                time.sleep(lease / 8)
                if inflicted < len(schedule):
                    fault, inflicted = schedule[inflicted], inflicted + 1
                    say(f"{store}: {traffic.runs} runs, fault {inflicted}: {fault}")
                    nemesis.inflict(fault)
                for worker in workers:
                    assert worker.status == "running", f"{worker.name} ended:\n{worker.logs()}"
        traffic.stop()
        traffic.wait_for()

        left = leftovers(group, name, patience=30)
        survivors = [p.pid for worker in workers for p in (worker, *worker.children())]
        history.note("closing", leftovers=left, survivors=survivors)
        # Ended one by one, the last would be handed what the first had yet to acknowledge.
        for process in survivors:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGSTOP)
    return check(histories.read(path))


class _Gauge:
    """Notes the workers' use of memory, threads and descriptors once a second."""

    def __init__(self, workers, history):
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=(workers, history))
        self._thread.start()

    def _sample(self, workers, history):
        while not self._closed.wait(1):
            for worker in workers:
                with suppress(psutil.Error):
                    history.note("usage", of=worker.usage())

    def close(self):
        self._closed.set()
        self._thread.join()
