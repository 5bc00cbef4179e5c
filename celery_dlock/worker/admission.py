"""In the main process: sends locked tasks to the pool, and acts on the verdicts that come back.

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
from time import monotonic
from typing import Any

from billiard.einfo import ExceptionInfo

from celery_dlock import internals
from celery_dlock.config.runtime import runtime_of
from celery_dlock.execution.decision import Action, Verdict
from celery_dlock.leases.events import emit
from celery_dlock.messages.context import warn_once
from celery_dlock.obstacles import IN_LINE
from celery_dlock.task import LockedTask
from celery_dlock.worker.call import Call
from celery_dlock.worker.dispatch import Launch
from celery_dlock.worker.loop import Loop
from celery_dlock.worker.orphans import Orphans
from celery_dlock.worker.outage import Outage
from celery_dlock.worker.pace import Pace
from celery_dlock.worker.parking import Parking
from celery_dlock.worker.prefetch import Prefetch, prefetch_of
from celery_dlock.worker.republisher import Courier

REVIEW_EVERY = 0.25
FOLLOWER_LOOKS_EVERY = 1.0
MAX_LEAVING = 50


class Gate:
    """All its state is guarded by the loop's lock."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._to_pool: Callable[[Any], None] = consumer.on_task_request
        self._settings, self._leases = runtime_of(consumer.app)
        self._loop = Loop(consumer, self._on_start)
        self.pipe = self._loop.pipe
        self._parking = self._new_parking(Prefetch(consumer, 0))
        self._numbers = count(1)
        self._launches: dict[int, tuple[Call, Launch]] = {}
        self._orphans = Orphans()
        self._pace = Pace(consumer)
        self._connected_at: float | None = None
        self._courier = Courier(consumer.app)
        self._leaving = 0
        self._closed = threading.Event()
        self.errands = ThreadPoolExecutor(1, "dlock-errands")
        readmit_soon = partial(self._loop.run_soon, self._readmit)
        self._outage = Outage(self._leases.store, self.errands, readmit_soon)
        self._failing = ThreadPoolExecutor(8, "dlock-timeouts")
        threading.Thread(target=self._tick, name="dlock-gate", daemon=True).start()

    def _new_parking(self, prefetch: Prefetch) -> Parking:
        return Parking(
            self._leases.wait_queue, prefetch, partial(self._loop.run_soon, self._on_turn)
        )

    def connect(self) -> None:
        with self._loop.lock:
            reopen_soon = partial(self._loop.run_soon, lambda: self._parking.make_room())
            prefetch = prefetch_of(self._consumer, self._settings.max_waiting, reopen_soon)
            self._parking, self._connected_at = self._new_parking(prefetch), monotonic()
            self._loop.attach(is_busy=lambda: bool(self._parking or self._launches))

    def disconnect(self, for_good: bool) -> None:
        """The broker takes back what we have not acknowledged, so forget it."""
        with self._loop.lock:
            self._connected_at = None
            self._outage.clear()
            parked = sorted(self._parking, key=lambda call: call.arrived)
            self._orphans.add(self._parking.close())
            self._parking = self._new_parking(Prefetch(self._consumer, 0))
            self._loop.detach()
            for call, _ in self._launches.values():
                call.recall()
            self._orphans.note_ranks()
        if for_good and parked:
            # The channel closes only after the last task has ended, which may take hours.
            with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
                internals.hand_back(self._consumer, [call.request for call in parked])

    def close(self) -> None:
        self._closed.set()
        self._loop.close()
        self._courier.close()
        self.errands.shutdown(wait=False)
        self._failing.shutdown(wait=False, cancel_futures=True)

    def admit(self, request: Any) -> None:
        """Every request that is due and within its rate limit comes through here."""
        if isinstance(request.task, LockedTask):
            with self._loop.lock:
                call = Call(request, self._orphans.ranks.pop(request.id, ""))
                if self._must_wait(call):
                    self._parking.add(call)
                    return
                self._prepare_launch(call)
        self._to_pool(request)

    def _must_wait(self, call: Call) -> bool:
        if self._outage.affects(call):
            self._outage.put_off([call])
            return True
        if not call.joins_line_first() or not self._parking.queue_up(call):
            return False
        if call.is_first_try:
            emit("contended", call.key, call.request.type, call.request.id, reason=IN_LINE)
        return True

    def _prepare_launch(self, call: Call, out_of_time: bool = False) -> Launch:
        if call in self._parking:
            self._parking.remove(call)
            internals.reserve(call.request)
        number = next(self._numbers)
        call.give_orders(number, self._loop.pipe, out_of_time)
        launch = Launch(call.request, self._loop, partial(self._on_end, number))
        self._launches[number] = (call, launch)
        return launch

    def _launch(self, call: Call) -> None:
        self._prepare_launch(call)
        for autoscale in self._consumer.on_task_message:
            autoscale(call.request)
        self._loop.launch(partial(self._to_pool, call.request))

    def _on_start(self, number: int) -> None:
        self._leases.report_recovery()
        if entry := self._launches.get(number):
            entry[1].start()

    def _on_end(self, number: int, verdict: Verdict | None) -> None:
        if not (entry := self._launches.pop(number, None)):
            return
        call = entry[0]
        if verdict:
            self._loop.run_soon(self._on_verdict, call, verdict)
            return
        if call.key:
            self._parking.leave_line(call)
            self._parking.scout_returned(call)

    def _on_verdict(self, call: Call, verdict: Verdict) -> None:
        request, action = call.request, verdict.action
        call.key = verdict.key or call.key
        if verdict.differs_in:
            warn_once(request.type, verdict.differs_in)
        if action in (Action.SKIP, Action.DROP):
            self._forget(call)
            request.acknowledge()
            if action is Action.SKIP:
                request.send_event("task-revoked", terminated=False, signum=None, expired=False)
        elif self._connected_at is None or call.arrived < self._connected_at:
            self._forget(call)
            self._orphans.add([call])
        else:
            self._parking.add(call)
            self._resume(call, verdict)
        self._parking.scout_returned(call)

    def _resume(self, call: Call, verdict: Verdict) -> None:
        if verdict.action is Action.PUT_OFF:
            self._parking.leave_line(call)
            self._leases.report_outage(f"Locked tasks are put off. {verdict.reason}")
            self._outage.put_off([call, *self._parking.dismiss_scout(call)])
        elif call.time_left <= 0 and verdict.action is not Action.FOLLOW:
            self._time_out(call)
        elif verdict.action is Action.RETRY:
            self._send_round(call, min(max(call.back_off(), verdict.closed_for), call.time_left))
        elif verdict.closed_for:
            # In the line, it would keep out those to whom the key is not closed.
            self._parking.leave_line(call)
            call.not_before = monotonic() + verdict.closed_for
        else:
            if call.time_left <= 0:
                call.next_look = monotonic() + FOLLOWER_LOOKS_EVERY
            self._parking.join_line(call)

    def _on_turn(self, call: Call) -> None:
        if call not in self._parking or not call.waiter:
            return
        call.rank = call.waiter.rank
        if pause := self._pace.take(call.request.type):
            self._consumer.timer.call_after(pause, self._loop.run_soon, (self._on_turn, call))
        else:
            self._launch(call)

    def _send_round(self, call: Call, delay: float = 0) -> None:
        self._parking.leave_line(call)
        call.is_leaving = True
        self._leaving += 1
        self._courier.take(call, max(delay, 0), partial(self._loop.run_soon, self._on_sent, call))

    def _on_sent(self, call: Call, was_taken: bool) -> None:
        call.is_leaving = False
        self._leaving -= 1
        if not was_taken:
            call.not_before = monotonic()
        elif call in self._parking:
            self._forget(call)
            call.request.acknowledge()

    def _forget(self, call: Call) -> None:
        self._parking.leave_line(call)
        self._parking.remove(call)
        internals.unreserve(call.request, forget=True)

    def _time_out(self, call: Call) -> None:
        """Fail the call in a thread of our own, since every slot may be taken."""
        self._parking.leave_line(call)
        launch = self._prepare_launch(call, out_of_time=True)

        def fail() -> None:
            launch.on_accepted(os.getpid(), monotonic())
            try:
                self._loop.run_soon(launch.on_success, internals.trace_here(call.request))
            except Exception:
                self._loop.run_soon(launch.on_failure, ExceptionInfo())

        self._failing.submit(fail)

    def _tick(self) -> None:
        while not self._closed.wait(REVIEW_EVERY):
            if self._connected_at and (self._parking or self._launches or self._orphans):
                self._loop.run_soon(self._review)

    def _review(self) -> None:
        """All that happens to a call because time has passed, or because it was revoked."""
        if self._connected_at is None:
            return
        self._orphans.restore(self._consumer)
        now = monotonic()
        may_still_bid = now < self._connected_at + self._leases.store.lease
        for number, (call, _) in list(self._launches.items()):
            # A request that was revoked in the pool's queue, or flushed from it, calls nobody back.
            if call.request.acknowledged:
                self._on_end(number, None)
            elif call.arrived < self._connected_at and not may_still_bid:
                self._on_end(number, Verdict(Action.WAIT, call.key))
        for call in self._parking:
            if not call.is_leaving:
                self._review_parked(call, now)
        for _ in range(len(self._parking) - self._leaving - self._settings.max_waiting):
            self._send_round(self._parking.most_junior())
        self._parking.make_room()
        self._outage.review(self._parking)

    def _review_parked(self, call: Call, now: float) -> None:
        if call.request.revoked():
            self._forget(call)
        elif call.time_left <= 0 and now >= call.next_look and not self._outage.affects(call):
            # Not in an outage: only the store can tell that the call is no copy, nor a successor.
            self._time_out(call)
        elif call.not_before and now >= call.not_before:
            call.not_before = 0
            self._parking.join_line(call)
        elif now - call.arrived > self._settings.requeue_after and self._leaving < MAX_LEAVING:
            self._send_round(call)

    def _readmit(self, shard: str) -> None:
        for call in self._outage.end(shard):
            if call in self._parking and not call.is_leaving and not self._must_wait(call):
                self._launch(call)
