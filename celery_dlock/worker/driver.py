"""Connects admission to Celery's consumer and pool, and carries out the effects of its states.

Nothing here calls the store on the consumer's thread. All state is guarded by the loop's lock.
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

from celery_dlock.compat import worker
from celery_dlock.compat.brokers import Prefetch, hand_back, prefetch_of, restore
from celery_dlock.config.options import is_locked
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import StoreUnavailable
from celery_dlock.execution.decision import Decision
from celery_dlock.stores.base import Claim
from celery_dlock.worker.admission import Admission
from celery_dlock.worker.call import Call
from celery_dlock.worker.dispatch import Dispatch
from celery_dlock.worker.loop import Loop
from celery_dlock.worker.republisher import Republisher
from celery_dlock.worker.states import Event, State

REVIEW_EVERY = 0.25


class Driver:
    _prefetch: Prefetch

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._to_pool: Callable[[Any], None] = consumer.on_task_request
        self._settings, self._leases = runtime = runtime_of(consumer.app)
        self._admission = Admission(self, runtime)
        self._loop = Loop(consumer, self._on_start)
        self.pipe = self._loop.pipe
        self._republisher = Republisher(consumer.app)
        self._numbers = count(1)
        self._dispatches: dict[int, Dispatch] = {}
        self._to_restore: dict[Call, None] = {}
        self._next_turn_at: dict[str, float] = {}
        """By name, for the tasks that have a rate limit."""
        self._probing: set[str] = set()
        self._probes = ThreadPoolExecutor(1, "dlock-probes")
        self._timeouts = ThreadPoolExecutor(8, "dlock-timeouts")
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="dlock-review", daemon=True).start()

    def on_request(self, request: Any) -> None:
        """Every request that is due and within its rate limit comes through here."""
        if is_locked(request.task):
            with self._loop.lock:
                if self._admission.on_arrival(request).state is not State.DISPATCHED:
                    return
        self._to_pool(request)

    def connect(self) -> None:
        with self._loop.lock:
            most = self._settings.max_waiting
            self._prefetch = prefetch_of(self._consumer, most, self._reopen_soon)
            self._admission.on_connect()
            self._loop.attach(is_busy=lambda: bool(self._admission.calls))

    def disconnect(self, for_good: bool) -> None:
        with self._loop.lock:
            waiting = self._admission.on_disconnect()
            self._loop.detach()
        if for_good and waiting:
            # The channel closes only after the last task has ended, which may take hours.
            with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
                hand_back(self._consumer, [call.request for call in waiting])

    def close(self) -> None:
        self._closed.set()
        self._loop.close()
        self._republisher.close()
        for executor in self._probes, self._timeouts:
            executor.shutdown(wait=False, cancel_futures=True)

    # The effects.

    def dispatch_at_once(self, call: Call) -> None:
        """`on_request` hands it to the pool outside the lock, because that can block."""
        self._prepare(call, is_at_once=True)

    def dispatch(self, call: Call) -> None:
        self._prepare(call)
        for autoscale in self._consumer.on_task_message:
            autoscale(call.request)
        self._loop.hand_over(partial(self._to_pool, call.request))

    def check_timeout(self, call: Call) -> None:
        """In a thread of our own, since every slot may be taken."""
        dispatch = self._prepare(call)

        def trace() -> None:
            dispatch.on_accepted(os.getpid(), monotonic())
            try:
                self._loop.run_soon(dispatch.on_success, worker.trace_here(call.request))
            except Exception:
                self._loop.run_soon(dispatch.on_failure, ExceptionInfo())

        self._timeouts.submit(trace)

    def recall(self, call: Call) -> None:
        if dispatch := self._dispatches.get(call.number):
            dispatch.recall()

    def set_aside(self, call: Call) -> None:
        worker.unreserve(call.request, forget=False)
        self._prefetch.add(call)

    def enqueue(self, call: Call) -> None:
        call.join(self._leases.wait_queue, partial(self._loop.run_soon, self._on_turn))

    def dequeue(self, call: Call) -> None:
        call.leave(self._leases.wait_queue)

    def republish(self, call: Call) -> None:
        then = partial(self._loop.run_soon, self._admission.on_republished, call)
        self._republisher.republish(call, max(call.due_at - monotonic(), 0), then)

    def acknowledge(self, call: Call) -> None:
        call.request.acknowledge()

    def report_skip(self, call: Call) -> None:
        call.request.send_event("task-revoked", terminated=False, signum=None, expired=False)

    def restore(self, call: Call) -> None:
        """Done at the first review after the reconnect."""
        self._to_restore[call] = None

    def forget(self, call: Call) -> None:
        self._dispatches.pop(call.number, None)
        self._prefetch.discard(call)
        worker.unreserve(call.request, forget=True)

    # What is reported back.

    def _prepare(self, call: Call, is_at_once: bool = False) -> Dispatch:
        if not is_at_once:
            self._prefetch.discard(call)
            worker.reserve(call.request)
        call.number = next(self._numbers)
        context = call.dispatch_context(self.pipe, is_at_once)
        dispatch = Dispatch(call.request, context, self._loop, partial(self._on_end, call))
        self._dispatches[call.number] = dispatch
        return dispatch

    def _on_start(self, number: int) -> None:
        with self._loop.lock:
            self._leases.report_recovery()
            if dispatch := self._dispatches.get(number):
                dispatch.end()

    def _on_end(self, call: Call, decision: Decision | None) -> None:
        self._dispatches.pop(call.number, None)
        if decision:
            self._loop.run_soon(self._admission.on_decision, call, decision)
        else:
            self._admission.handle(call, Event.START)

    def _on_turn(self, call: Call) -> None:
        if call.state is not State.QUEUED:
            return
        task, now = call.request.type, monotonic()
        # Waiters that have piled up passed their task's rate limit long ago, and must not burst.
        if (bucket := self._consumer.task_buckets[task]) and not self._consumer.disable_rate_limits:
            if (pause := self._next_turn_at.get(task, 0) - now) > 0:
                self._consumer.timer.call_after(pause, self._loop.run_soon, (self._on_turn, call))
                return
            self._next_turn_at[task] = now + 1 / bucket.fill_rate
        self._admission.handle(call, Event.TURN)

    def _tick(self) -> None:
        while not self._closed.wait(REVIEW_EVERY):
            if self._admission.connected_at and (self._admission.calls or self._to_restore):
                self._loop.run_soon(self._review)

    def _review(self) -> None:
        if not self._admission.connected_at:
            return
        latest_first = sorted(self._to_restore, key=lambda call: -call.arrived_at)
        restore(self._consumer, [c.request for c in latest_first if not c.request.acknowledged])
        self._to_restore.clear()
        for shard, key in self._admission.review().items():
            if shard not in self._probing:
                self._probing.add(shard)
                self._probes.submit(self._probe, shard, key)
        self._reopen_soon()

    def _reopen_soon(self) -> None:
        """On the consumer's thread, which alone may wait for the broker's reply.

        Not under the loop's lock: a message that comes meanwhile may wait for a slot, and the
        tasks in the slots need that lock to start.
        """
        self._consumer.call_soon(self._prefetch.reopen)

    def _probe(self, shard: str, key: str) -> None:
        try:
            with suppress(StoreUnavailable):
                # A write, because a full or read-only server answers everything else.
                self._leases.store.write(key, [Claim("probe", ttl=0.001)])
                self._loop.run_soon(self._admission.on_store_back, shard)
        finally:
            self._probing.discard(shard)
