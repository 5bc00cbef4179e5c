"""The waiters of one process.

Each has a rank, but only the first two for a key stand in the store. So the store's work grows
with the processes that wait and not with the waiters, a dead process leaves two places behind,
and the next waiter already stands when the one before it is called.
"""

import bisect
import heapq
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from time import monotonic, sleep
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.events import logger
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import as_first, write_label
from celery_dlock.stores.base import QueueEntry, Store

STANDING = 2
NAMED = 10
PASS_OVER_AFTER = 0.5
OUTAGE_PAUSE = 0.25
PAST_DEADLINE = 0.002

_SENIORITY = re.compile("[0-9a-f]{28}")
_by_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Waiter:
    key: str
    limit: int
    on_turn: Callable[[], None]
    """Called in another thread. The waiter then bids with its rank, and leaves or joins again."""
    task: str = ""
    task_id: str = ""
    rank: str = ""
    needs_slot: bool = False
    """Such waiters are passed over apart from the others, who may be blocking those slots."""


def rank_like(rank: str) -> str:
    """A rank of the same seniority, which a copy of the same message will not share."""
    seniority = _SENIORITY.match(rank)
    return seniority[0] + new_id() if seniority else ""


class _Standing(NamedTuple):
    """A place in the store: its label, and when to ask about it again."""

    label: str
    ask_at: float


_ASK_NOW = _Standing("", 0)


@dataclass(eq=False)
class _Lane:
    """This process's waiters for one key."""

    key: str
    needs_slot: bool
    unranked: dict[Waiter, None] = field(default_factory=dict)
    queue: list[Waiter] = field(default_factory=list)
    called: dict[Waiter, float] = field(default_factory=dict)
    standing: dict[str, _Standing] = field(default_factory=dict)
    alarm: float | None = None

    def stalls_at(self) -> float:
        return min(self.called.values(), default=float("inf")) + PASS_OVER_AFTER


class WaitQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._inbox = new_id()
        self._lanes: dict[tuple[str, bool], _Lane] = {}
        self._lane_of_rank: dict[str, _Lane] = {}
        self._changed = threading.Condition()
        self._dirty: dict[_Lane, None] = {}
        self._alarms: list[tuple[float, int, _Lane]] = []
        self._cut_off: dict[str, dict[_Lane, None]] = {}
        """The lanes of each shard that is down, which a thread of their own tries again."""
        self._serial = count()
        self._started = self._closed = False

    def join(self, waiter: Waiter) -> None:
        """Join at the end, or where the rank that the waiter brings along puts it."""
        with self._changed:
            if not self._started:
                self._started = True
                threading.Thread(target=self._usher, name="dlock-usher", daemon=True).start()
                threading.Thread(target=self._listen, name="dlock-listener", daemon=True).start()
            name = (waiter.key, waiter.needs_slot)
            lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane(*name))
            lane.called.pop(waiter, None)
            if waiter.rank:
                index = bisect.bisect_left(lane.queue, waiter.rank, key=_by_rank)
                # A second entry would be called after the waiter had gone, and stall the lane.
                if lane.queue[index : index + 1] != [waiter]:
                    lane.queue.insert(index, waiter)
                self._ask_again(lane, waiter.rank)
            else:
                lane.unranked[waiter] = None
            self._touch(lane)

    def leave(self, waiter: Waiter) -> None:
        with self._changed:
            if lane := self._lanes.get((waiter.key, waiter.needs_slot)):
                lane.unranked.pop(waiter, None)
                lane.called.pop(waiter, None)
                index = bisect.bisect_left(lane.queue, waiter.rank, key=_by_rank)
                if lane.queue[index : index + 1] == [waiter]:
                    del lane.queue[index]
                self._touch(lane)

    def has_waiters(self, key: str) -> bool:
        """Whether a waiter that needs a pool slot has joined for this key, and not left yet."""
        with self._changed:
            lane = self._lanes.get((key, True))
            return bool(lane and (lane.unranked or lane.queue or lane.called))

    def last(self, key: str) -> Waiter | None:
        """Of the ranked waiters for a key that need a slot, the one whose turn comes last."""
        with self._changed:
            lane = self._lanes.get((key, True))
            return lane.queue[-1] if lane and lane.queue else None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
            places = [(lane.key, rank) for rank, lane in self._lane_of_rank.items()]
        for key, rank in places:
            self._store.dequeue(key, rank)

    def _touch(self, lane: _Lane) -> None:
        self._dirty[lane] = None
        self._changed.notify()

    @staticmethod
    def _ask_again(lane: _Lane, rank: str) -> None:
        if rank in lane.standing:
            lane.standing[rank] = _ASK_NOW

    def _listen(self) -> None:
        while not self._closed:
            try:
                ranks = self._store.listen(self._inbox, self._store.lease / 4)
            except Exception as error:
                self._pause(error)
                ranks = None
            with self._changed:
                lanes = self._lane_of_rank
                woken = [(r, lanes[r]) for r in (lanes if ranks is None else ranks) if r in lanes]
            for rank, lane in woken:
                if ranks is None or not self._call(lane, rank):
                    with self._changed:
                        self._ask_again(lane, rank)
                        self._touch(lane)

    def _call(self, lane: _Lane, rank: str) -> bool:
        with self._changed:
            if not lane.queue or lane.queue[0].rank != rank or monotonic() > lane.stalls_at():
                return False
            waiter = lane.queue.pop(0)
            lane.called[waiter] = monotonic()
            self._set_alarm(lane, lane.stalls_at())
        waiter.on_turn()
        return True

    def _usher(self) -> None:
        while lane := self._next_lane():
            shard, started = self._store.shard(lane.key), monotonic()
            with self._changed:
                known = [s for s, lanes in self._cut_off.items() if s == shard or lane in lanes]
                if known:
                    self._cut_off[known[0]][lane] = None
                    continue
            if error := self._serve(lane):
                with self._changed:
                    self._cut_off[shard] = {lane: None}
                args = (shard, error, started)
                threading.Thread(None, self._wait_out, "dlock-outage", args, daemon=True).start()

    def _serve(self, lane: _Lane) -> Exception | None:
        try:
            self._rank(lane)
            self._update_places(lane)
        except Exception as error:
            return error
        return None

    def _wait_out(self, shard: str, error: Exception | None, since: float) -> None:
        """Apart from the usher, so that the lines on the other shards keep moving."""
        lanes = self._cut_off[shard]
        while error and not self._closed:
            self._pause(error)
            with self._changed:
                lane = next(iter(lanes))
                lanes[lane] = lanes.pop(lane)
            if (error := self._serve(lane)) and monotonic() - since > self._store.lease:
                self._share_outage(lanes)
        with self._changed:
            for lane in self._cut_off.pop(shard):
                self._touch(lane)

    def _share_outage(self, lanes: Iterable[_Lane]) -> None:
        """A thread must not block for ever. Its own bid will raise, if the outage goes on."""
        with self._changed:
            blocking = [lane for lane in lanes if not lane.needs_slot]
            waiters = [waiter for lane in blocking for waiter in (*lane.unranked, *lane.queue)]
        for waiter in waiters:
            waiter.on_turn()

    def _pause(self, error: Exception) -> None:
        if not isinstance(error, StoreUnavailable):
            logger.exception("The lock's line failed, and carries on.")
        sleep(OUTAGE_PAUSE)

    def _next_lane(self) -> _Lane | None:
        with self._changed:
            while not self._closed:
                while self._alarms and self._alarms[0][0] <= monotonic():
                    time, _, lane = heapq.heappop(self._alarms)
                    if lane.alarm == time:
                        lane.alarm = self._dirty[lane] = None
                if self._dirty:
                    lane = next(iter(self._dirty))
                    del self._dirty[lane]
                    return lane
                self._changed.wait(self._alarms[0][0] - monotonic() if self._alarms else None)
        return None

    def _set_alarm(self, lane: _Lane, time: float) -> None:
        if lane.alarm is None or time < lane.alarm:
            lane.alarm = time
            heapq.heappush(self._alarms, (time, next(self._serial), lane))
            if self._alarms[0][2] is lane:
                self._changed.notify()

    def _rank(self, lane: _Lane) -> None:
        with self._changed:
            newcomers = list(lane.unranked)
        ticket = self._store.ticket(lane.key) if newcomers else 0
        with self._changed:
            for waiter in newcomers:
                if waiter in lane.unranked:
                    del lane.unranked[waiter]
                    waiter.rank = f"{ticket:016x}{next(self._serial):012x}{new_id()}"
                    bisect.insort(lane.queue, waiter, key=_by_rank)

    def _update_places(self, lane: _Lane) -> None:
        """Bring the store's places into line with the lane."""
        with self._changed:
            # While a called waiter cannot start, neither can those behind it: all step aside.
            stalled = monotonic() >= lane.stalls_at()
            front = [] if stalled else lane.queue[:STANDING]
            keep = set() if stalled else {waiter.rank for waiter in (*front, *lane.called)}
            places = [self._place(lane, waiter) for waiter in front]
            leaving = [rank for rank in lane.standing if rank not in keep]
        for place in places:
            self._stand(lane, place)
        for rank in leaving:
            self._store.dequeue(lane.key, rank)
            with self._changed:
                del lane.standing[rank], self._lane_of_rank[rank]
        with self._changed:
            times = [lane.standing[place.rank].ask_at for place in places]
            if lane.called and not stalled:
                times.append(lane.stalls_at())
            if times:
                self._set_alarm(lane, min(times))
            name = (lane.key, lane.needs_slot)
            in_use = lane.unranked or lane.queue or lane.called or lane.standing
            if not in_use and self._lanes.get(name) is lane:
                del self._lanes[name]

    def _place(self, lane: _Lane, waiter: Waiter) -> QueueEntry:
        label = write_label(waiter.task, waiter.task_id)
        if waiter is lane.queue[0]:
            first = [(other.task, other.task_id) for other in lane.queue[:NAMED]]
            label = as_first(label, len(lane.queue), first)
        return QueueEntry(lane.key, waiter.rank, waiter.limit, label, self._inbox)

    def _stand(self, lane: _Lane, place: QueueEntry) -> None:
        with self._changed:
            label, ask_at = lane.standing.get(place.rank, _ASK_NOW)
            was_called = any(waiter.rank == place.rank for waiter in lane.called)
            if was_called or (label == place.label and monotonic() < ask_at):
                lane.standing.setdefault(place.rank, _ASK_NOW)
                self._lane_of_rank[place.rank] = lane
                return
            # Noted first: the turn may be announced before the answer is here.
            noted = lane.standing[place.rank] = _Standing(place.label, monotonic() + OUTAGE_PAUSE)
            self._lane_of_rank[place.rank] = lane
        delay = self._store.enqueue(place)
        if not delay and self._call(lane, place.rank):
            return
        with self._changed:
            # Unless a wake-up has come meanwhile, which makes this answer an old one.
            if delay and lane.standing[place.rank] is noted:
                delay = min(delay + PAST_DEADLINE, self._store.lease / 3)
                lane.standing[place.rank] = _Standing(place.label, monotonic() + delay)
