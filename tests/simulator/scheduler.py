"""A virtual clock, and threads that run one at a time in an order that the seed decides."""

import math
from collections import Counter
from contextlib import suppress
from contextvars import Context
from heapq import heappop, heappush
from itertools import count
from random import Random

from greenlet import getcurrent, greenlet

START = 1000.0
# Added to every timeout, so that rounding never wakes a thread just before its time.
TICK = 1e-6


class Process:
    is_alive = True

    def __init__(self, name):
        self.name = name

    def __str__(self):
        return self.name


class Unwind(BaseException):
    """Ends a thread that is still blocked when its schedule is over."""


class Thread(greenlet):
    """Is used again once its function has ended, because a new greenlet is slow to start."""

    idle = []  # noqa: RUF012
    wakeups = 0
    """Tells the wake-up that it waits for from one that is out of date."""

    def assign(self, process, function, args):
        self.process, self.job = process, (function, args)
        self.gr_context = Context()
        self.delivery = self.task_id = None
        """The message that it is tracing, and the task id of the body that it runs."""
        self.slot = None
        """The pool slot that it occupies, unless it is in a task's body."""

    def run(self):
        while True:
            function, args = self.job
            with suppress(Unwind):
                function(*args)
            self.job = None
            self.idle.append(self)
            self.parent.switch()

    def resume(self, wakeups):
        if wakeups == self.wakeups:
            self.wakeups += 1
            self.switch()


class Scheduler:
    def __init__(self, seed):
        self.random = Random(seed)
        self.now = START
        self.process = self.outside = Process("")
        """The one whose code is running. `outside` has all that never crashes."""
        self.trace = []
        self.reached = Counter()
        self.failure = None
        self._is_over = False
        self._due = []
        self._order = count()
        self._threads = {}

    def note(self, text, *values):
        """Add a line to the trace. It is formatted only if somebody reads it."""
        self.trace.append((self.now, self.process, text, values))

    def fail(self, promise, text):
        if not self._is_over:
            self.note("BROKEN: {}: {}", promise, text)
            self.failure = (promise, text)
            self.stop()

    def stop(self):
        self._is_over = True

    def call_later(self, delay, process, function, *args):
        """For a function that does not block. It is not called if the process has died."""
        heappush(self._due, (self.now + delay, next(self._order), process, function, args))

    def spawn(self, process, function, *args, delay=0.0):
        self.call_later(delay, process, self._start, function, args)

    def _start(self, function, args):
        thread = Thread.idle.pop() if Thread.idle else Thread()
        thread.assign(self.process, function, args)
        self._threads[thread] = None
        thread.switch()

    def sleep(self, seconds):
        until = self.now + seconds
        is_next = self._due and until < self._due[0][0]
        if is_next and self.process.is_alive and not self._is_over:
            self.now = until
        else:
            self.block(seconds)

    def block(self, timeout=math.inf):
        """Let others run, until the timeout or a `wake`."""
        if self._is_over and not self._threads:
            raise Unwind
        thread = getcurrent()
        if timeout < math.inf:
            self.call_later(timeout, thread.process, thread.resume, thread.wakeups)
        thread.parent.switch()

    def wake(self, thread):
        delay = self.random.random() * 0.0002
        self.call_later(delay, thread.process, thread.resume, thread.wakeups)

    def run(self):
        due = self._due
        while not self._is_over:
            self.now, _, process, function, args = heappop(due)
            if process.is_alive:
                self.process = process
                function(*args)

    def close(self):
        """Unwind the threads that are left. What they do meanwhile is no part of the schedule."""
        self.stop()
        trace, reached, threads = self.trace, self.reached, self._threads
        self.trace, self.reached, self._threads = [], Counter(), {}
        for thread in threads:
            if thread and thread.job:
                self.process = thread.process
                thread.throw(Unwind)
        self.trace, self.reached = trace, reached
        self._due.clear()

    def lines(self):
        return [
            f"{now - START:9.4f}  {process!s:9} {text.format(*values)}"
            for now, process, text, values in self.trace
        ]
