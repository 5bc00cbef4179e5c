"""The waiters of one process, and their entries in the store's wait queues.

A waiter goes through three steps, and can leave at any of them:

1. *Unranked.* It has joined, and the sync thread is about to fetch its rank from the store.
2. *Queued.* It is in this process's list for its key, which is sorted by rank.
3. *Notified.* Its turn has come and `on_turn` was called. It tries to acquire the key, and then
   leaves, or joins again with the same rank.

Only the first two queued waiters for a key have an entry in the store. So the store's work grows
with the number of waiting processes and not of waiters, a dead process leaves only two entries
behind, and the second waiter is already in the store when the first gets its turn.
"""

import bisect
import heapq
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from time import monotonic, sleep
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import as_first, write_label
from celery_dlock.leases.waiter import Waiter
from celery_dlock.stores.base import QueueEntry, Store

ENTRIES_PER_KEY = 2
WAITERS_IN_LABEL = 10
# In seconds.
TURN_TIMEOUT = 0.5
RETRY_AFTER = 0.25
EXPIRY_MARGIN = 0.002

_by_rank = attrgetter("rank")


class _Stored(NamedTuple):
    """What we last sent to the store for an entry, and when to send it again."""

    label: str = ""
    resend_at: float = 0


@dataclass(eq=False)
class _KeyQueue:
    """This process's waiters for one key.

    Blocked threads have a queue apart from calls that need a slot. The threads may occupy all
    the slots, so they must keep their entries while those calls time out.
    """

    key: str
    needs_slot: bool
    unranked: dict[Waiter, None] = field(default_factory=dict)
    queued: list[Waiter] = field(default_factory=list)
    notified: dict[Waiter, float] = field(default_factory=dict)
    """With the time at which each one's turn times out."""
    stored: dict[str, _Stored] = field(default_factory=dict)
    """The entries that may be in the store, by rank."""
    sync_at: float | None = None

    def discard(self, waiter: Waiter) -> None:
        self.unranked.pop(waiter, None)
        self.notified.pop(waiter, None)
        index = bisect.bisect_left(self.queued, waiter.rank, key=_by_rank)
        if self.queued[index : index + 1] == [waiter]:
            del self.queued[index]

    def has_waiters(self) -> bool:
        return bool(self.unranked or self.queued or self.notified)

    def turn_ends_at(self) -> float:
        return min(self.notified.values(), default=float("inf"))


