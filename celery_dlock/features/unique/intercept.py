"""The two moments at which a unique send can be examined.

Each function returns the id of an original, or else None and the result of the publish.
"""

from typing import Any

from celery import Task, uuid

from celery_dlock.execution.feature import Publish
from celery_dlock.features.unique.send import send_once
from celery_dlock.messages.context import custom_headers
from celery_dlock.messages.header import NAME, Header, fields_of, publish_with
from celery_dlock.messages.outgoing import InterceptingProducer, Outgoing


def decide_at_once(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[str | None, Any]:
    """Before the message is built, which costs a duplicate more than asking the store does."""
    result = None

    def publish_as(task_id: str, header: Header) -> None:
        nonlocal result
        options["task_id"] = task_id
        result = publish_with(header, task_id, publish, args, kwargs, **options)

    headers = custom_headers(options.get("headers") or {})
    return send_once(task, args, kwargs, options, headers, publish_as), result


def decide_at_publish(
    task: Task, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[str | None, Any]:
    """On the finished message, because an app's `send_task` or a receiver may add a tenant."""
    app, task_id, original = task.app, uuid(), None

    def intercept(message: Outgoing) -> None:
        nonlocal original

        def publish_as(_: str, header: Header) -> None:
            message.headers[NAME] = message.headers.get(NAME, {}) | fields_of(header)
            message.publish()

        if message.field("id") == task_id:
            final = options | message.send_options(), custom_headers(message.headers)
            original = send_once(task, *message.arguments(), *final, publish_as, task_id)
        # Any other message is the `task-sent` event, which a dropped call must not have.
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
