"""Bounds how long ago the leader of an ensemble last heard of a session.

The leader counts a session's timeout from when it last heard of it, and a request through a
follower does not tell it: the follower names its active sessions when it is pinged, twice a tick.
If the follower dies, the leader never hears of the requests since the last ping.
"""

import threading
from collections import deque
from contextlib import suppress
from time import monotonic

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.zookeeper.session import Conflict, Session
from celery_dlock.stores.zookeeper.tree import Tree

# Shares of the session timeout.
BEAT_EVERY = 1 / 32
LONGEST_GAP = 1 / 24


def ping_interval(timeout: float) -> float:
    """Half a tick. Clients are not told the tick, so this allows 3 s or a sixth of the timeout."""
    # A server grants no timeout under two ticks.
    return min(max(timeout / 12, 1.5), timeout / 4)


class Heartbeat:
    def __init__(self, session: Session, tree: Tree) -> None:
        self._session, self._tree = session, tree
        self._contacts: deque[tuple[float, float]] = deque(maxlen=64)
        """When recent requests were sent, and when they were answered."""
        self._beating = threading.Lock()

    @property
    def lag(self) -> float:
        """How long before a confirmed request the leader may have last heard of the session."""
        timeout = self._session.timeout
        return ping_interval(timeout) + timeout * LONGEST_GAP if self._beating.locked() else 0

    def start(self) -> None:
        """For an ensemble only. kazoo's own pings are a third of the timeout apart."""
        if self._beating.acquire(blocking=False):
            threading.Thread(target=self._beat_forever, name="dlock-heartbeat", daemon=True).start()

    def _beat_forever(self) -> None:
        while not self._session.closed.wait(self._session.timeout * BEAT_EVERY):
            with suppress(StoreUnavailable):
                self._session.run(self._beat)

    def _beat(self) -> None:
        sent = monotonic()
        self._session.wait(self._session.client.sync_async(self._tree.root))
        self._contacts.append((sent, monotonic()))

    def confirm(self, asked: float, written: float, generation: int) -> None:
        """Return once the leader is known to have heard of the session since `lag` before `asked`.

        A write that was sent at or after `written`, in this `generation`, has been answered.
        """
        if not self._beating.locked():
            return
        session, contacts = self._session, self._contacts.copy()
        interval = ping_interval(session.timeout)
        # The answer to a ping went to the leader between such a contact and the write.
        reported = (sent for sent, answered in reversed(contacts) if answered <= written - interval)
        if max(next(reported, 0), session.connected_at) < asked - self.lag:
            # This process was paused, or the server stalled: let the write itself be reported.
            session.pause(interval)
            self._tree.touch()
        elif not contacts or written - contacts[-1][0] > session.timeout * BEAT_EVERY / 4:
            # In a busy process, the beats may be late.
            self._contacts.append((written, monotonic()))
        if generation != session.generation:
            raise Conflict
