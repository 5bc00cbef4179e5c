"""Ties Celery's calls of `before_start` and `run` to the attempt that they belong to."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from celery import Task, states, uuid
from celery.result import EagerResult

from celery_dlock.config.options import body_of, check_policy_of_call
from celery_dlock.errors import LockError, TaskSkipped
from celery_dlock.execution.attempt import Attempt
from celery_dlock.messages.delivery import Delivery

_innermost: ContextVar["Scope | None"] = ContextVar("dlock_scope", default=None)


class Scope:
    """The time in which Celery's code runs one call in this thread, with its hooks."""

    expects_body = False
    """Celery is about to call `run`, so that call is not a new one that the task makes."""

    def __init__(self, task: Task, attempt: Attempt | None, error: Exception | None = None) -> None:
        """`error` fails the call in place of its body."""
        self.task, self.attempt, self.error = task, attempt, error
        self.outer = _innermost.get()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = _innermost.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            _innermost.reset(token)


def running_attempt(task: Task | None = None) -> Attempt | None:
    """The innermost one in this thread, of the given task or of any."""
    scope = _innermost.get()
    while scope and task is not None and scope.task is not task:
        scope = scope.outer
    return scope.attempt if scope else None


def guard_start(task: Task) -> Callable[..., Any]:
    """An error raised here is an ordinary failure, yet out of reach of `autoretry_for`."""

    def before_start(task_id: str, args: Any, kwargs: Any) -> None:
        scope = _innermost.get()
        if scope and scope.task is task and scope.error:
            raise scope.error
        type(task).before_start(task, task_id, args, kwargs)
        if scope and scope.task is task:
            scope.expects_body = True

    return before_start


def guard_body(task: Task) -> Callable[..., Any]:
    """However `run` is reached, it runs under a lock. A direct call takes one here."""

    # Looked up late, because `task_annotations` can replace it.
    body = cache(partial(body_of, task))

    @wraps(body_of(task))
    def run(*args: Any, **kwargs: Any) -> Any:
        scope = _innermost.get()
        if scope and scope.task is task and scope.attempt and scope.expects_body:
            scope.expects_body = False
            return scope.attempt.run_body(body(), args, kwargs)
        attempt = Attempt(task, Delivery.of_inline_call(task.app, {}), args, kwargs)
        try:
            if decision := attempt.acquire_blocking():
                raise attempt.error_for(decision)
            return Scope(task, attempt).call(attempt.run_body, body(), args, kwargs)
        finally:
            attempt.end()

    return run


def guard_apply(
    task: Task, apply: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    """`apply()`, and with it eager mode."""
    check_policy_of_call(options)
    options["task_id"] = task_id = options.get("task_id") or uuid()
    delivery, attempt, error = Delivery.of_inline_call(task.app, options), None, None
    try:
        try:
            attempt = Attempt(task, delivery, args or (), kwargs or {})
            if decision := attempt.acquire_blocking():
                raise attempt.error_for(decision)
        except TaskSkipped as skipped:
            throw = options.get("throw")
            if task.app.conf.task_eager_propagates if throw is None else throw:
                raise
            return EagerResult(task_id, skipped, states.REVOKED, name=task.name)
        except LockError as failure:
            error = failure
        return Scope(task, attempt, error).call(apply, args, kwargs, **options)
    finally:
        if attempt:
            attempt.end()
