"""Drops a duplicate when it is sent. When in doubt, send: the worker still excludes."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from time import monotonic, time
from typing import Any

from celery import Task, uuid
from celery.app.routes import MapRoute

from celery_dlock import internals, promises
from celery_dlock.claims import QUEUED, queued_value, read_queued
from celery_dlock.due import due_of, lifetime_of
from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.headers import Header, publish_with
from celery_dlock.keys import Unstable, digest
from celery_dlock.locking.hold import held_here
from celery_dlock.locking.ids import new_id
from celery_dlock.locking.label import read_label
from celery_dlock.options import Options
from celery_dlock.runtime import runtime_of
from celery_dlock.stores.base import Claim, Removal, Store

ROUTING = ("queue", "exchange", "routing_key")
_avoid_until: dict[Store, float] = {}


def send_unique(
    task: Task, publish: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    send = partial(publish, args, kwargs, **options)
    ignored = bool(options.get("ignore_result", task.ignore_result))
    if task.app.conf.task_always_eager or not (ignored or internals.shares_results(task.backend)):
        return send()
    keeper, due, started = runtime_of(task.app).keeper, due_of(task, options), monotonic()
    store = keeper.store
    if started < _avoid_until.get(store, 0):
        return send()
    try:
        key = task.lock_options.keys.key(args, kwargs)
        call = _call_digest(task, key, args, kwargs, options, ignored)
        is_successor = (keeper, key) in held_here()
        if not is_successor and (original := _original(store, task.lock_options, key, call, due)):
            result = task.AsyncResult(original)
            result.ignored = ignored
            return result
        promise = _Promise(store, key, call, due, lifetime_of(task, options, due))
    except (Unstable, ConfigurationError):
        return send()
    except StoreUnavailable:
        # A stalled store may take a fifth of a sender's time, and no more.
        _avoid_until[store] = monotonic() + 4 * (monotonic() - started)
        return send()
    return promise.publish(send)


class _Promise:
    """Says `sending` at once, and `queued` only after a publish that has succeeded."""

    def __init__(self, store: Store, key: str, call: str, due: float, lifetime: float) -> None:
        self._store, self._id = store, uuid()
        self._header = Header(new_id(), call=call, key=key)
        self._sending, queued = names = promises.unique_names(self._header)
        self._queued = Claim(queued, queued_value(due, self._id), lifetime)
        sending = Claim(self._sending, self._id, lifetime)
        promises.make(store, self._id, key, [sending], names, lifetime)

    def publish(self, send: Callable[..., Any]) -> Any:
        claims = [Removal(self._sending)]
        try:
            result = publish_with(self._header, self._id, send, task_id=self._id)
            claims.append(self._queued)
            return result
        finally:
            # A worker that has started the call already has removed `sending`.
            with suppress(StoreUnavailable):
                self._store.write(self._header.key, claims, provided={self._sending: self._id})


def _call_digest(
    task: Task, key: str, args: Any, kwargs: Any, options: dict[str, Any], ignored: bool
) -> str:
    if any(map(options.get, ROUTING)) or not (where := _fixed_route(task)):
        where = _route(task, args, kwargs, options)
    fingerprint = task.lock_options.keys.fingerprint(key, args, kwargs)
    return digest(f"{task.name} {where} {ignored} {fingerprint}")


@cache
def _fixed_route(task: Task) -> str | None:
    """Routing costs as much as the trip to the store, and only a function can vary it."""
    routers = task.app.amqp.router.routes
    return _route(task, (), {}, {}) if all(isinstance(r, MapRoute) for r in routers) else None


def _route(task: Task, args: Any, kwargs: Any, options: dict[str, Any]) -> str:
    wishes = {name: getattr(task, name, None) for name in ROUTING} | options
    wishes = {name: value for name, value in wishes.items() if value is not None}
    route = task.app.amqp.router.route(wishes, task.name, args, kwargs, task)
    return str([getattr(part, "name", part) for part in map(route.get, ROUTING)])


def _original(store: Store, options: Options, key: str, call: str, due: float) -> str | None:
    name = f"{QUEUED}-{call}"
    view = store.read(key, [name])
    if claim := view.claims.get(name):
        original_due, task_id = read_queued(claim)
        if (due or time()) >= original_due:
            return task_id
    if options.policy == "skip":
        for label in (read_label(holder.label) for holder in view.holders):
            if label.call == call and not label.finishing:
                return label.id
    return None
