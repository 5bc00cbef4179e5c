"""Which claims bar a call, and what becomes of one that does not get its key."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from celery_dlock.claims import CLOSED, DONE, RETRY, kind_of, signer_of
from celery_dlock.config.options import Options
from celery_dlock.leases.label import Label, read_label
from celery_dlock.messages.context import CallContext, differences
from celery_dlock.messages.delivery import Delivery
from celery_dlock.obstacles import describe
from celery_dlock.stores.base import Claim, Snapshot


class Action(Enum):
    SKIP = auto()
    RETRY = auto()
    WAIT = auto()
    FOLLOW = auto()
    """Wait, whatever the policy and the timeout: a predecessor or an original holds, or nobody."""
    DROP = auto()
    PUT_OFF = auto()


class Verdict(NamedTuple):
    """Why an attempt did not get its key, and what becomes of it."""

    action: Action
    key: str
    reason: str = ""
    closed_for: float = 0
    differs_in: Sequence[str] = ()
    """The headers that alone keep the call from being skipped."""


def judge(
    options: Options,
    delivery: Delivery,
    context: CallContext,
    key: str,
    view: Snapshot,
    has_waited: bool,
) -> Verdict:
    chosen, reason = Action[options.policy.upper()], describe(view)
    if any(kind_of(name) == DONE for name in view.claims):
        return Verdict(Action.DROP, key)
    if view.claims:
        verdict = Verdict(chosen, key, reason, max(claim.ttl for claim in view.claims.values()))
        return _spare_other_contexts(
            verdict, context, [signer_of(c)[1] for c in view.claims.values()]
        )
    labels = [(holder.owner, read_label(holder.label)) for holder in view.holders]
    ahead = [who for owner, who in labels if who.finishing or delivery.succeeds(owner, who.id)]
    if any(label.task for label in ahead):
        return Verdict(Action.FOLLOW, key, reason)
    # Only a run is a reason to skip: those in line may be copies, or dead.
    must_run = ahead or delivery.retries or len(labels) < options.limit
    if has_waited or (chosen is Action.SKIP and must_run):
        return Verdict(Action.WAIT, key, reason)
    return _spare_other_contexts(Verdict(chosen, key, reason), context, [who for _, who in labels])


def _spare_other_contexts(verdict: Verdict, context: CallContext, runs: list[Label]) -> Verdict:
    """Another tenant's run is no reason to skip."""
    if verdict.action is not Action.SKIP:
        return verdict
    names = min((differences(context, run.context) for run in runs), key=len)
    return verdict._replace(action=Action.WAIT, differs_in=names) if names else verdict


def barriers(options: Options, delivery: Delivery, acks_late: bool) -> list[str]:
    """The names of the claims that may keep this call out."""
    names = [f"{DONE}-{delivery.identity}"] if delivery.identity else []
    if not delivery.retries:
        if options.retry_claim:
            names.append(options.retry_claim)
        # A run that crashed must not be skipped. Under the other policies it only waits.
        may_have_crashed = delivery.redelivered and acks_late
        if options.min_hold and not (may_have_crashed and options.policy == "skip"):
            names.append(options.closed_claim)
    return names


def passes(delivery: Delivery, context: CallContext, barrier: Claim) -> bool:
    kind = kind_of(barrier.name)
    if kind == DONE:
        # Without a send id, only the broker's word tells a copy from an id sent again.
        return not (delivery.header.send or delivery.redelivered or barrier.value == "copy")
    owner, label = signer_of(barrier)
    if kind == CLOSED and delivery.is_named(label.id) and owner not in delivery.header.after:
        # An id that is sent again on purpose is a fresh call.
        return label.attempt == delivery.identity and (delivery.redelivered or delivery.has_tried)
    if kind == RETRY and differences(context, label.context):
        return True
    return delivery.succeeds(owner, label.id)
