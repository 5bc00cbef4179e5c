"""The one decision of what becomes of a call that the store has refused its key."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from celery_dlock.leases.label import name_of, read_label
from celery_dlock.messages.context import ANY_CONTEXT, CallContext, differences
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import Holder

OTHERS_WAIT = "awaited by others"


class Action(Enum):
    SKIP = auto()
    RETRY = auto()
    WAIT = auto()
    FOLLOW = auto()
    """Wait without timing out: the holder is its predecessor or original, or the key is free."""
    TIME_OUT = auto()
    DROP = auto()
    """End without storing a state, because the call's result is there already."""
    DEFER = auto()
    """Try again when the store is back."""


class Decision(NamedTuple):
    action: Action
    key: str
    reason: str = ""
    """Completes the sentence "The key is ..."."""
    closed_for: float = 0
    """The seconds for which a claim keeps this call out, so that it need not queue until then."""
    differs_in: Sequence[str] = ()
    """The headers that alone keep the call from being skipped."""


class Obstacle(NamedTuple):
    """What a feature makes of one of its claims that keeps a call out."""

    reason: str
    lasts: float = 0
    context: CallContext = ANY_CONTEXT
    """That of the run which made the claim. A call with another context is not skipped for it."""
    action: Action | None = None
    """Takes the place of the call's policy."""


class Refusal(NamedTuple):
    """All that the decision depends on."""

    key: str
    delivery: Delivery
    context: CallContext
    policy: str
    limit: int
    holders: Sequence[Holder]
    obstacles: Sequence[Obstacle] = ()
    has_queued: bool = False
    is_out_of_time: bool = False


def decide(refusal: Refusal) -> Decision:
    decision = _for_claims(refusal) if refusal.obstacles else _for_holders(refusal)
    if refusal.is_out_of_time and decision.action in (Action.WAIT, Action.RETRY):
        is_free = not refusal.obstacles and len(refusal.holders) < refusal.limit
        return decision._replace(action=Action.FOLLOW if is_free else Action.TIME_OUT)
    return decision


def _for_claims(refusal: Refusal) -> Decision:
    obstacles = refusal.obstacles
    for obstacle in obstacles:
        if obstacle.action:
            return Decision(obstacle.action, refusal.key, obstacle.reason, obstacle.lasts)
    decision = _by_policy(refusal, obstacles[0].reason, [o.context for o in obstacles])
    return decision._replace(closed_for=max(obstacle.lasts for obstacle in obstacles))


def _for_holders(refusal: Refusal) -> Decision:
    delivery, reason = refusal.delivery, describe_holders(refusal.holders)
    labels = {holder.owner: read_label(holder.label) for holder in refusal.holders}
    predecessors = [
        label
        for owner, label in labels.items()
        if label.finishing or delivery.is_successor_of(owner, label.id)
    ]
    # A `Lock` has no task. It may be held for ever, so the timeout still applies behind one.
    if any(label.task for label in predecessors):
        return Decision(Action.FOLLOW, refusal.key, reason)
    # Waiters are no reason to skip a call, because they may be copies, or dead.
    must_run = predecessors or delivery.retries or len(labels) < refusal.limit
    if refusal.has_queued or (refusal.policy == "skip" and must_run):
        return Decision(Action.WAIT, refusal.key, reason)
    return _by_policy(refusal, reason, [label.context for label in labels.values()])


def _by_policy(refusal: Refusal, reason: str, runs: Sequence[CallContext]) -> Decision:
    if refusal.policy != "skip":
        return Decision(Action[refusal.policy.upper()], refusal.key, reason)
    # Another tenant's run is no reason to skip a call.
    names = min((differences(refusal.context, context) for context in runs), key=len)
    return Decision(Action.WAIT if names else Action.SKIP, refusal.key, reason, differs_in=names)


def describe_holders(holders: Sequence[Holder]) -> str:
    if not holders:
        return OTHERS_WAIT
    label = read_label(holders[0].label)
    others = f" and {len(holders) - 1} more" if len(holders) > 1 else ""
    return f"held by {name_of(label.task, label.id)} on {label.host} (pid {label.pid}){others}"
