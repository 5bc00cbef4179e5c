"""The states of a call in the main process, and all the ways from one to another.

Nothing here does I/O or reads a clock. docs/architecture.md has the diagram.
"""

from collections.abc import Collection
from enum import Enum, auto
from functools import cache
from typing import NamedTuple


class _Name(Enum):
    # Enum's own is several times slower, and every call and every review looks these up.
    __hash__ = object.__hash__


class State(_Name):
    ARRIVED = auto()
    DISPATCHED = auto()
    """In the pool, where it asks for its key."""
    ON_TURN = auto()
    """The same, but at its turn. It keeps its entry in the wait queue until it has the key."""
    TIMING_OUT = auto()
    """Out of time. A thread fails it, unless the store shows that it must wait on."""
    RECALLED = auto()
    """Still in the pool, but the connection that its message came on is gone."""
    BEHIND = auto()
    """An earlier call for its key is in the pool, and must get to the wait queue first."""
    QUEUED = auto()
    PAUSED = auto()
    """Its key is closed to it for a time. In the wait queue it would hold up those who may pass."""
    DEFERRED = auto()
    """The store is down."""
    REPUBLISHING = auto()
    STARTED = auto()
    """From here on it is an ordinary Celery task."""
    SETTLED = auto()
    """Its message is acknowledged, and has not run here."""
    RETURNED = auto()
    """The broker will deliver it again."""


class Event(_Name):
    MAY_TRY = auto()
    EARLIER_IN_POOL = auto()
    MUST_WAIT = auto()
    KEY_CLOSED = auto()
    MUST_BACK_OFF = auto()
    STORE_DOWN = auto()
    TURN = auto()
    START = auto()
    SKIP = auto()
    DROP = auto()
    REVOKE = auto()
    """Celery has acknowledged the message, because it was revoked or has expired."""
    OUT_OF_TIME = auto()
    MUST_LEAVE = auto()
    """It has been unacknowledged for `dlock_requeue_after`, or the worker has too many waiters."""
    PUBLISHED = auto()
    PUBLISH_FAILED = auto()
    DISCONNECT = auto()
    NO_ANSWER = auto()
    """A lease has passed since the reconnect, so the pool must have discarded it."""


class Effect(_Name):
    """Each is carried out by the driver's method of the same name."""

    DISPATCH_AT_ONCE = auto()
    DISPATCH = auto()
    CHECK_TIMEOUT = auto()
    RECALL = auto()
    SET_ASIDE = auto()
    ENQUEUE = auto()
    DEQUEUE = auto()
    REPUBLISH = auto()
    ACKNOWLEDGE = auto()
    REPORT_SKIP = auto()
    RESTORE = auto()
    FORGET = auto()


class Transition(NamedTuple):
    state: State
    effects: tuple[Effect, ...] = ()


S, E = State, Effect
ASKING = {S.DISPATCHED, S.ON_TURN, S.TIMING_OUT}
IN_POOL = {*ASKING, S.RECALLED}
IDLE = {S.BEHIND, S.QUEUED, S.PAUSED, S.DEFERRED}
WAITING = {*IDLE, S.REPUBLISHING}
"""These take no slot, and their messages stay unacknowledged."""
FINAL = {S.STARTED, S.SETTLED, S.RETURNED}

_REFUSALS = {Event.MUST_WAIT, Event.KEY_CLOSED, Event.MUST_BACK_OFF, Event.STORE_DOWN}
# From these states, on this event, to that state, with those effects.
_RULES: list[tuple[Collection[State], Event, State, list[Effect]]] = [
    ({S.ARRIVED}, Event.MAY_TRY, S.DISPATCHED, [E.DISPATCH_AT_ONCE]),
    ({S.DEFERRED}, Event.MAY_TRY, S.DISPATCHED, [E.DISPATCH]),
    ({S.ARRIVED, S.DEFERRED}, Event.EARLIER_IN_POOL, S.BEHIND, []),
    ({S.ARRIVED, S.DEFERRED, S.BEHIND, S.PAUSED, *ASKING}, Event.MUST_WAIT, S.QUEUED, [E.ENQUEUE]),
    ({S.ARRIVED, S.BEHIND, *ASKING}, Event.STORE_DOWN, S.DEFERRED, []),
    ({S.QUEUED}, Event.TURN, S.ON_TURN, [E.DISPATCH]),
    (ASKING, Event.KEY_CLOSED, S.PAUSED, []),
    (ASKING, Event.MUST_BACK_OFF, S.REPUBLISHING, [E.REPUBLISH]),
    (IN_POOL, Event.START, S.STARTED, []),
    (IN_POOL, Event.SKIP, S.SETTLED, [E.ACKNOWLEDGE, E.REPORT_SKIP]),
    (IN_POOL, Event.DROP, S.SETTLED, [E.ACKNOWLEDGE]),
    (IN_POOL | IDLE, Event.REVOKE, S.SETTLED, []),
    (IDLE - {S.DEFERRED}, Event.OUT_OF_TIME, S.TIMING_OUT, [E.CHECK_TIMEOUT]),
    (IDLE, Event.MUST_LEAVE, S.REPUBLISHING, [E.REPUBLISH]),
    # The old message is acknowledged only once the broker has the new one.
    ({S.REPUBLISHING}, Event.PUBLISHED, S.SETTLED, [E.ACKNOWLEDGE]),
    ({S.REPUBLISHING}, Event.PUBLISH_FAILED, S.PAUSED, []),
    ({S.ARRIVED, *WAITING}, Event.DISCONNECT, S.RETURNED, [E.RESTORE]),
    # A call that has waited leaves a record if it runs, so its copy can be restored at once.
    ({S.ON_TURN}, Event.DISCONNECT, S.RECALLED, [E.RECALL, E.RESTORE]),
    (ASKING - {S.ON_TURN}, Event.DISCONNECT, S.RECALLED, [E.RECALL]),
    *(({S.RECALLED}, event, S.RETURNED, [E.RESTORE]) for event in (*_REFUSALS, Event.NO_ANSWER)),
]


@cache
def transition(state: State, event: Event) -> Transition:
    """An event for which there is no rule has come too late, and changes nothing."""
    for sources, trigger, target, effects in _RULES:
        if trigger is event and state in sources:
            return Transition(target, (*_implied(state, target), *effects))
    return Transition(state)


def _implied(source: State, target: State) -> list[Effect]:
    has_entry = {S.QUEUED, S.ON_TURN}
    implied = {
        E.DEQUEUE: source in has_entry and target not in has_entry,
        E.SET_ASIDE: source not in WAITING and target in WAITING,
        E.FORGET: target in (S.SETTLED, S.RETURNED),
    }
    return [effect for effect, applies in implied.items() if applies]
