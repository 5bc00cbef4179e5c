"""Gets work and news from other threads and processes to the consumer.

With an event loop, the consumer's connection may be used from that loop only, and a pipe wakes
it. Without one, a lock takes the loop's place.
"""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import finalize

from celery_dlock import internals
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.prefork import starts
from celery_dlock.prefork.starts import NOTE_SIZE


class Loop:
    def __init__(self, consumer: Any, on_start: Callable[[int], None]) -> None:
        self.lock = threading.RLock()
        self._on_start = on_start
        self.pipe = new_id()
        self._consumer = consumer
        self._jobs: deque[Callable[[], object]] = deque()
        self._is_turning = self._is_awake = self._is_closed = False
        self._launcher = ThreadPoolExecutor(1, "dlock-launcher")
        self._descriptor, starts.writers[self.pipe] = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        finalize(self, _close_pipe, self.pipe, self._descriptor).atexit = False
        starts.listeners[os.getpid(), self.pipe] = self
        if not consumer.hub and internals.forks(consumer.pool):
            threading.Thread(target=self._read_forever, name="dlock-starts", daemon=True).start()

    def attach(self, is_busy: Callable[[], bool]) -> None:
        """After each connect, because a lost connection resets the event loop."""
        if hub := self._consumer.hub:
            hub.add_reader(self._descriptor, self._run_jobs)
            self._is_turning = True
        else:
            internals.wake_often(self._consumer.connection, is_busy)

    def detach(self) -> None:
        """The event loop has stopped, perhaps for good, so nothing may wait for it."""
        with self.lock:
            self._is_turning = False
            self.read_starts()
            while self._jobs:
                self._run(self._jobs.popleft())

    def close(self) -> None:
        self._is_closed = True
        self._launcher.shutdown(wait=False, cancel_futures=True)
        self._wake()

    def run_soon(self, function: Callable[..., object], *args: object) -> None:
        """From any thread."""
        if self._is_turning:
            self._jobs.append(partial(function, *args))
            if not self._is_awake:
                self._wake()
        else:
            with self.lock:
                self._run(partial(function, *args))

    def launch(self, start: Callable[[], object]) -> None:
        """From within `run_soon`: hand a request to the pool, which without a loop can block."""
        consumer = self._consumer
        if consumer.hub:
            start()
        elif internals.is_solo(type(consumer.pool)):
            consumer.call_soon(start)
        else:
            self._launcher.submit(self._run, start)

    def on_start(self, launch: int) -> None:
        with self.lock:
            self._on_start(launch)

    def read_starts(self) -> None:
        with self.lock, suppress(BlockingIOError):
            notes = os.read(self._descriptor, NOTE_SIZE * 8192)
            for launch in filter(None, starts.launches_in(notes)):
                self._on_start(launch)
        # One of those notes may have been the call to wake up.
        if self._jobs and not self._is_awake:
            self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(starts.writers[self.pipe], bytes(NOTE_SIZE))

    def _run_jobs(self) -> None:
        self._is_awake = True
        try:
            self.read_starts()
            # Only those here now: the solo pool runs whole tasks in them.
            for _ in range(len(self._jobs)):
                with self.lock:
                    self._run(self._jobs.popleft())
        finally:
            self._is_awake = False
            if self._jobs:
                self._wake()

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            if self._is_turning and isinstance(error, self._consumer.connection_errors):
                raise
            logger.exception("Admitting a locked task failed.")

    def _read_forever(self) -> None:
        while not self._is_closed:
            select.select([self._descriptor], [], [])
            self.read_starts()


def _close_pipe(pipe: str, reader: int) -> None:
    os.close(starts.writers.pop(pipe))
    os.close(reader)
