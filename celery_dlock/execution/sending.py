"""The two sends that make claims: a unique call, and a task's own retry."""

from collections.abc import Callable, Mapping
from typing import Any

from celery import Task, uuid

from celery_dlock import internals
from celery_dlock.config.options import checked_policy
from celery_dlock.errors import ConfigurationError
from celery_dlock.execution.attempt import Attempt, current
from celery_dlock.features.unique.equality import fixed_route
from celery_dlock.features.unique.send import send_once
from celery_dlock.messages.context import custom_headers
from celery_dlock.messages.delivery import Delivery
from celery_dlock.messages.due import due_of, lifetime_of
from celery_dlock.messages.header import NAME, Header, fields_of, publish_with
from celery_dlock.messages.outgoing import InterceptingProducer, Outgoing

Publish = Callable[..., Any]

_CANVAS = ("task_id", "link", "link_error", "chord", "chain", "group_id")


def send(task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    if policy := options.get("on_contention"):
        options["on_contention"] = checked_policy(policy)
    attempt = current.get()
    if attempt and attempt.hold and _is_retry_of(attempt.delivery, options):
        return _send_retry(attempt, publish, args or (), kwargs or {}, options)
    # The attribute first, so that a task with a wrong option can still be sent.
    if task.unique and task.lock_options.unique and not any(map(options.get, _CANVAS)):
        return _send_unique(task, publish, args or (), kwargs or {}, options)
    return publish(args, kwargs, **options)


def _send_unique(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    ignored = bool(options.get("ignore_result", task.ignore_result))
    if task.app.conf.task_always_eager or not (ignored or internals.shares_results(task.backend)):
        return publish(args, kwargs, **options)
    is_final = fixed_route(task) and internals.publishes_as_given(task.app, publish)
    decide = _decide_at_once if is_final else _decide_at_publish
    original, result = decide(task, publish, args, kwargs, options)
    if original:
        result = task.AsyncResult(original)
        result.ignored = ignored
    return result


def _decide_at_once(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[str | None, Any]:
    """Spares a duplicate the making of its message, which costs more than asking the store."""
    result = None

    def publish_as(task_id: str, header: Header) -> None:
        nonlocal result
        options["task_id"] = task_id
        result = publish_with(header, task_id, publish, args, kwargs, **options)

    headers = custom_headers(options.get("headers") or {})
    return send_once(task, args, kwargs, options, headers, publish_as), result


def _decide_at_publish(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[str | None, Any]:
    """An app's `send_task` or a publish receiver may add a tenant, so look at the message."""
    app, task_id, original = task.app, uuid(), None

    def intercept(message: Outgoing) -> None:
        nonlocal original

        def publish_as(_: str, header: Header) -> None:
            message.headers[NAME] = message.headers.get(NAME, {}) | fields_of(header)
            message.publish()

        if message.field("id") == task_id:
            final = options | message.send_options(), custom_headers(message.headers)
            original = send_once(task, *message.arguments(), *final, publish_as, task_id)
        # What follows a dropped call is its `task-sent` event.
        elif not original:
            message.publish()

    given = options.get("producer") or options.get("publisher")
    if connection := options.pop("connection", None):
        given = app.amqp.Producer(connection, auto_declare=False)
    with app.producer_or_acquire(given) as producer:
        ours = {"task_id": task_id, "producer": InterceptingProducer(producer, intercept)}
        result = publish(args, kwargs, **options | ours)
    # Whoever collects a task's children would wait for ever for one that was not sent.
    parent = app.current_worker_task
    if original and parent and parent.request.children[-1:] == [result]:
        parent.request.children.pop()
    return original, result


def _is_retry_of(delivery: Delivery, options: Mapping[str, Any]) -> bool:
    is_same_call = bool(delivery.identity) and options.get("task_id") == delivery.id
    return is_same_call and (options.get("retries") or 0) > delivery.retries


def _send_retry(
    attempt: Attempt, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    # With the same send id, the retries that two copies schedule are copies of each other.
    header = Header(attempt.delivery.header.send, policy=attempt.delivery.header.policy)
    result = publish_with(header, attempt.delivery.id, publish, args, kwargs, **options)
    try:
        headers = attempt.delivery.custom_headers
        same_key = attempt.options.keys.key(args, kwargs, headers) == attempt.key
    except ConfigurationError:
        same_key = False
    due = due_of(attempt.task, options)
    attempt.retry_was_sent(same_key, lifetime_of(attempt.task, options, due))
    return result
