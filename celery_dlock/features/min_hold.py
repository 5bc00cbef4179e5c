"""`lock_min_hold`: for a time after a run starts, its key is closed to fresh calls of the task."""

from collections.abc import Sequence

from celery_dlock.config.options import Options
from celery_dlock.errors import ConfigurationError
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Obstacle
from celery_dlock.execution.feature import Feature, signed_claim, signer_of, signing_call
from celery_dlock.leases.label import Label, label_id
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import ABSENT, Claim, Conditions

CLOSED = "closed"


class MinHold(Feature):
    claims = {CLOSED: "closed by lock_min_hold for another {time}"}

    def check(self, options: Options) -> None:
        if options.lock_min_hold and options.lock_limit > 1:
            raise ConfigurationError("lock_min_hold needs a lock_limit of 1.")

    call_behind = staticmethod(signing_call)

    def applies_to(self, attempt: Attempt) -> bool:
        return bool(attempt.options.lock_min_hold)

    def claims_at_grant(self, attempt: Attempt, owner: str) -> Sequence[Claim]:
        return [signed_claim(_name(attempt), owner, attempt.label, attempt.options.lock_min_hold)]

    def conditions(self, attempt: Attempt) -> Conditions:
        # A run that crashed must not be skipped. Under the other policies it only waits.
        may_have_crashed = attempt.delivery.redelivered and attempt.task.acks_late
        if attempt.delivery.retries or (may_have_crashed and attempt.policy == "skip"):
            return {}
        return {_name(attempt): ABSENT}

    def obstacle(self, attempt: Attempt, claim: Claim) -> Obstacle | None:
        owner, run = signer_of(claim)
        reason = f"closed for another {claim.ttl:.1f} s by the run of {run.id}"
        is_fresh = _is_fresh(attempt.delivery, owner, run)
        return Obstacle(reason, claim.ttl, run.context) if is_fresh else None


def _is_fresh(delivery: Delivery, owner: str, run: Label) -> bool:
    """Whether the call is neither a successor of the run that closed the key, nor a copy of it."""
    if run.id != label_id(delivery.id) or owner in delivery.header.after:
        return not delivery.is_successor_of(owner, run.id)
    # Without a send id, this may be a task id that was sent again on purpose.
    may_be_copy = delivery.header.send or delivery.redelivered or delivery.has_tried
    return not (may_be_copy and run.attempt == delivery.identity)


def _name(attempt: Attempt) -> str:
    return f"{CLOSED}-{attempt.options.tag}"
