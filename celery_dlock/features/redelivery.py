"""Records that a call has finished, so that a copy of its message does not run it again."""

from collections.abc import Sequence

from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Action, Obstacle
from celery_dlock.execution.feature import Feature
from celery_dlock.stores.base import ABSENT, Claim, Conditions, Removal

DONE = "done"
RUNNING = "running"
RECORD_MARGIN = 300
CHECK_ORIGINAL_EVERY = 0.5


class Redelivery(Feature):
    claims = {DONE: "an attempt has finished"}

    def applies_to(self, attempt: Attempt) -> bool:
        return bool(attempt.delivery.identity)

    def conditions(self, attempt: Attempt) -> Conditions:
        return {_record_name(attempt): ABSENT}

    def obstacle(self, attempt: Attempt, claim: Claim) -> Obstacle | None:
        delivery = attempt.delivery
        # Without a send id, this may be a task id that was sent again on purpose.
        if delivery.header.send or delivery.redelivered or claim.value == "copy":
            return Obstacle("it is a copy of a finished run", action=Action.DROP)
        return None

    def claims_at_end(self, attempt: Attempt) -> Sequence[Claim]:
        if not _may_have_copies(attempt):
            return ()
        value = "copy" if attempt.delivery.redelivered else "original"
        return [Claim(_record_name(attempt), value, _lifetime(attempt))]


class RunningOriginal(Feature):
    """Under a limit above 1, the key alone would let a copy run beside its original."""

    claims = {RUNNING: ""}

    def applies_to(self, attempt: Attempt) -> bool:
        is_shared = attempt.options.lock_limit > 1
        return is_shared and bool(attempt.delivery.identity) and _may_have_copies(attempt)

    def conditions(self, attempt: Attempt) -> Conditions:
        return {_running_name(attempt): ABSENT}

    def obstacle(self, attempt: Attempt, claim: Claim) -> Obstacle | None:
        if any(holder.owner == claim.value for holder in attempt.store.read(attempt.key).holders):
            return Obstacle("held by its original", CHECK_ORIGINAL_EVERY, action=Action.FOLLOW)
        # The original has died. If the call passed the claim, so could another copy beside it.
        attempt.store.write(attempt.key, [Removal(claim.name, claim.value)])
        return Obstacle("left by its original", action=Action.FOLLOW)

    def claims_at_grant(self, attempt: Attempt, owner: str) -> Sequence[Claim]:
        return [Claim(_running_name(attempt), owner, _lifetime(attempt))]

    def claims_at_end(self, attempt: Attempt) -> Sequence[Claim]:
        return [Removal(_running_name(attempt), attempt.hold.owner)] if attempt.hold else ()


def _lifetime(attempt: Attempt) -> float:
    """A copy can turn up this long after the run."""
    return 2 * attempt.settings.visibility_timeout + RECORD_MARGIN


def _running_name(attempt: Attempt) -> str:
    return f"{RUNNING}-{attempt.delivery.identity}"


def _record_name(attempt: Attempt) -> str:
    return f"{DONE}-{attempt.delivery.identity}"


def _may_have_copies(attempt: Attempt) -> bool:
    """Whether the message was unacknowledged for so long that the broker may deliver it again."""
    task, delivery = attempt.task, attempt.delivery
    return bool(
        task.acks_late
        or task.rate_limit
        or delivery.redelivered
        or delivery.has_eta
        or delivery.has_tried
        or delivery.in_pool_queue > attempt.settings.visibility_timeout / 2
    )
