"""Gives the library a virtual clock, threads and ids, by replacing the names that it imported."""

import math
import queue
import random
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import celery
from greenlet import getcurrent

from celery_dlock.compat import tasks, threads
from celery_dlock.config import runtime
from celery_dlock.features import revocation
from celery_dlock.features.unique import send
from celery_dlock.leases import events, ids
from celery_dlock.prefork import starts
from simulator.scheduler import TICK

EPOCH = 1_700_000_000
REAL = {
    "monotonic": time.monotonic,
    "time": time.time,
    "time_ns": time.time_ns,
    "sleep": time.sleep,
    "random": random,
    "threading": threading,
    "SimpleQueue": queue.SimpleQueue,
    "Job": threads.Job,
    "uuid": celery.uuid,
    "new_id": ids.new_id,
    "logger": events.logger,
    "runtime_of": runtime.runtime_of,
    "report_start": starts.report_start,
    "publishes_as_given": tasks.publishes_as_given,
    "registered_tasks": tasks.registered_tasks,
    "_background": revocation._background,
    "_avoid_until": send._avoid_until,
}


@cache
def _uses():
    modules = [vars(m) for name, m in sys.modules.items() if name.startswith("celery_dlock.")]
    return [(names, n) for names in modules for n, real in REAL.items() if names.get(n) is real]


@contextmanager
def installed(world):
    def sleep(seconds):
        world.observer.on_blocking()
        world.sleep(seconds + TICK)

    def thread(group=None, target=None, name="", args=(), daemon=True):
        return SimpleNamespace(start=lambda: world.spawn(world.process, target, *args))

    calls, others = count(1), count(1)
    virtual = {
        "monotonic": lambda: world.now,
        "time": lambda: EPOCH + world.now,
        "time_ns": lambda: int((EPOCH + world.now) * 1e9),
        "sleep": sleep,
        "random": world.random,
        "threading": SimpleNamespace(
            Thread=thread,
            Event=partial(Event, world),
            Condition=partial(Condition, world),
            get_ident=threading.get_ident,
            TIMEOUT_MAX=threading.TIMEOUT_MAX,
        ),
        "SimpleQueue": partial(Queue, world),
        "Job": partial(Job, world),
        "uuid": lambda: f"call{next(calls)}",
        "new_id": lambda: f"{next(others):04x}",
        "logger": Logger(world),
        "runtime_of": lambda app: world.process.runtime,
        "report_start": lambda pipe, number: world.process.on_start(number),
        "publishes_as_given": lambda app, publish: True,
        # The app also has those that earlier schedules have drawn.
        "registered_tasks": lambda app: {task.name: task for task in world.tasks},
        "_background": PerProcess(world, "revokes"),
        "_avoid_until": {},
    }
    for names, name in _uses():
        names[name] = virtual[name]
    try:
        yield
    finally:
        for names, name in _uses():
            names[name] = REAL[name]


class PerProcess:
    """A module's global, of which each simulated process has its own."""

    def __init__(self, world, attribute):
        self._world, self._attribute = world, attribute

    def __getattr__(self, name):
        return getattr(getattr(self._world.process, self._attribute), name)


class Condition:
    """It needs no lock, because a thread runs until it blocks. One thread waits at a time."""

    _waiter = None

    def __init__(self, world):
        self._world = world

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        pass

    def wait(self, timeout=None):
        self._world.observer.on_blocking()
        self._waiter = getcurrent()
        self._world.block(math.inf if timeout is None else max(timeout, 0) + TICK)
        self._waiter = None

    def notify(self):
        if waiter := self._waiter:
            self._waiter = None
            self._world.wake(waiter)


class Event(Condition):
    _is_set = False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self.notify()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        if not self._is_set:
            super().wait(timeout)
        return self._is_set


class Queue(Condition):
    def __init__(self, world):
        super().__init__(world)
        self._items = deque()

    def put(self, item):
        self._items.append(item)
        self.notify()

    def get(self, timeout):
        if not self._items:
            self.wait(timeout)
        if not self._items:
            raise queue.Empty
        return self._items.popleft()


class Job:
    """Bodies check their own locks, so no watchdog runs. Nor does the sweeper."""

    _is_stopped = False

    def __init__(self, world, name, one_round, pause, native=True):
        self._world, self._name, self._one_round, self._pause = world, name, one_round, pause
        self._woken = Event(world)
        self.wake = self._woken.set

    def start(self):
        if self._name not in ("watchdog", "sweeper"):
            self._world.spawn(self._world.process, self._run)

    def stop(self):
        self._is_stopped = True

    def _run(self):
        while not self._is_stopped:
            self._woken.wait(self._pause())
            self._woken.clear()
            if not self._is_stopped:
                self._one_round()


class Logger:
    """An error that the library logs and survives fails the schedule all the same."""

    def __init__(self, world):
        self._world = world

    def isEnabledFor(self, level):
        return False

    def info(self, *args, **kwargs):
        pass

    debug = warning = log = info

    def error(self, message, *args, exc_info=None):
        self._world.fail("no error", f"{message % args} {exc_info or sys.exc_info()[1]!r}")

    exception = error
