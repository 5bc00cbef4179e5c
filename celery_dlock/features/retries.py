"""A task's own retry: under "skip", the key is kept for it, so that no fresh call repeats it."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery import Task

from celery_dlock.errors import ConfigurationError
from celery_dlock.execution.attempt import AFTER_THE_BODY, Attempt
from celery_dlock.execution.decision import Obstacle
from celery_dlock.execution.feature import Feature, Publish, signed_claim, signer_of, signing_call
from celery_dlock.execution.guards import running_attempt
from celery_dlock.features import revocation
from celery_dlock.messages.context import differences
from celery_dlock.messages.header import Header, publish_with
from celery_dlock.messages.outgoing import due_of, lifetime_of
from celery_dlock.stores.base import ABSENT, Claim, Conditions, Removal

RETRY = "retry"


class Retries(Feature):
    claims = {RETRY: "kept for the retry of {id}, for up to {time}"}

    call_behind = staticmethod(signing_call)

    def handles_send(self, task: Task, options: Mapping[str, Any]) -> bool:
        if not (options.get("retries") and (attempt := running_attempt()) and attempt.hold):
            return False
        delivery = attempt.delivery
        is_same_call = bool(delivery.identity) and options.get("task_id") == delivery.id
        return is_same_call and options["retries"] > delivery.retries

    def send(self, task: Task, publish: Publish, args: Any, kwargs: Any, /, **options: Any) -> Any:
        attempt = running_attempt()
        assert attempt and attempt.hold
        delivery, hold = attempt.delivery, attempt.hold
        # With the same send id, the retries that two copies schedule are copies of each other.
        header = Header(delivery.header.send, policy=delivery.header.policy)
        result = publish_with(header, delivery.id, publish, args, kwargs, **options)
        # Written now and not at the release, so that a crash in between repeats no retry.
        claims = attempt.claims_at_end()
        with AFTER_THE_BODY:
            if _keeps_key(attempt) and _has_same_key(attempt, args, kwargs) and not hold.lost:
                ttl = lifetime_of(attempt.task, options, due_of(attempt.task, options))
                kept = signed_claim(_name(attempt), hold.owner, attempt.label, ttl)
                attempt.store.write(attempt.key, [*claims, kept])
                revocation.write_pointer(attempt.store, delivery.id, attempt.key, [kept.name], ttl)
            elif claims:
                attempt.store.write(attempt.key, claims)
        return result

    def applies_to(self, attempt: Attempt) -> bool:
        return _keeps_key(attempt)

    def conditions(self, attempt: Attempt) -> Conditions:
        return {} if attempt.delivery.retries or attempt.must_run else {_name(attempt): ABSENT}

    def obstacle(self, attempt: Attempt, claim: Claim) -> Obstacle | None:
        owner, run = signer_of(claim)
        is_successor = attempt.delivery.is_successor_of(owner, run.id)
        if is_successor or differences(attempt.context, run.context):
            return None
        return Obstacle(f"kept for the retry of {run.id}", claim.ttl, run.context)

    def claims_at_grant(self, attempt: Attempt, owner: str) -> Sequence[Claim]:
        return [Removal(_name(attempt))] if attempt.delivery.retries else ()

    def claims_at_end(self, attempt: Attempt) -> Sequence[Claim]:
        return () if attempt.hold else self.claims_at_grant(attempt, "")

    def after_waiting(self, attempt: Attempt) -> None:
        if attempt.delivery.retries:
            revocation.remove_pointer(attempt)


def _keeps_key(attempt: Attempt) -> bool:
    return attempt.policy == "skip" and bool(attempt.options.lock_limit == 1)


def _name(attempt: Attempt) -> str:
    return f"{RETRY}-{attempt.options.tag}"


def _has_same_key(attempt: Attempt, args: Any, kwargs: Any) -> bool:
    """A retry can be given other arguments."""
    try:
        key = attempt.options.keys.key(args or (), kwargs or {}, attempt.delivery.custom_headers)
    except ConfigurationError:
        return False
    return bool(key == attempt.key)
