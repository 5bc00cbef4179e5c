"""A server at its limit of connections refuses new ones, and answers on those that are open."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from celery_dlock.compat import threads
from celery_dlock.stores.redis.errors import is_from_connecting
from celery_dlock.stores.redis.server import Server

QUEUE_FOR = 1.0


class ConnectionLimit:
    """Notices such a server, and has callers use it one at a time for a while.

    They go in the order of arrival, or busy threads could keep a renewal waiting for ever.
    """

    def __init__(self, alive_for: float) -> None:
        """A server counts as alive for `alive_for` seconds after an answer."""
        self.answered: dict[Server, float] = {}
        self.reached: dict[Server, float] = {}
        self._alive_for = alive_for
        self._domain = threads.socket_domain()
        self._queues: defaultdict[tuple[Server, int], list[threading.Lock]] = defaultdict(list)

    def notice(self, server: Server, error: Exception) -> bool:
        """Tell whether the limit explains an error. Under TLS, the refusal has no message."""
        now, answered = monotonic(), self.answered.get(server)
        if answered and now < answered + self._alive_for and is_from_connecting(error):
            self.reached[server] = now
            return True
        self.answered.pop(server, None)
        self.reached.pop(server, None)
        return False

    @contextmanager
    def turn(self, server: Server, give_up: float) -> Iterator[None]:
        if monotonic() > self.reached.get(server, -QUEUE_FOR) + QUEUE_FOR:
            self.reached.pop(server, None)
            yield
            return
        queue, ours = self._queues[server, self._domain()], threading.Lock()
        ours.acquire()
        try:
            queue.append(ours)
            if queue[0] is not ours:
                ours.acquire(timeout=max(give_up - monotonic(), 0))
            yield
        finally:
            with suppress(ValueError, IndexError, RuntimeError):
                queue.remove(ours)
                queue[0].release()
