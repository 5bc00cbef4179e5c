"""In the main process: sends locked tasks to the pool, and keeps those that must wait.

A waiting message stays unacknowledged, so the broker remains its only home. Nothing here calls
the store on the consumer's thread.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

from celery_dlock import internals
from celery_dlock.attempt import Action, Verdict
from celery_dlock.errors import StoreUnavailable
from celery_dlock.locking.events import emit, logger
from celery_dlock.locking.line import Waiter
from celery_dlock.runtime import runtime_of
from celery_dlock.task import LockedTask
from celery_dlock.worker.call import Call
from celery_dlock.worker.launch import Launch
from celery_dlock.worker.loop import Loop
from celery_dlock.worker.prefetch import Prefetch
from celery_dlock.worker.trace import ORDERS, Orders

REVIEW_EVERY = 0.25
FOLLOWER_LOOKS_EVERY = 1.0


class Gate:
    def __init__(self, consumer: Any, folder: Path) -> None:
        self._consumer = consumer
        self._to_pool: Callable[[Any], None] = consumer.on_task_request
        self._settings, self._keeper = runtime_of(consumer.app)
        self._loop = Loop(consumer, folder, self._on_start)
        self._prefetch: Prefetch | None = None
        self._numbers = count(1)
        self._launches: dict[int, tuple[Call, Launch]] = {}
        self._parked: dict[Call, None] = {}
        self._in_line: dict[str, dict[Waiter, Call]] = {}
        self._behind_scout: dict[str, tuple[Call, list[Call]]] = {}
        """The first waiting call for a key tries its luck; later ones must not overtake it."""
        self._put_off: list[Call] = []
        self._orphans: list[Call] = []
        self._former_ranks: dict[str, str] = {}
        self._connected_at = 0.0
        self._next_start: dict[str, float] = {}
        self._is_probing = self._broker_is_down = False
        self._closed = threading.Event()
        self.errands = ThreadPoolExecutor(1, "dlock-errands")
        threading.Thread(target=self._tick, name="dlock-gate", daemon=True).start()

    def connect(self) -> None:
        with self._loop.lock:
            self._prefetch = Prefetch(self._consumer, self._settings.max_waiting)
            self._connected_at = monotonic()
            self._loop.attach()

    def disconnect(self) -> None:
        """The broker takes back what we have not acknowledged, so forget it."""
        with self._loop.lock:
            self._loop.read_starts()
            self._prefetch = None
            launched = [call for call, _ in self._launches.values() if not call.is_first_try]
            for call in {*self._parked, *launched}:
                self._leave_line(call)
                internals.unreserve(call.request, forget=True)
                self._orphans.append(call)
            self._former_ranks = {call.request.id: call.rank for call in self._orphans}
            self._parked.clear()
            self._behind_scout.clear()
            self._put_off.clear()

    def close(self) -> None:
        self._closed.set()
        self._loop.close()
        self.errands.shutdown(wait=False)

    def admit(self, request: Any) -> None:
        """Every request that is due and within its rate limit comes through here."""
        if isinstance(request.task, LockedTask):
            with self._loop.lock:
                call = Call(request, self._former_ranks.pop(request.id, ""))
                if not self._route(call):
                    return
                self._prepare_launch(call)
        self._to_pool(request)

    def _route(self, call: Call) -> bool:
        """True if the call is to go to the pool now; otherwise it is parked."""
        if self._put_off:
            self._park(call)
            self._put_off.append(call)
            return False
        if call.options.policy != "wait" and not call.rank:
            return True
        try:
            call.key = call.options.keys.key(call.request.args, call.request.kwargs)
        except Exception:
            return True  # To fail there, with its errbacks.
        if call.key in self._behind_scout:
            self._behind_scout[call.key][1].append(call)
        elif call.key in self._in_line or call.rank:
            self._join_line(call)
        else:
            self._behind_scout[call.key] = (call, [])
            return True
        if call.is_first_try:
            request = call.request
            emit(
                "contended", call.key, request.type, request.id, reason="others are in line for it"
            )
        self._park(call)
        return False

    def _prepare_launch(self, call: Call, out_of_time: bool = False) -> Launch:
        self._unpark(call)
        internals.reserve(call.request)
        number, waited = next(self._numbers), 0 if call.is_first_try else call.waited
        orders = Orders(
            number,
            self._loop.pipe,
            call.key,
            call.rank,
            waited,
            monotonic(),
            call.is_first_try,
            out_of_time,
        )
        call.request.request_dict[ORDERS] = tuple(orders)
        launch = Launch(call.request, self._loop, partial(self._on_end, number))
        self._launches[number] = (call, launch)
        return launch

    def _launch(self, call: Call) -> None:
        self._prepare_launch(call)
        self._loop.launch(partial(self._to_pool, call.request))

    def _on_start(self, number: int) -> None:
        with self._loop.lock:
            if entry := self._launches.get(number):
                entry[1].start()

    def _on_end(self, number: int, verdict: Verdict | None) -> None:
        if not (entry := self._launches.pop(number, None)):
            return
        call = entry[0]
        if verdict is None or verdict.action is not Action.PUT_OFF:
            self._keeper.report_recovery()
        if verdict is None and not call.key:
            return
        if verdict is None:
            self._leave_line(call)
            self._release_followers(call)
        else:
            self._loop.call(self._follow, call, verdict)

    def _follow(self, call: Call, verdict: Verdict) -> None:
        """Do what the verdict says."""
        request, action = call.request, verdict.action
        internals.unreserve(request, forget=action in (Action.SKIP, Action.DROP))
        call.key = verdict.key or call.key
        if action in (Action.SKIP, Action.DROP):
            self._leave_line(call)
            request.acknowledge()
            if action is Action.SKIP:
                request.send_event("task-revoked", terminated=False, signum=None, expired=False)
        elif not self._prefetch or call.arrived < self._connected_at:
            self._orphans.append(call)
        else:
            self._park(call)
            self._resume(call, verdict)
        self._release_followers(call)

    def _resume(self, call: Call, verdict: Verdict) -> None:
        if verdict.action is Action.PUT_OFF:
            self._leave_line(call)
            self._keeper.report_outage(verdict.reason)
            self._put_off.append(call)
        elif call.time_left <= 0 and verdict.action is not Action.FOLLOW:
            self._time_out(call)
        elif verdict.action is Action.RETRY:
            self._send_round(call, max(call.back_off(), min(verdict.closed_for, call.time_left)))
        elif verdict.closed_for:
            self._leave_line(call)
            call.not_before = monotonic() + verdict.closed_for
        else:
            if call.time_left <= 0:
                call.next_look = monotonic() + FOLLOWER_LOOKS_EVERY
            self._join_line(call)

    def _release_followers(self, call: Call) -> None:
        if self._behind_scout.get(call.key, (None,))[0] is call:
            for follower in self._behind_scout.pop(call.key)[1]:
                if follower in self._parked:
                    self._join_line(follower)

    def _park(self, call: Call) -> None:
        call.is_first_try = False
        internals.unreserve(call.request, forget=False)
        self._parked[call] = None
        if self._prefetch:
            self._prefetch.add(call)
            self._prefetch.resize(len(self._parked))
            if self._prefetch.is_static:
                self._loop.call(self._reopen)

    def _reopen(self) -> None:
        if self._prefetch:
            self._prefetch.reopen(len(self._parked))

    def _unpark(self, call: Call) -> None:
        if call in self._parked and self._prefetch:
            del self._parked[call]
            self._prefetch.discard(call)
            self._prefetch.resize(len(self._parked))

    def _join_line(self, call: Call) -> None:
        if not call.waiter:
            on_turn = partial(self._loop.call, self._on_turn, call)
            request, limit = call.request, call.options.limit
            call.waiter = Waiter(
                call.key, limit, on_turn, request.type, request.id, call.rank, True
            )
            self._in_line.setdefault(call.key, {})[call.waiter] = call
        self._keeper.line.join(call.waiter)

    def _leave_line(self, call: Call) -> None:
        if waiter := call.waiter:
            call.waiter = None
            self._keeper.line.leave(waiter)
            call.rank = waiter.rank
            del self._in_line[waiter.key][waiter]
            if not self._in_line[waiter.key]:
                del self._in_line[waiter.key]

    def _on_turn(self, call: Call) -> None:
        if call not in self._parked or not call.waiter:
            return
        call.rank = call.waiter.rank
        # Waiters that piled up have passed the rate limit long ago, and must not burst out.
        bucket, now = self._consumer.task_buckets[call.request.type], monotonic()
        if bucket and not self._consumer.disable_rate_limits:
            if (pause := self._next_start.get(call.request.type, 0) - now) > 0:
                self._consumer.timer.call_after(pause, self._loop.call, (self._on_turn, call))
                return
            self._next_start[call.request.type] = now + 1 / bucket.fill_rate
        self._launch(call)

    def _send_round(self, call: Call, delay: float = 0) -> None:
        self._leave_line(call)
        try:
            call.send_round(delay)
        except Exception as error:
            logger.warning(
                "%s waits here: the broker did not take it back. %r", call.request.id, error
            )
            call.not_before = monotonic() + delay
            self._broker_is_down = True
        else:
            self._forget(call)

    def _forget(self, call: Call) -> None:
        self._leave_line(call)
        self._unpark(call)
        internals.unreserve(call.request, forget=True)

    def _time_out(self, call: Call) -> None:
        """Fail the call in a thread of our own, since every slot may be taken."""
        self._leave_line(call)
        launch = self._prepare_launch(call, out_of_time=True)

        def fail() -> None:
            launch.on_accepted(os.getpid(), monotonic())
            self._loop.call(launch.on_success, internals.trace_here(call.request))

        self.errands.submit(fail)

    def _tick(self) -> None:
        while not self._closed.wait(REVIEW_EVERY):
            if self._prefetch and (self._parked or self._launches or self._orphans):
                self._loop.call(self._review)

    def _review(self) -> None:
        if not self._prefetch:
            return
        self._restore_orphans()
        for number, (call, _) in list(self._launches.items()):
            # A request that is revoked in the pool's queue calls nobody back.
            if call.request.acknowledged:
                self._on_end(number, None)
        now, self._broker_is_down = monotonic(), False
        for call in list(self._parked):
            if call in self._parked:
                self._review_parked(call, now)
        self._shed_excess()
        self._reopen()
        if self._put_off and not self._is_probing:
            self._is_probing = True
            self.errands.submit(self._probe)

    def _review_parked(self, call: Call, now: float) -> None:
        if call.request.revoked():
            self._forget(call)
        elif call.time_left <= 0 and now >= call.next_look and not self._put_off:
            self._time_out(call)
        elif call.not_before and now >= call.not_before:
            call.not_before = 0
            self._join_line(call)
        elif now - call.arrived > self._settings.requeue_after and not self._broker_is_down:
            self._send_round(call)

    def _shed_excess(self) -> None:
        for _ in range(len(self._parked) - self._settings.max_waiting):
            newest = next(reversed(self._parked))
            last = self._keeper.line.last(newest.key)
            call = self._in_line.get(newest.key, {}).get(last) if last else None
            self._send_round(call or newest)

    def _probe(self) -> None:
        with suppress(StoreUnavailable):
            self._keeper.store.ticket()
            self._loop.call(self._readmit)
        self._is_probing = False

    def _readmit(self) -> None:
        calls, self._put_off = self._put_off, []
        for call in sorted(calls, key=lambda call: call.arrived):
            if call in self._parked and self._route(call):
                self._launch(call)

    def _restore_orphans(self) -> None:
        latest_first = sorted(set(self._orphans), key=lambda call: -call.arrived)
        requests = [call.request for call in latest_first if not call.request.acknowledged]
        internals.restore(self._consumer, requests)
        self._orphans.clear()
        for number, (call, _) in list(self._launches.items()):
            if monotonic() - self._settings.visibility_timeout > call.arrived < self._connected_at:
                del self._launches[number]
