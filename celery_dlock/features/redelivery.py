"""Records that a call has finished, so that a copy of its message does not run it again."""

from collections.abc import Sequence

from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Action, Obstacle
from celery_dlock.execution.feature import Feature
from celery_dlock.stores.base import ABSENT, Claim, Conditions

DONE = "done"
RECORD_MARGIN = 300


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
        # A copy can turn up this long after the run.
        lifetime = 2 * attempt.settings.visibility_timeout + RECORD_MARGIN
        value = "copy" if attempt.delivery.redelivered else "original"
        return [Claim(_record_name(attempt), value, lifetime)]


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
