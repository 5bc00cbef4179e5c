"""The claims that the task layer makes, and words for whatever is in a call's way."""

from celery_dlock.locking.label import Label, read_label
from celery_dlock.stores.base import Claim, View

# A claim's name is one of these, a dash, and a digest. docs/formats.md has their values.
DONE = "done"
RETRY = "retry"
CLOSED = "closed"
SENDING = "sending"
QUEUED = "queued"
TICK = "tick"
POINTER = "pointer"
PROBE = "probe"

IN_LINE = "others are in line for it"


def kind_of(claim_name: str) -> str:
    return claim_name.partition("-")[0]


def signature(owner: str, label: str) -> str:
    """The value of a `retry` or `closed` claim."""
    return f"{owner} {label}"


def signer_of(claim: Claim) -> tuple[str, Label]:
    """The owner and the label of the hold that made such a claim."""
    owner, _, label = claim.value.partition(" ")
    return owner, read_label(label)


def describe(view: View) -> str:
    for name, claim in view.claims.items():
        if kind_of(name) == RETRY:
            return f"kept for the retry of {signer_of(claim)[1].id}"
        if kind_of(name) == CLOSED:
            return f"closed for another {claim.ttl:.1f} s by the run of {signer_of(claim)[1].id}"
    if not view.holders:
        return IN_LINE
    label = read_label(view.holders[0].label)
    others = f" and {len(view.holders) - 1} more" if len(view.holders) > 1 else ""
    who = f"{label.task}[{label.id}]" if label.task else "a Lock"
    return f"held by {who} on {label.host} (pid {label.pid}){others}"
