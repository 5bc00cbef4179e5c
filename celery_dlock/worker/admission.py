"""Turns what happens to a worker's calls into events, and keeps each call's state.

It waits for nothing: a driver carries out the effects, and reports back from one thread at a time.
"""

import random
from collections import defaultdict
from time import monotonic
from typing import Any

from celery_dlock.config.runtime import Runtime
from celery_dlock.execution.decision import OTHERS_WAIT, Action, Decision
from celery_dlock.leases.events import emit
from celery_dlock.messages.context import warn_once
from celery_dlock.worker.call import Call
from celery_dlock.worker.states import (
    FINAL,
    IDLE,
    IN_POOL,
    WAITING,
    Effect,
    Event,
    State,
    transition,
)

CHECK_TIMEOUT_EVERY = 1.0
MAX_REPUBLISHING = 50

_CONTENDED = {Event.EARLIER_IN_POOL, Event.MUST_WAIT}
_EVENT_FOR = {
    Action.SKIP: Event.SKIP,
    Action.DROP: Event.DROP,
    Action.DEFER: Event.STORE_DOWN,
    Action.RETRY: Event.MUST_BACK_OFF,
    Action.WAIT: Event.MUST_WAIT,
    Action.FOLLOW: Event.MUST_WAIT,
}


class Admission:
    def __init__(self, driver: object, runtime: Runtime) -> None:
        """`driver` has a method for each `Effect`, which takes the call."""
        self._effects = {effect: getattr(driver, effect.name.lower()) for effect in Effect}
        self._settings, self._leases = runtime
        self.calls: dict[Call, None] = {}
        """Those that are in no final state, in the order of their arrival."""
        self._behind: dict[str, tuple[Call, list[Call]]] = {}
        """For each key whose first call is in the pool, that call and those that came since."""
        self._shards_down: set[str] = set()
        self._former_ranks: dict[str, str] = {}
        """By task id, for the calls that the broker will deliver again."""
        self.connected_at: float | None = None

    def handle(self, call: Call, event: Event) -> None:
        """The only code that changes a call's state."""
        call.state, effects = transition(call.state, event)
        if call.state in FINAL:
            self.calls.pop(call, None)
        elif event is Event.STORE_DOWN and call.state is State.DEFERRED:
            call.shard = self._shard_of(call)
            self._shards_down.add(call.shard)
        for effect in effects:
            self._effects[effect](call)
        if call.state not in IN_POOL and self._behind.get(call.key, (None,))[0] is call:
            is_down = call.state is State.DEFERRED
            for later in self._behind.pop(call.key)[1]:
                if later.state is State.BEHIND:
                    self.handle(later, Event.STORE_DOWN if is_down else Event.MUST_WAIT)

    def on_arrival(self, request: Any) -> Call:
        call = Call(request, self._former_ranks.pop(request.id, ""))
        self.calls[call] = None
        event = Event.DISCONNECT if self.connected_at is None else self._admit(call)
        if event in _CONTENDED and not call.has_waited_elsewhere:
            emit("contended", call.key, request.type, request.id, reason=OTHERS_WAIT)
        self.handle(call, event)
        return call

    def _admit(self, call: Call) -> Event:
        """A key's first call goes straight to the pool, so that an uncontended one never queues."""
        if self._is_store_down(call):
            return Event.STORE_DOWN
        keeps_order = call.policy == "wait" or call.rank
        if not (keeps_order and call.find_key()):
            return Event.MAY_TRY
        if call.key in self._behind:
            self._behind[call.key][1].append(call)
            return Event.EARLIER_IN_POOL
        if call.rank or self._leases.wait_queue.has_waiters(call.key):
            return Event.MUST_WAIT
        self._behind[call.key] = (call, [])
        return Event.MAY_TRY

    def on_decision(self, call: Call, decision: Decision) -> None:
        call.key, event, now = decision.key or call.key, _EVENT_FOR[decision.action], monotonic()
        if decision.differs_in:
            warn_once(call.request.type, decision.differs_in)
        if decision.action is Action.FOLLOW and now >= call.times_out_at:
            call.check_timeout_at = now + CHECK_TIMEOUT_EVERY
        call.due_at = now + decision.closed_for
        if event is Event.MUST_BACK_OFF:
            call.due_at = min(max(now + call.back_off(), call.due_at), call.times_out_at)
        elif event is Event.MUST_WAIT and decision.closed_for:
            event = Event.KEY_CLOSED
        elif event is Event.STORE_DOWN:
            self._leases.report_outage(f"Locked tasks are deferred. {decision.reason}")
        self.handle(call, event)

    def on_republished(self, call: Call, was_published: bool) -> None:
        call.due_at = 0
        self.handle(call, Event.PUBLISHED if was_published else Event.PUBLISH_FAILED)

    def on_store_back(self, shard: str) -> None:
        self._shards_down.discard(shard)
        for call in list(self.calls):
            if call.state is State.DEFERRED and call.shard == shard:
                self.handle(call, self._admit(call))

    def on_connect(self) -> None:
        self.connected_at = monotonic()

    def on_disconnect(self) -> list[Call]:
        """The broker takes back all that is unacknowledged. Returns the calls that were waiting."""
        self.connected_at = None
        self._behind.clear()
        self._shards_down.clear()
        ranks = {call.request.id: call.rank for call in self.calls if call.rank}
        self._former_ranks = ranks or self._former_ranks
        waiting = [call for call in self.calls if call.state in WAITING]
        for call in list(self.calls):
            self.handle(call, Event.DISCONNECT)
        return waiting

    def review(self) -> dict[str, str]:
        """Let time pass for each call. Returns a key to probe for each shard that is down."""
        now, idle, republishing = monotonic(), [], 0
        for call in list(self.calls):
            if event := self._event_due(call, now):
                # It is not republished in this round too, or a broker that refuses would starve it.
                self.handle(call, event)
            elif call.state in IDLE:
                idle.append(call)
            elif call.state is State.REPUBLISHING:
                republishing += 1
        overdue = [call for call in idle if now - call.arrived_at > self._settings.requeue_after]
        leaving = overdue[: max(MAX_REPUBLISHING - republishing, 0)]
        if (excess := len(idle) - len(leaving) - self._settings.max_waiting) > 0:
            leaving += _last_in_turn([call for call in idle if call not in leaving], excess)
        for call in leaving:
            call.due_at = 0
            self.handle(call, Event.MUST_LEAVE)
        keys = defaultdict(list)
        for call in idle:
            if call.state is State.DEFERRED:
                keys[call.shard].append(call.key)
        self._shards_down = set(keys)
        return {shard: random.choice(keys[shard]) for shard in keys}

    def _event_due(self, call: Call, now: float) -> Event | None:
        if call.state in IN_POOL:
            # A request that was revoked in the pool's queue, or flushed from it, calls nobody back.
            if call.request.acknowledged:
                return Event.REVOKE
            is_late = now > (self.connected_at or now) + self._leases.store.lease
            return Event.NO_ANSWER if is_late else None
        if call.state not in IDLE:
            return None
        if call.request.revoked():
            return Event.REVOKE
        # Not in an outage, since only the store can tell whether the call is a copy or a successor.
        is_due = now >= call.check_timeout_at and call.state is not State.DEFERRED
        if is_due and not self._is_store_down(call):
            return Event.OUT_OF_TIME
        return Event.MUST_WAIT if call.state is State.PAUSED and now >= call.due_at else None

    def _is_store_down(self, call: Call) -> bool:
        return bool(self._shards_down) and self._shard_of(call) in self._shards_down

    def _shard_of(self, call: Call) -> str:
        return self._leases.store.shard(call.find_key())


def _last_in_turn(calls: list[Call], count: int) -> list[Call]:
    """Those that lose least by a trip through the broker: the last on the newest calls' keys."""
    by_key = defaultdict(list)
    # A call that has a rank keeps it on the trip, so it goes before one that has none yet.
    for call in sorted(calls, key=lambda call: call.rank):
        by_key[call.key].append(call)
    return [by_key[newest.key].pop() for newest in reversed(calls[-count:])]
