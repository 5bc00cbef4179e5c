"""The kinds of claims that the task layer makes, and their values. See docs/formats.md."""

from celery_dlock.leases.label import Label, read_label
from celery_dlock.stores.base import Claim

# A claim's name is its kind, and perhaps a dash and what it is about.
DONE = "done"
RETRY = "retry"
CLOSED = "closed"
SENDING = "sending"
QUEUED = "queued"
TERMS = "terms"
ALIVE = "alive"
REVOKED = "revoked"
TICK = "tick"
POINTER = "pointer"
PROBE = "probe"


def kind_of(claim_name: str) -> str:
    return claim_name.partition("-")[0]


def signed_by(owner: str, label: str) -> str:
    """The value of a `retry` or `closed` claim."""
    return f"{owner} {label}"


def signer_of(claim: Claim) -> tuple[str, Label]:
    """The owner and the label of the hold that made such a claim."""
    owner, _, label = claim.value.partition(" ")
    return owner, read_label(label)


def queued_value(due: float, task_id: str) -> str:
    return f"{due} {task_id}"


def read_queued(claim: Claim) -> tuple[float, str]:
    due, _, task_id = claim.value.partition(" ")
    return float(due), task_id
