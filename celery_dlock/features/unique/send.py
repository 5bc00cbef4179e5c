"""Finds the original of a send, or else makes that send the original for later ones.

When in doubt the call is sent, because the worker still keeps equal calls from overlapping.
"""

import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from time import monotonic, sleep, time
from typing import Any

from celery import Task, uuid

from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.execution.guards import running_attempt
from celery_dlock.features import revocation
from celery_dlock.features.unique import queued
from celery_dlock.features.unique.equality import call_digest
from celery_dlock.features.unique.queued import QUEUED, Queued, Terms, terms_claim
from celery_dlock.keys import Headers, Unstable
from celery_dlock.leases.hold import held_here
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import read_label
from celery_dlock.leases.manager import RENEW_EVERY
from celery_dlock.messages.header import Header
from celery_dlock.messages.outgoing import due_of, expiry_of, lifetime_of
from celery_dlock.stores.base import Claim, Removal, Snapshot, Store

PUBLISH_WITHIN = 5
"""How long equal sends wait for the outcome of a publish, whose sender may have died."""
LONGEST_PAUSE = 0.02
SIMULTANEOUS_WITHIN = 1.0

PublishAs = Callable[[str, Header], object]
"""Publishes the call with this task id and header."""
Outcome = tuple[str | None, Any]
"""The id of an original that will serve the call, or else what publishing it has returned."""

_avoid_until: dict[Store, float] = {}


