"""Runs on the consumer's thread what other threads and the pool's processes report.

With an event loop, the consumer's connection may be used from that loop only, and a pipe wakes
it. Without one, the work runs in the reporting thread, under a lock.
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

from celery_dlock.compat.worker import forks, is_solo, wake_often
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.prefork import starts


class Loop:
    def __init__(self, consumer: Any, on_start: Callable[[int], None]) -> None:
        self.lock = threading.RLock()
        self._on_start = on_start
        self.pipe = new_id()
        self._consumer = consumer
        self._jobs: deque[Callable[[], object]] = deque()
        self._has_event_loop = self._is_awake = self._is_closed = False
        self._dispatcher = ThreadPoolExecutor(1, "dlock-dispatcher")
        self._descriptor, starts.writers[self.pipe] = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        finalize(self, _close_pipe, self.pipe, self._descriptor).atexit = False
        starts.listeners[os.getpid(), self.pipe] = on_start
        if not consumer.hub and forks(consumer.pool):
            threading.Thread(target=self._read_forever, name="dlock-starts", daemon=True).start()

    def attach(self, is_busy: Callable[[], bool]) -> None:
        """After each connect, because a lost connection resets the event loop."""
        if hub := self._consumer.hub:
            hub.add_reader(self._descriptor, self._run_jobs)
            self._has_event_loop = True
        else:
            wake_often(self._consumer.connection, is_busy)

    def detach(self) -> None:
        """The event loop has stopped, perhaps for good, so nothing may wait for it."""
        with self.lock:
            self._has_event_loop = False
            self.read_starts()
            while self._jobs:
                self._run(self._jobs.popleft())

    def close(self) -> None:
        self._is_closed = True
        self._dispatcher.shutdown(wait=False, cancel_futures=True)
        self._wake()

    def run_soon(self, function: Callable[..., object], *args: object) -> None:
        """From any thread."""
        if self._has_event_loop:
            self._jobs.append(partial(function, *args))
            if not self._is_awake:
                self._wake()
        else:
            with self.lock:
                self._run(partial(function, *args))

    def hand_over(self, start: Callable[[], object]) -> None:
        """From within `run_soon`: give the pool a request. Without an event loop, that blocks."""
        consumer = self._consumer
        if consumer.hub:
            start()
        elif is_solo(type(consumer.pool)):
            consumer.call_soon(start)
        else:
            self._dispatcher.submit(self._run, start)

    def read_starts(self) -> None:
        with self.lock, suppress(BlockingIOError):
            notes = os.read(self._descriptor, starts.NOTE.size * 8192)
            for (number,) in starts.NOTE.iter_unpack(notes):
                if number:
                    self._on_start(number)
        # That read may have swallowed the note that was to wake the event loop.
        if self._jobs and not self._is_awake:
            self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(starts.writers[self.pipe], starts.NOTE.pack(0))

    def _run_jobs(self) -> None:
        self._is_awake = True
        try:
            self.read_starts()
            # Jobs that are added meanwhile must wait, because on solo a job runs a whole task.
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
            if self._has_event_loop and isinstance(error, self._consumer.connection_errors):
                raise
            logger.exception("Admitting a locked task failed.")

    def _read_forever(self) -> None:
        while not self._is_closed:
            select.select([self._descriptor], [], [])
            self.read_starts()


def _close_pipe(pipe: str, reader: int) -> None:
    os.close(starts.writers.pop(pipe))
    os.close(reader)
