"""Which sends of a unique task are equal: those that get the same digest here."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from celery import Task
from celery.app.routes import MapRoute

from celery_dlock.keys import Headers, canonical, digest
from celery_dlock.messages.context import CallContext, differences, warn_once

ROUTING = ("queue", "exchange", "routing_key")
REMEMBERED_CALLS = 256
# Any other option, such as a priority or a time limit, must be the same in equal sends.
_COMPARED_APART = {*ROUTING, "countdown", "eta", "expires", "headers", "ignore_result"}
_NO_PART_OF_THE_CALL = {
    *("producer", "publisher", "connection", "retry", "retry_policy", "timeout", "confirm_timeout"),
    *("add_to_parent", "parent_id", "root_id", "argsrepr", "kwargsrepr", "periodic_task_name"),
}

_contexts: defaultdict[str, dict[str, CallContext]] = defaultdict(dict)
"""For each task, the contexts of the calls that this process sent last."""


def call_digest(
    task: Task, key: str, args: Any, kwargs: Any, options: Mapping[str, Any], headers: Headers
) -> str:
    """Raises Unstable for an argument or an option that has no stable form."""
    lock_options = task.lock_options
    if any(map(options.get, ROUTING)) or not (where := fixed_route(task)):
        where = _route(task, args, kwargs, options)
    ignored = bool(options.get("ignore_result", task.ignore_result))
    arguments = (
        key if lock_options.unique == "key" else lock_options.keys.fingerprint(key, args, kwargs)
    )
    call = digest(f"{task.name} {where} {ignored} {arguments}")
    names = [n for n in options if n not in _COMPARED_APART and n not in _NO_PART_OF_THE_CALL]
    others = {
        name: options[name]
        for name in names
        if options[name] not in (None, getattr(task, name, None))
    }
    context = lock_options.header_rules.context_of(headers)
    if context or task.name in _contexts:
        _notice_other_context(task.name, call, context)
    return digest(f"{call} {canonical([others, context])}") if context or others else call


def _notice_other_context(task: str, call: str, context: CallContext) -> None:
    """A header that differs in every send would otherwise switch `unique` off in silence."""
    contexts = _contexts[task]
    if len(contexts) >= REMEMBERED_CALLS:
        contexts.clear()
    if names := differences(contexts.setdefault(call, context), context):
        warn_once(task, names)


@cache
def fixed_route(task: Task) -> str | None:
    """Routing costs as much as the trip to the store, and only a function can vary it."""
    routers = task.app.amqp.router.routes
    return _route(task, (), {}, {}) if all(isinstance(r, MapRoute) for r in routers) else None


def _route(task: Task, args: Any, kwargs: Any, options: Mapping[str, Any]) -> str:
    wishes = {**{name: getattr(task, name, None) for name in ROUTING}, **options}
    wishes = {name: value for name, value in wishes.items() if value is not None}
    route = task.app.amqp.router.route(wishes, task.name, args, kwargs, task)
    return str([getattr(part, "name", part) for part in map(route.get, ROUTING)])