class WaitQueue:
    """`join` and `leave` only change memory. Background threads talk to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._inbox = new_id()
        self._changed = threading.Condition()
        self._queues: dict[tuple[str, bool], _KeyQueue] = {}
        self._queue_of_rank: dict[str, _KeyQueue] = {}
        self._to_sync: dict[_KeyQueue, None] = {}
        self._timers: list[tuple[float, int, _KeyQueue]] = []
        self._outages: dict[str, tuple[float, dict[_KeyQueue, None]]] = {}
        """For each shard that is down: since when, and the queues that wait for it."""
        self._serial = count()
        self._started = self._closed = False

    def join(self, waiter: Waiter) -> None:
        """Join at the end or, if the waiter already has a rank, where that puts it."""
        with self._changed:
            if not self._started:
                self._started = True
                self.run_in_thread("dlock-queue-sync", self.sync_next)
                self.run_in_thread("dlock-queue-listener", self.listen)
            name = (waiter.key, waiter.needs_slot)
            queue = self._queues.get(name) or self._queues.setdefault(name, _KeyQueue(*name))
            if waiter.rank:
                # Listed twice, it would get a second turn after it had left, and block the rest.
                queue.discard(waiter)
                bisect.insort_left(queue.queued, waiter, key=_by_rank)
            else:
                queue.unranked[waiter] = None
            self._sync_soon(queue, resend=waiter.rank)

    def leave(self, waiter: Waiter) -> None:
        with self._changed:
            if queue := self._queues.get((waiter.key, waiter.needs_slot)):
                queue.discard(waiter)
                self._sync_soon(queue)

    def has_waiters(self, key: str) -> bool:
        """Whether a waiter that needs a pool slot has joined for this key, and not left yet."""
        with self._changed:
            queue = self._queues.get((key, True))
            return bool(queue and queue.has_waiters())

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
            entries = [(queue.key, rank) for rank, queue in self._queue_of_rank.items()]
        for key, rank in entries:
            self._store.dequeue(key, rank)

    def run_in_thread(self, name: str, one_round: Callable[[], bool]) -> None:
        """Repeat a round until it returns False. Under gevent, the thread is a greenlet."""

        def repeat() -> None:
            while not self._closed and one_round():
                pass

        threading.Thread(target=repeat, name=name, daemon=True).start()

    def listen(self) -> bool:
        """Wait for the store to announce turns, and notify those waiters."""
        try:
            ranks = self._store.listen(self._inbox, self._store.lease / 4)
        except Exception as error:
            _log_if_unexpected(error)
            sleep(RETRY_AFTER)
            ranks = None
        with self._changed:
            ours = self._queue_of_rank
            # None means that announcements may have been missed, so we ask about every entry.
            entries = [(r, ours[r]) for r in (ours if ranks is None else ranks) if r in ours]
        for rank, queue in entries:
            if ranks is None or not self._notify(queue, rank):
                self._sync_soon(queue, resend=rank)
        return True

    def _notify(self, queue: _KeyQueue, rank: str) -> bool:
        """Give a waiter its turn, unless it is no longer first or an earlier turn has timed out."""
        with self._changed:
            is_first = queue.queued and queue.queued[0].rank == rank
            if not is_first or monotonic() > queue.turn_ends_at():
                return False
            waiter = queue.queued.pop(0)
            queue.notified[waiter] = monotonic() + TURN_TIMEOUT
            self._sync_by(queue, queue.turn_ends_at())
        waiter.on_turn()
        return True

    def _sync_soon(self, queue: _KeyQueue, resend: str = "") -> None:
        with self._changed:
            if resend in queue.stored:
                queue.stored[resend] = _Stored()
            self._to_sync[queue] = None
            self._changed.notify()

    def _sync_by(self, queue: _KeyQueue, time: float) -> None:
        if queue.sync_at is None or time < queue.sync_at:
            queue.sync_at = time
            heapq.heappush(self._timers, (time, next(self._serial), queue))
            if self._timers[0][2] is queue:
                self._changed.notify()

    def sync_next(self, block: bool = True) -> bool:
        """Sync one queue that has changed or is due. False if there is none."""
        if not (queue := self._next_to_sync(block)):
            return False
        shard, started = self._store.shard(queue.key), monotonic()
        with self._changed:
            for name, (_, queues) in self._outages.items():
                # A key can move to another shard, and only one thread may sync its queue.
                if name == shard or queue in queues:
                    queues[queue] = None
                    return True
        if not self._sync(queue):
            with self._changed:
                self._outages[shard] = (started, {queue: None})
            # In a thread of its own, so that the queues on other shards keep moving.
            self.run_in_thread("dlock-queue-retry", lambda: self._retry_shard(shard))
        return True

    def _next_to_sync(self, block: bool) -> _KeyQueue | None:
        with self._changed:
            while not self._closed:
                while self._timers and self._timers[0][0] <= monotonic():
                    time, _, queue = heapq.heappop(self._timers)
                    if queue.sync_at == time:
                        queue.sync_at = self._to_sync[queue] = None
                if self._to_sync:
                    queue = next(iter(self._to_sync))
                    del self._to_sync[queue]
                    return queue
                if not block:
                    break
                self._changed.wait(self._timers[0][0] - monotonic() if self._timers else None)
        return None

    def _retry_shard(self, shard: str) -> bool:
        """Try the queues of a failed shard in rotation, one each round. False once it is back."""
        sleep(RETRY_AFTER)
        with self._changed:
            since, queues = self._outages[shard]
            queue = next(iter(queues))
            queues[queue] = queues.pop(queue)
        if self._sync(queue):
            with self._changed:
                for queue in self._outages.pop(shard)[1]:
                    self._sync_soon(queue)
            return False
        if monotonic() - since > self._store.lease:
            # No thread may block for ever. Woken, it tries to acquire and gets StoreUnavailable.
            with self._changed:
                blocked = [w for q in queues if not q.needs_slot for w in (*q.unranked, *q.queued)]
            for waiter in blocked:
                waiter.on_turn()
        return True

    def _sync(self, queue: _KeyQueue) -> bool:
        """Make the store's entries match the queue. False if that failed."""
        try:
            self._give_ranks(queue)
            self._update_entries(queue)
        except Exception as error:
            _log_if_unexpected(error)
            return False
        return True

    def _give_ranks(self, queue: _KeyQueue) -> None:
        with self._changed:
            newcomers = list(queue.unranked)
        ticket = self._store.ticket(queue.key) if newcomers else 0
        with self._changed:
            for waiter in newcomers:
                if waiter in queue.unranked:
                    del queue.unranked[waiter]
                    waiter.rank = f"{ticket:016x}{next(self._serial):012x}{new_id()}"
                    bisect.insort(queue.queued, waiter, key=_by_rank)

    def _update_entries(self, queue: _KeyQueue) -> None:
        with self._changed:
            # If a notified waiter finds no free slot, neither would those behind it. All their
            # entries are removed until it has tried, so that other workers can take the key.
            timed_out = monotonic() >= queue.turn_ends_at()
            front = [] if timed_out else queue.queued[:ENTRIES_PER_KEY]
            wanted = set() if timed_out else {w.rank for w in (*front, *queue.notified)}
            entries = [self._entry_of(queue, waiter) for waiter in front]
            unwanted = [rank for rank in queue.stored if rank not in wanted]
        for entry in entries:
            self._enqueue(queue, entry)
        for rank in unwanted:
            self._store.dequeue(queue.key, rank)
            with self._changed:
                del queue.stored[rank], self._queue_of_rank[rank]
        with self._changed:
            times = [queue.stored[entry.rank].resend_at for entry in entries]
            if queue.notified and not timed_out:
                times.append(queue.turn_ends_at())
            if times:
                self._sync_by(queue, min(times))
            name = (queue.key, queue.needs_slot)
            if not queue.has_waiters() and not queue.stored and self._queues.get(name) is queue:
                del self._queues[name]

    def _entry_of(self, queue: _KeyQueue, waiter: Waiter) -> QueueEntry:
        label = write_label(waiter.task, waiter.task_id)
        if waiter is queue.queued[0]:
            first = [(other.task, other.task_id) for other in queue.queued[:WAITERS_IN_LABEL]]
            label = as_first(label, len(queue.queued), first)
        return QueueEntry(queue.key, waiter.rank, waiter.limit, label, self._inbox)

    def _enqueue(self, queue: _KeyQueue, entry: QueueEntry) -> None:
        """Write or renew an entry if that is due, and notify its waiter if it is its turn."""
        rank = entry.rank
        with self._changed:
            # Registered first, because the listener may hear of the turn before we get the reply.
            self._queue_of_rank[rank] = queue
            label, resend_at = queue.stored.setdefault(rank, _Stored())
            is_notified = any(waiter.rank == rank for waiter in queue.notified)
            if is_notified or (label == entry.label and monotonic() < resend_at):
                return
            sent = queue.stored[rank] = _Stored(entry.label, monotonic() + RETRY_AFTER)
        if not (delay := self._store.enqueue(entry)):
            self._notify(queue, rank)
            return
        with self._changed:
            # If a resend was asked for meanwhile, this reply is out of date.
            if queue.stored[rank] is sent:
                # Nobody announces that a lease has run out, so we ask again just after it could.
                delay = min(delay + EXPIRY_MARGIN, self._store.lease / 3)
                queue.stored[rank] = _Stored(entry.label, monotonic() + delay)


def _log_if_unexpected(error: Exception) -> None:
    if not isinstance(error, StoreUnavailable):
        logger.error("The lock wait queue failed, and carries on.", exc_info=error)
