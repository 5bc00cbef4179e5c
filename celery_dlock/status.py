"""Who holds a key and who waits for it, for people and their scripts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery import Celery
from celery.canvas import Signature

from celery_dlock import internals
from celery_dlock.claims import (
    ALIVE,
    CLOSED,
    POINTER,
    QUEUED,
    RETRY,
    REVOKED,
    TERMS,
    kind_of,
    read_queued,
    signer_of,
)
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import ConfigurationError
from celery_dlock.keys import checked_key
from celery_dlock.leases.label import read_label
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import Claim, Holder, Snapshot
from celery_dlock.task import LockedTask

_BOOKKEEPING = (POINTER, TERMS, ALIVE, REVOKED)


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
    app, key = resolve(call, app)
    names = []
    if not isinstance(call, str):
        options = call.type.lock_options
        names = [name for name in (options.retry_claim, options.closed_claim) if name]
    return status_of(key, runtime_of(app).leases.store.read(key, names))


def resolve(call: Any, app: Celery | None) -> tuple[Celery, str]:
    if isinstance(call, str):
        return app or internals.current_app(), checked_key(call)
    if not isinstance(call, Signature) or not isinstance(call.type, LockedTask):
        raise ConfigurationError("Give a key as text, or a locked task's call such as task.s(42).")
    headers = Delivery.of_local_call(call.type.app, call.options).custom_headers
    return call.type.app, call.type.lock_options.keys.key(call.args, call.kwargs, headers)


def all_keys(app: Celery) -> Iterator[KeyStatus]:
    for key, view in runtime_of(app).leases.store.scan():
        if (status := status_of(key, view)).claims or view.holders or view.queue:
            yield status


def status_of(key: str, view: Snapshot) -> KeyStatus:
    places = [read_label(label) for label in view.queue]
    waiters = [
        WaiterStatus(task or None, id or None, place.host, place.pid)
        for place in places
        for task, id in place.next
    ]
    shown = [claim for claim in view.claims.values() if kind_of(claim.name) not in _BOOKKEEPING]
    claims = sorted(map(_claim, shown), key=lambda c: (c.kind, c.expires_in))
    waiting = sum(place.waiting for place in places)
    return KeyStatus(key, list(map(_holder, view.holders)), waiting, waiters, claims)


def _holder(holder: Holder) -> HolderStatus:
    task, id, host, pid, *_ = read_label(holder.label)
    return HolderStatus(task or None, id or None, host, pid, *holder[2:])


def _claim(claim: Claim) -> ClaimStatus:
    kind = kind_of(claim.name)
    if kind in (RETRY, CLOSED):
        label = signer_of(claim)[1]
        return ClaimStatus(kind, label.task, label.id or None, claim.ttl)
    return ClaimStatus(kind, None, read_queued(claim)[1] if kind == QUEUED else None, claim.ttl)
