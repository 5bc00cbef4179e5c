"""Claims that say a call is coming: made by its sender, removed when it starts or is revoked.

A revoke knows only the task id, so each such call leaves a pointer under its id.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from celery import Celery

from celery_dlock.claims import POINTER, QUEUED, RETRY, REVOKED, SENDING, TERMS, kind_of
from celery_dlock.config.options import Options
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockError, StoreUnavailable
from celery_dlock.features.unique import queued
from celery_dlock.keys import checked_key
from celery_dlock.leases.events import logger
from celery_dlock.leases.label import label_id
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import Claim, Removal, Store

PURGE_BATCH = 500


def make(
    store: Store,
    task_id: str,
    key: str,
    claims: Sequence[Claim],
    promised: Sequence[str],
    lifetime: float,
) -> None:
    """Write claims, and a pointer to the names that a revoke must free."""
    pointer = Claim(POINTER, json.dumps([key, *promised]), lifetime)
    writes: dict[str, Sequence[Claim]] = {_key_of(task_id): [pointer]}
    writes[key] = [*writes.get(key, ()), *claims]
    store.write_many(writes)


def removals(options: Options, delivery: Delivery) -> list[Claim]:
    """Of the claims that said this call was coming."""
    header = delivery.header
    claims = queued.removals(header, label_id(delivery.id)) if header.call else []
    if delivery.retries and options.retry_claim:
        claims.append(Removal(options.retry_claim))
    return claims


def retire(store: Store, delivery: Delivery, key: str) -> None:
    """Remove the pointer of a call whose promises on `key` are kept."""
    with suppress(StoreUnavailable):
        if delivery.header.key in ("", key):
            store.write(_key_of(delivery.id), [Removal(POINTER)])
        else:
            # Its sender had another key for it, and would drop calls for one that has run.
            _free(store, label_id(delivery.id))


def free(app: Celery, task_ids: Iterable[str]) -> None:
    """For calls that will not run."""
    with suppress(LockError):
        store = runtime_of(app).leases.store
        for task_id in task_ids:
            _free(store, task_id)


def revoke(app: Celery, task_ids: Sequence[str]) -> None:
    """A call that is running has no claims left to free, so it is marked."""
    with suppress(LockError):
        store = runtime_of(app).leases.store
        for task_id in task_ids if _has_unique_tasks(app) else ():
            store.write(_key_of(task_id), [Claim(REVOKED, "yes", store.lease)])
        free(app, task_ids)


def is_revoked(store: Store, task_id: str) -> bool:
    return REVOKED in store.read(_key_of(task_id), [REVOKED]).claims


def _has_unique_tasks(app: Celery) -> bool:
    return any(
        hasattr(type(task), "lock_options") and task.unique for task in tuple(app.tasks.values())
    )


def free_purged(app: Celery) -> None:
    """A claim does not say where its message is, so a purge ends those of all queued calls."""
    if not _has_unique_tasks(app):
        return
    try:
        store = runtime_of(app).leases.store
        for key, view in list(store.scan()):
            names = [name for name in view.claims if kind_of(name) in (SENDING, QUEUED, TERMS)]
            # With its terms, because a sender may have written it since the survey.
            names += [n.replace(TERMS, QUEUED, 1) for n in names if kind_of(n) == TERMS]
            for start in range(0, len(names), PURGE_BATCH):
                store.write(key, [Removal(name) for name in names[start : start + PURGE_BATCH]])
    except LockError as error:
        logger.warning("Sends may be dropped for purged calls, until unique_for is over. %s", error)


def _free(store: Store, task_id: str) -> None:
    if pointer := store.read(_key_of(task_id), [POINTER]).claims.get(POINTER):
        key, *names = json.loads(pointer.value)
        store.write(key, [Removal(n, "" if kind_of(n) == RETRY else task_id) for n in names])
        store.write(_key_of(task_id), [Removal(POINTER)])


def _key_of(task_id: str) -> str:
    return checked_key(f"id:{task_id}")
