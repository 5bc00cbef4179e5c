"""Calls that run in the caller's thread: direct ones, `apply()` and eager mode."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from celery import Task, states, uuid
from celery.result import EagerResult

from celery_dlock.config.options import body_of
from celery_dlock.errors import LockError, TaskSkipped
from celery_dlock.execution.attempt import Attempt, current, under
from celery_dlock.messages.delivery import Delivery


def guard_body(task: Task) -> Callable[..., Any]:
    """Whichever way `run` is reached, it runs under a lock: the attempt's, or one of its own."""

    # Looked up late, because `task_annotations` can replace it.
    body = cache(partial(body_of, task))

    @wraps(body_of(task))
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt = current.get()
        if attempt and attempt.task is task and attempt.expects_body:
            return attempt.run(body(), args, kwargs)
        attempt = Attempt(task, Delivery.of_local_call(task.app, {}))
        try:
            attempt.prepare(args, kwargs)
            attempt.block()
            return under(attempt, attempt.run, body(), args, kwargs)
        finally:
            attempt.end()

    return run


def guard_start(task: Task) -> Callable[..., Any]:
    """An error raised here is an ordinary failure, yet out of reach of `autoretry_for`."""

    def start(task_id: str, args: Any, kwargs: Any) -> None:
        attempt = current.get()
        if attempt and attempt.task is task and attempt.error:
            raise attempt.error
        type(task).before_start(task, task_id, args, kwargs)
        if attempt and attempt.task is task:
            attempt.expects_body = True

    return start


def apply(
    task: Task, run: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    options["task_id"] = task_id = options.get("task_id") or uuid()
    attempt = Attempt(task, Delivery.of_local_call(task.app, options))
    try:
        try:
            attempt.prepare(args or (), kwargs or {})
            attempt.block()
        except TaskSkipped as skipped:
            throw = options.get("throw")
            if task.app.conf.task_eager_propagates if throw is None else throw:
                raise
            return EagerResult(task_id, skipped, states.REVOKED, name=task.name)
        except LockError as error:
            attempt.error = error
        return under(attempt, run, args, kwargs, **options)
    finally:
        attempt.end()
