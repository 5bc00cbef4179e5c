"""Sends a seeded mix of calls, as fast as the workers finish them and no faster than a rate."""

import json
import threading
import time
from contextlib import contextmanager

import psutil
from celery import signals

from harness.processes import until

KEYS, HOT_KEYS = 1000, 10
HOT_CALLS, LONG_CALLS = 0.1, 0.001
WINDOW = 150
ENDINGS = ("skipped", "failed", "child died")
MIX = {"wait": 45, "skip": 25, "retry": 22, "unique_wait": 6, "unique_skip": 2}
EARLY_TASKS, EARLY_CALLS, BURST = ("early_wait", "early_skip"), 0.25, 30
"""Tasks that are acknowledged early, their share of the calls, and how many make a burst."""


class Traffic:
    def __init__(self, app, history, path, random, rate):
        self.runs = 0
        self.open = set()
        """The ids of calls that have not ended yet."""
        self.error = None
        self._app, self._history, self._random, self._rate = app, history, random, rate
        self._lines, self._partial = open(path), ""  # noqa: SIM115
        self._seen = set()
        self._early_runs = {}
        """The process of each early-acknowledged call that is running."""
        self._sending, self._reading = threading.RLock(), threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._send_forever, daemon=True)

    def start(self):
        self._thread.start()

    def stop(self):
        self._stopped.set()
        if self._thread.ident:
            self._thread.join()

    def close(self):
        self.stop()
        self._lines.close()

    @contextmanager
    def paused(self):
        with self._sending:
            yield

    def _send_forever(self):
        due = time.monotonic()
        try:
            while not self._stopped.wait(max(due - time.monotonic(), 0)):
                due = max(due + 1 / self._rate, time.monotonic() - 1)
                if len(self.follow()) < WINDOW:
                    is_early = self._random.random() < EARLY_CALLS
                    self.send_early() if is_early else self.send_any()
        except Exception as error:
            self.error = error

    def _any_key(self):
        is_hot = self._random.random() < HOT_CALLS
        return f"key{self._random.randrange(HOT_KEYS if is_hot else KEYS)}"

    def send_early(self, calls=1):
        with self._sending:
            for _ in range(calls):
                self.send(self._random.choice(EARLY_TASKS), self._any_key())

    def send_any(self):
        """A call that is acknowledged late."""
        random = self._random
        with self._sending:
            (task,) = random.choices(list(MIX), list(MIX.values()))
            if task.startswith("unique"):
                return self.send(task, f"key{random.randrange(HOT_KEYS)}")
            key = self._any_key()
            if random.random() < LONG_CALLS:
                return self.send(task, key, seconds=random.uniform(0.2, 1.5) * self.lease)
            return self.send(task, key, retries=random.choice([0] * 8 + [1, 2]))

    @property
    def lease(self):
        return self._app.conf.dlock_lease

    def send(self, task, key, **script):
        with self._sending:
            at = time.monotonic()
            id = self._app.tasks[task].delay(key, **script).id
            self._history.note("sent", at, id=id, task=task, key=key)
            with self._reading:
                if id not in self._seen:
                    self.open.add(id)
        return id

    @contextmanager
    def copied(self):
        """Gives a function that publishes again, unchanged, what this block has sent so far."""
        messages = []

        def keep(body, headers, properties, routing_key, **_):
            messages.append((body, headers, properties, routing_key))

        def publish():
            with self._app.producer_or_acquire() as producer:
                for body, headers, properties, queue in messages:
                    producer.publish(body, queue, headers=headers, **properties)

        with self._sending:
            signals.before_task_publish.connect(keep)
            try:
                yield publish
            finally:
                signals.before_task_publish.disconnect(keep)

    def follow(self):
        """Catch up with the history, and tell which calls are open."""
        with self._reading:
            *lines, self._partial = (self._partial + self._lines.read()).split("\n")
            for note in map(json.loads, lines):
                self.runs += note["what"] == "start"
                if note["what"] == "acquired" and note["task"] in EARLY_TASKS:
                    self._early_runs[note["id"]] = note["pid"]
                if note["what"] in ENDINGS or note.get("outcome") == "done":
                    self._end(note["id"])
            for id, pid in list(self._early_runs.items()):
                if _is_dead(pid):
                    self._end(id)
            return self.open

    def _end(self, id):
        self._seen.add(id)
        self.open.discard(id)
        self._early_runs.pop(id, None)

    def wait_for(self, ids=None, timeout=60):
        """Until these calls, or all, have ended. The checker counts those that never do."""
        give_up = time.monotonic() + timeout

        def have_ended():
            still_open = self.follow()
            return not (still_open & set(ids) if ids else still_open) or time.monotonic() > give_up

        until(have_ended, 2 * timeout)


def _is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