class UniqueSend:
    _after: tuple[str, ...] = ()

    def __init__(self, task: Task, options: Mapping[str, Any], task_id: str = "") -> None:
        self._task, self._options, self._given_id = task, options, task_id
        self._leases = runtime_of(task.app).leases
        self._store = self._leases.store

    def send(self, args: Any, kwargs: Any, headers: Headers, publish: PublishAs) -> Outcome:
        started, has_claims = monotonic(), False
        try:
            if started >= _avoid_until.get(self._store, 0):
                self._examine(args, kwargs, headers)
                if original := self._find_original_or_claim():
                    return original, None
                has_claims = True
        except (Unstable, ConfigurationError, TimeoutError):
            pass
        except StoreUnavailable:
            # Leave the store alone for a while, so that it takes at most a fifth of our time.
            _avoid_until[self._store] = monotonic() + 4 * (monotonic() - started)
        if has_claims:
            return None, self._publish_as_original(publish)
        return None, publish(self._id, Header(new_id()))

    def _examine(self, args: Any, kwargs: Any, headers: Headers) -> None:
        task, options = self._task, self._options
        self._key = task.lock_options.keys.key(args, kwargs, headers)
        call = call_digest(task, self._key, args, kwargs, options, headers)
        # A name for each kind of send, so that a call for now leaves the claim of a delayed one.
        self._calls = immediate, delayed = call, f"{call}-delayed"
        self._may_be_skipped = task.lock_options.policy_for(options.get("on_contention")) == "skip"
        self._is_successor = (self._leases, self._key) in held_here()
        self._due, self._expires = due_of(task, options), expiry_of(task, options)
        self._call = delayed if self._due else immediate

    @cached_property
    def _id(self) -> str:
        return self._given_id or uuid()

    @cached_property
    def _header(self) -> Header:
        return Header(new_id(), self._after, call=self._call, key=self._key)

    def _find_original_or_claim(self) -> str | None:
        """The id of a call that will serve this one, or None once this one may be published."""
        names = [name for call in self._calls for name in queued.names_of(call)]
        give_up, pause, conflicts = monotonic() + PUBLISH_WITHIN + 1, 0.001, 0
        while monotonic() < give_up and conflicts < queued.MAX_CONFLICTS:
            snapshot = self._store.read(self._key, names)
            if running := self._running_original(snapshot):
                return running
            found = {call: Queued(self._key, call, snapshot.claims) for call in self._calls}
            former = found[self._call]
            if original := next(filter(self._is_served_by, found.values()), None):
                if self._rely_on(original):
                    return original.id
                conflicts += 1
            elif not former.terms.is_publishing or former.id == self._id:
                if self._claim(former):
                    return None
                conflicts += 1
            sleep(random.uniform(0, pause))
            pause = min(2 * pause, LONGEST_PAUSE)
        raise TimeoutError

    def _running_original(self, snapshot: Snapshot) -> str | None:
        if not self._may_be_skipped or self._due or self._is_successor:
            return None
        for holder in snapshot.holders:
            label, lease = read_label(holder.label), self._store.lease
            # A holder that has missed its renewals may be dead, and would never give a result.
            is_silent = (holder.lease_left or lease) < lease * (1 - 2 * RENEW_EVERY)
            if label.call not in self._calls or label.finishing or is_silent:
                continue
            if not revocation.is_revoked(self._store, label.id):
                return label.id
            # A terminated run takes a moment to end, and must not get this call skipped.
            self._after = (holder.owner,)
        return None

    def _is_served_by(self, other: Queued) -> bool:
        if not other.id or other.terms.is_publishing or revocation.is_pending(other.id):
            return False
        now = time()
        due, other_due = max(self._due, now), max(other.due, now)
        if other_due > due + _leeway(due - now):
            return False
        expires = self._expires
        if self._continues_a_loop():
            # The other call is the loop's next turn, and needs only as much time to start.
            expires = expires and expires - (due - other_due)
        elif due - other_due > self._task.lock_options.unique_for:
            return False
        if other.terms.expires and not 0 < expires <= other.terms.expires + _leeway(expires - now):
            return False
        return other.is_coming(self._store)

    def _continues_a_loop(self) -> bool:
        attempt = running_attempt()
        return self._is_successor and attempt is not None and attempt.task is self._task

    def _rely_on(self, original: Queued) -> bool:
        """If this send could not have been skipped, its original must not be skipped either."""
        must_run = self._is_successor or (self._may_be_skipped and self._due)
        return not must_run or original.terms.must_run or original.amend(self._store, must_run=True)

    def _claim(self, former: Queued) -> bool:
        """Become the only sender of this call, by a claim that lapses soon if this process dies."""
        sending, *_ = names = queued.all_names(self._header)
        self._lifetime = lifetime_of(self._task, self._options, self._due)
        self._epoch = self._store.epoch(self._key)
        claims = [
            Claim(sending, self._id, self._lifetime),
            Removal(f"{QUEUED}-{self._call}"),
            terms_claim(self._call, self._id, Terms(is_publishing=True), PUBLISH_WITHIN),
            *former.terms_to_keep(),
        ]
        if not former.replace(self._store, claims):
            return False
        revocation.write_pointer(self._store, self._id, self._key, names, self._lifetime)
        return True

    def _publish_as_original(self, publish: PublishAs) -> object:
        """The call becomes an original only once the broker has taken its message."""
        is_queued = False
        try:
            result = publish(self._id, self._header)
            with suppress(StoreUnavailable):
                is_queued = self._say_queued()
            return result
        finally:
            if not is_queued:
                with suppress(StoreUnavailable):
                    self._store.write(self._key, queued.removals(self._header, self._id))

    def _say_queued(self) -> bool:
        sending, name, _ = queued.all_names(self._header)
        terms = Terms(expires=self._expires, epoch=self._epoch)
        claims = [
            Removal(sending),
            Claim(name, f"{self._due} {self._id}", self._lifetime),
            terms_claim(self._call, self._id, terms, self._lifetime + queued.TERMS_OUTLIVE_BY),
        ]
        # A worker that has started the call already has removed `sending`.
        return self._store.write(self._key, claims, provided={sending: self._id})


def _leeway(seconds_from_now: float) -> float:
    """Equal sends with a relative time, such as a countdown, never name quite the same instant."""
    return min(seconds_from_now / 10, SIMULTANEOUS_WITHIN)
