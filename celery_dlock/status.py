"""Who holds a key and who waits for it, for people and their scripts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery import Celery
from celery.canvas import Signature

from celery_dlock.compat.tasks import current_app
from celery_dlock.config.options import is_locked
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import ConfigurationError
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.feature import feature_of, kind_of, wording_of
from celery_dlock.keys import checked_key
from celery_dlock.leases.label import read_label
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import Claim, Holder, Snapshot


@dataclass(frozen=True)
class HolderStatus:
    task: str | None
    id: str | None
    host: str
    pid: int
    token: int
    age: float
    lease_left: float | None


@dataclass(frozen=True)
class WaiterStatus:
    task: str | None
    id: str | None
    host: str
    pid: int


@dataclass(frozen=True)
class ClaimStatus:
    kind: str
    task: str | None
    id: str | None
    expires_in: float


@dataclass(frozen=True)
class KeyStatus:
    key: str
    holders: list[HolderStatus]
    waiting: int
    waiters: list[WaiterStatus]
    """The first ten of each process that waits."""
    claims: list[ClaimStatus]


def key_status(call: Signature | str, *, app: Celery | None = None) -> KeyStatus:
    """The state of a key, given as text or as a call such as `sync.s(42)`."""
    if isinstance(call, str):
        key, store = checked_key(call), runtime_of(app or current_app()).leases.store
        return status_of(key, store.read(key))
    attempt = attempt_for(call)
    return status_of(attempt.key, attempt.store.read(attempt.key, list(attempt.conditions())))


def attempt_for(call: Any) -> Attempt:
    """As if the call were made inline, here and now."""
    if not isinstance(call, Signature) or not is_locked(call.type):
        raise ConfigurationError("Give a key as text, or a locked task's call such as task.s(42).")
    delivery = Delivery.of_inline_call(call.type.app, {"headers": call.options.get("headers")})
    return Attempt(call.type, delivery, call.args, call.kwargs)


def all_keys(app: Celery) -> Iterator[KeyStatus]:
    for key, snapshot in runtime_of(app).leases.store.scan():
        if (status := status_of(key, snapshot)).claims or snapshot.holders or snapshot.queue:
            yield status


def status_of(key: str, snapshot: Snapshot) -> KeyStatus:
    entries = [read_label(label) for label in snapshot.queue]
    waiters = [
        WaiterStatus(task or None, id or None, entry.host, entry.pid)
        for entry in entries
        for task, id in entry.next
    ]
    shown = [claim for claim in snapshot.claims.values() if wording_of(claim.name)]
    claims = sorted(map(_claim, shown), key=lambda c: (c.kind, c.expires_in))
    waiting = sum(entry.waiting for entry in entries)
    return KeyStatus(key, list(map(_holder, snapshot.holders)), waiting, waiters, claims)


def _holder(holder: Holder) -> HolderStatus:
    task, id, host, pid, *_ = read_label(holder.label)
    return HolderStatus(task or None, id or None, host, pid, *holder[2:])


def _claim(claim: Claim) -> ClaimStatus:
    task, id = feature_of(claim.name).call_behind(claim)
    return ClaimStatus(kind_of(claim.name), task, id or None, claim.ttl)
