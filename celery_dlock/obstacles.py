"""Words for whatever is in a call's way."""

from celery_dlock.claims import CLOSED, RETRY, kind_of, signer_of
from celery_dlock.leases.label import name_of, read_label
from celery_dlock.stores.base import Snapshot

IN_LINE = "others are in line for it"


def describe(view: Snapshot) -> str:
    for name, claim in view.claims.items():
        if kind_of(name) == RETRY:
            return f"kept for the retry of {signer_of(claim)[1].id}"
        if kind_of(name) == CLOSED:
            return f"closed for another {claim.ttl:.1f} s by the run of {signer_of(claim)[1].id}"
    if not view.holders:
        return IN_LINE
    label = read_label(view.holders[0].label)
    others = f" and {len(view.holders) - 1} more" if len(view.holders) > 1 else ""
    return f"held by {name_of(label.task, label.id)} on {label.host} (pid {label.pid}){others}"
