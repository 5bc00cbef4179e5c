"""The two sends that make claims: a unique call, and a task's own retry."""

from collections.abc import Callable, Mapping
from typing import Any

from celery import Task

from celery_dlock.attempt import Attempt, current
from celery_dlock.delivery import Delivery
from celery_dlock.due import due_of, lifetime_of
from celery_dlock.errors import ConfigurationError
from celery_dlock.headers import Header, publish_with
from celery_dlock.unique import send_unique

Publish = Callable[..., Any]

_CANVAS = ("task_id", "link", "link_error", "chord", "chain", "group_id")


def send(task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    attempt = current.get()
    if attempt and attempt.hold and _is_retry_of(attempt.delivery, options):
        return _send_retry(attempt, publish, args or (), kwargs or {}, options)
    # The attribute first, so that a task with a wrong option can still be sent.
    if task.unique and task.lock_options.unique and not any(map(options.get, _CANVAS)):
        return send_unique(task, publish, args or (), kwargs or {}, options)
    return publish(args, kwargs, **options)


def _is_retry_of(delivery: Delivery, options: Mapping[str, Any]) -> bool:
    is_same_call = bool(delivery.identity) and options.get("task_id") == delivery.id
    return is_same_call and (options.get("retries") or 0) > delivery.retries


def _send_retry(
    attempt: Attempt, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    # With the same send id, the retries that two copies schedule are copies of each other.
    header = Header(attempt.delivery.header.send)
    result = publish_with(header, attempt.delivery.id, publish, args, kwargs, **options)
    try:
        same_key = attempt.options.keys.key(args, kwargs) == attempt.key
    except ConfigurationError:
        same_key = False
    due = due_of(attempt.task, options)
    attempt.retry_was_sent(same_key, lifetime_of(attempt.task, options, due))
    return result
