"""The claims of a unique call that has not started, by which it stands for equal sends."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from celery import Celery

from celery_dlock.config.options import is_locked
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockError
from celery_dlock.execution.feature import kind_of
from celery_dlock.keys import checked_key
from celery_dlock.leases.events import logger
from celery_dlock.messages.header import Header
from celery_dlock.stores.base import ABSENT, Claim, Removal, Store

SENDING, QUEUED, TERMS, ALIVE = "sending", "queued", "terms", "alive"
# Without its terms, a queued call would pass for one that never expires.
TERMS_OUTLIVE_BY = 1
# While Redlock's servers disagree and one is down, a conditional write can fail for ever.
MAX_CONFLICTS = 10
PURGE_BATCH = 500


class Terms(NamedTuple):
    """What decides, beside its due time, whether a queued call will serve another send."""

    is_publishing: bool = False
    """The broker may not have the message yet, so equal sends wait for the outcome."""
    expires: float = 0
    epoch: str | None = None
    """That of the store at the send. A failover can bring back a claim that was removed."""
    worker: str = ""
    """The worker that has the message. If it dies, the broker may hide the message for an hour."""
    must_run: bool = False
    """A send that had to run was dropped for this call, so this one may not give up."""


def terms_claim(call: str, task_id: str, terms: Terms, lifetime: float) -> Claim:
    given = {n: value for n, value in terms._asdict().items() if value != Terms._field_defaults[n]}
    return Claim(f"{TERMS}-{call}", f"{json.dumps(given)} {task_id}", lifetime)


@lru_cache(64)
def _read_terms(text: str) -> Terms:
    fields = json.loads(text)
    return Terms(**{name: fields[name] for name in Terms._fields if name in fields})


def read(claim: Claim) -> tuple[float, str]:
    """The due time and the task id in a `queued` claim."""
    due, _, task_id = claim.value.partition(" ")
    return float(due), task_id


def names_of(call: str) -> list[str]:
    return [f"{QUEUED}-{call}", f"{TERMS}-{call}"]


def all_names(header: Header) -> list[str]:
    """In the order of removal: once the first is gone, the sender cannot write the others."""
    return [f"{SENDING}-{header.send}", *names_of(header.call)]


def removals(header: Header, task_id: str) -> list[Claim]:
    """Each value ends with the task id, which spares the claims of a later, equal call."""
    return [Removal(name, task_id) for name in all_names(header)]


class Queued:
    """The call of one digest that is queued or being published, as the store showed it."""

    id = ""
    """Empty if there is none."""
    due = 0.0
    terms = Terms()

    def __init__(self, key: str, call: str, claims: Mapping[str, Claim]) -> None:
        self.key, self.call, self._claims = key, call, claims
        queued, terms = map(claims.get, names_of(call))
        if queued:
            self.due, self.id = read(queued)
            self._lifetime = queued.ttl
        if terms:
            text, _, task_id = terms.value.rpartition(" ")
            # Terms with another id were left by a worker that knows only the `queued` claim.
            if task_id == self.id or (_read_terms(text).is_publishing and not queued):
                self.id, self.terms = task_id, _read_terms(text)

    @classmethod
    def of(cls, store: Store, header: Header) -> "Queued":
        key = checked_key(header.key)
        # Terms first: ZooKeeper reads in order, and a sender may write both claims in between.
        return cls(key, header.call, store.read(key, names_of(header.call)[::-1]).claims)

    def replace(self, store: Store, claims: list[Claim]) -> bool:
        """Write claims, unless the queued call has changed since it was read."""
        seen = {n: self._claims.get(n, Claim(n, ABSENT)).value for n in names_of(self.call)}
        return store.write(self.key, claims, provided=seen)

    def amend(self, store: Store, **changes: Any) -> bool:
        terms, lifetime = self.terms._replace(**changes), self._lifetime + TERMS_OUTLIVE_BY
        return self.replace(store, [terms_claim(self.call, self.id, terms, lifetime)])

    def terms_to_keep(self) -> list[Claim]:
        """A call that must run still must, after an equal one has taken over its claims."""
        if not self.terms.must_run:
            return []
        return [Claim(f"{TERMS}-{self.id}", "must_run", self._lifetime)]

    def is_coming(self, store: Store) -> bool:
        """Whether its message can still be expected to run soon."""
        terms = self.terms
        if terms.epoch is not None and terms.epoch != store.epoch(self.key):
            return False
        if not terms.worker:
            return True
        # A closed connection shows a killed process at once, and a lapsed claim a dead machine.
        key = worker_key(terms.worker)
        return store.is_present(key) and ALIVE in store.read(key, [ALIVE]).claims


def worker_key(worker: str) -> str:
    return f"worker:{worker}"


def withdraw(store: Store, header: Header, task_id: str) -> bool:
    """Let no more sends be dropped for a call that is about to give up. False if it must run."""
    # `sending` goes first, so that a sender who is still publishing makes no claim afterwards.
    store.write(checked_key(header.key), removals(header, task_id)[:1])
    for _ in range(MAX_CONFLICTS):
        queued = Queued.of(store, header)
        if queued.id != task_id:
            return not store.read(queued.key, [f"{TERMS}-{task_id}"]).claims
        if queued.terms.must_run:
            break
        if queued.replace(store, removals(header, task_id)):
            return True
    return False


def remove_all(app: Celery) -> None:
    """After a purge. A claim does not say in which queue its message is, so all of them go."""
    if not any(is_locked(task) and task.unique for task in list(app.tasks.values())):
        return
    try:
        store = runtime_of(app).leases.store
        for key, snapshot in list(store.scan()):
            names = [name for name in snapshot.claims if kind_of(name) in (SENDING, QUEUED, TERMS)]
            # A sender that was publishing during the scan may have written `queued` since.
            names += [n.replace(TERMS, QUEUED, 1) for n in names if kind_of(n) == TERMS]
            for start in range(0, len(names), PURGE_BATCH):
                store.write(key, [Removal(name) for name in names[start : start + PURGE_BATCH]])
    except LockError as error:
        logger.warning("Sends may be dropped for purged calls, until unique_for is over. %s", error)
