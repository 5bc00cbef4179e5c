"""Claims that say a call is coming, and freeing them when it is revoked.

A revoke knows only the task id, so each such call leaves a pointer under its id.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from celery import Celery

from celery_dlock.errors import LockError
from celery_dlock.headers import Header
from celery_dlock.keys import checked_key
from celery_dlock.obstacles import POINTER, QUEUED, SENDING
from celery_dlock.runtime import runtime_of
from celery_dlock.stores.base import Claim, Store


def unique_names(header: Header) -> list[str]:
    """In the order of removal: once the first is gone, the sender cannot write the second."""
    return [f"{SENDING}-{header.send}", f"{QUEUED}-{header.call}"]


def _key_of(task_id: str) -> str:
    return checked_key(f"id:{task_id}")


def point(store: Store, task_id: str, key: str, names: Sequence[str], lifetime: float) -> None:
    store.write(_key_of(task_id), [Claim(POINTER, json.dumps([key, *names]), lifetime)])


def unpoint(store: Store, task_id: str) -> None:
    store.write(_key_of(task_id), [Claim(POINTER)])


def free(app: Celery, task_ids: Iterable[str]) -> None:
    with suppress(LockError):
        store = runtime_of(app).keeper.store
        for task_id in task_ids:
            if pointer := store.read(_key_of(task_id), [POINTER]).claims.get(POINTER):
                key, *names = json.loads(pointer.value)
                store.write(key, [Claim(name) for name in names])
                unpoint(store, task_id)
