"""The two sends that make claims: a unique call, and a task's own retry."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from time import monotonic, time
from typing import Any

from celery import Task, uuid
from celery.app.routes import MapRoute
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_dlock import internals, promises
from celery_dlock.attempt import Attempt, current
from celery_dlock.delivery import Delivery
from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.headers import Header, publish_with
from celery_dlock.keys import Unstable, digest
from celery_dlock.locking.hold import held_here
from celery_dlock.locking.ids import new_id
from celery_dlock.locking.label import read_label
from celery_dlock.obstacles import QUEUED
from celery_dlock.options import Options
from celery_dlock.runtime import runtime_of
from celery_dlock.stores.base import Claim, Store

Publish = Callable[..., Any]

_CANVAS = ("task_id", "link", "link_error", "chord", "chain", "group_id")
_ROUTING = ("queue", "exchange", "routing_key")
_avoid_until: dict[Store, float] = {}


def send(task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    attempt = current.get()
    if attempt and attempt.hold and _is_retry_of(attempt.call, options):
        return _send_retry(attempt, publish, args or (), kwargs or {}, options)
    if task.unique and task.lock_options.unique and not any(map(options.get, _CANVAS)):
        return _send_unique(task, publish, args or (), kwargs or {}, options)
    return publish(args, kwargs, **options)


def _is_retry_of(call: Delivery, options: Mapping[str, Any]) -> bool:
    is_same_call = bool(call.identity) and options.get("task_id") == call.id
    return is_same_call and (options.get("retries") or 0) > call.retries


def _send_retry(
    attempt: Attempt, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    # With the same send id, the retries that two copies schedule are copies of each other.
    header = Header(attempt.call.header.send)
    result = publish_with(header, attempt.call.id, publish, args, kwargs, **options)
    try:
        same_key = attempt.options.keys.key(args, kwargs) == attempt.key
    except ConfigurationError:
        same_key = False
    attempt.retry_was_sent(same_key, _lifetime(attempt.task, options, _due(attempt.task, options)))
    return result


def _send_unique(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    """When in doubt, send: the worker still excludes."""
    plainly = partial(publish, args, kwargs, **options)
    ignored = bool(options.get("ignore_result", task.ignore_result))
    if task.app.conf.task_always_eager or not (ignored or internals.shares_results(task.backend)):
        return plainly()
    keeper, due, started = runtime_of(task.app).keeper, _due(task, options), monotonic()
    store = keeper.store
    if started < _avoid_until.get(store, 0):
        return plainly()
    try:
        key = task.lock_options.keys.key(args, kwargs)
        call = _call_digest(task, key, args, kwargs, options, ignored)
        is_successor = (keeper, key) in held_here()
        if not is_successor and (original := _original(store, task.lock_options, key, call, due)):
            result = task.AsyncResult(original)
            result.ignored = ignored
            return result
        header, task_id, lifetime = (
            Header(new_id(), call=call, key=key),
            uuid(),
            _lifetime(task, options, due),
        )
        sending, queued = promises.unique_names(header)
        claims = [Claim(sending, task_id, lifetime)]
        promises.make(store, task_id, key, claims, [sending, queued], lifetime)
    except (Unstable, ConfigurationError):
        return plainly()
    except StoreUnavailable:
        # A stalled store may take a fifth of a sender's time, and no more.
        _avoid_until[store] = monotonic() + 4 * (monotonic() - started)
        return plainly()

    claims = [Claim(sending)]
    try:
        result = publish_with(
            header, task_id, publish, args, kwargs, **options | {"task_id": task_id}
        )
        claims.append(Claim(queued, f"{due} {task_id}", lifetime))
        return result
    finally:
        # A worker that has started the call already has removed `sending`.
        with suppress(StoreUnavailable):
            store.write(key, claims, provided=sending)


def _call_digest(
    task: Task, key: str, args: Any, kwargs: Any, options: dict[str, Any], ignored: bool
) -> str:
    if any(map(options.get, _ROUTING)) or not (where := _fixed_route(task)):
        where = _route(task, args, kwargs, options)
    fingerprint = task.lock_options.keys.fingerprint(key, args, kwargs)
    return digest(f"{task.name} {where} {ignored} {fingerprint}")


@cache
def _fixed_route(task: Task) -> str | None:
    """Routing costs as much as the trip to the store, and only a function can vary it."""
    routers = task.app.amqp.router.routes
    return _route(task, (), {}, {}) if all(isinstance(r, MapRoute) for r in routers) else None


def _route(task: Task, args: Any, kwargs: Any, options: dict[str, Any]) -> str:
    wishes = {name: getattr(task, name, None) for name in _ROUTING} | options
    wishes = {name: value for name, value in wishes.items() if value is not None}
    route = task.app.amqp.router.route(wishes, task.name, args, kwargs, task)
    return str([getattr(part, "name", part) for part in map(route.get, _ROUTING)])


def _original(store: Store, options: Options, key: str, call: str, due: float) -> str | None:
    name = f"{QUEUED}-{call}"
    view = store.read(key, [name])
    if claim := view.claims.get(name):
        original_due, _, task_id = claim.value.partition(" ")
        if (due or time()) >= float(original_due):
            return task_id
    if options.policy == "skip":
        for label in (read_label(holder.label) for holder in view.holders):
            if label.call == call and not label.finishing:
                return label.id
    return None


def _due(task: Task, options: Mapping[str, Any]) -> float:
    """As a timestamp, or 0 for at once, which no sender's clock can get wrong."""
    return _timestamp(task, options.get("countdown") or options.get("eta")) or 0


def _lifetime(task: Task, options: Mapping[str, Any], due: float) -> float:
    lifetime: float = max(due - time(), 0) + task.lock_options.unique_for
    expiry = _timestamp(task, options.get("expires", task.expires))
    return lifetime if expiry is None else max(min(lifetime, expiry - time()), 0.001)


def _timestamp(task: Task, when: float | str | datetime | None) -> float | None:
    if when is None:
        return None
    if isinstance(when, str | datetime):
        return float(maybe_make_aware(maybe_iso8601(when), task.app.timezone).timestamp())
    return time() + float(when)
