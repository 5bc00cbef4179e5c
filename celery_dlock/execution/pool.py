"""In the pool: ask for the key, then let Celery run the call, or tell the main process why not."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from celery import Task
from celery.exceptions import Reject, SoftTimeLimitExceeded

from celery_dlock.compat.tasks import Tracer, untraced
from celery_dlock.errors import StoreUnavailable, fit_for_a_log
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Action, Decision
from celery_dlock.execution.guards import Scope
from celery_dlock.execution.skip import store_skip, stores_errors
from celery_dlock.messages.context import DISPATCH_FIELD
from celery_dlock.messages.delivery import Delivery, has_dependents
from celery_dlock.prefork.starts import report_start

_TEMPORARY_ERRORS = (StoreUnavailable, SoftTimeLimitExceeded, OSError, MemoryError)


class DispatchContext(NamedTuple):
    """What the main process knows of a call.

    It travels as `[tuple(context), is_recalled]`: a plain tuple is quicker to pickle, and a list
    can still be changed while it is queued for a thread or greenlet.
    """

    number: int = 0
    """0 if a custom `Strategy` has bypassed admission, so that the call must wait in its slot."""
    pipe: str = ""
    """On which the start is reported."""
    key: str = ""
    rank: str = ""
    has_tried: bool = False
    waited: float = 0
    dispatched_at: float = 0
    times_out_at: float = math.inf
    has_slot: bool = True


def locked_tracer(task: Task, trace: Tracer) -> Tracer:
    """Wraps Celery's function that runs a call and all its hooks."""

    def locked(task_id: str, args: Any, kwargs: Any, request: dict[str, Any] | None = None) -> Any:
        request = request or {}
        match request.pop(DISPATCH_FIELD, None):
            case [tuple(), True]:
                # The connection dropped and the broker will redeliver, so it would run twice.
                return untraced(Decision(Action.WAIT, ""))
            case [tuple() as fields, False]:
                context = DispatchContext(*fields)
            case _:
                # Admission was bypassed, and anything else is a message's header of that name.
                context = DispatchContext()
        run = partial(trace, task_id, args, kwargs, request)
        in_queue = monotonic() - context.dispatched_at if context.number else 0
        delivery = Delivery.of_message(task_id, request, context.has_tried, in_queue)
        try:
            attempt = Attempt(
                task, delivery, args, kwargs, context.key, _shows_result(task, request)
            )
        except Exception as error:
            if context.number and isinstance(error, _TEMPORARY_ERRORS):
                return _deferred("", error)
            return _start(Scope(task, None, error), context, run)
        is_finished = False
        try:
            outcome = _run_attempt(attempt, context, request, run)
            is_finished = _is_finished(outcome)
            return outcome
        finally:
            attempt.end(is_finished)

    return locked


def _shows_result(task: Task, request: dict[str, Any]) -> bool:
    return bool(has_dependents(request) or request.get("errbacks") or stores_errors(task, request))


def _run_attempt(
    attempt: Attempt, context: DispatchContext, request: dict[str, Any], run: Callable[[], Any]
) -> Any:
    task = attempt.task
    try:
        if not context.number:
            decision = attempt.acquire_blocking()
        elif context.has_slot:
            is_out_of_time = monotonic() >= context.times_out_at
            decision = attempt.acquire(context.rank, context.waited, is_out_of_time)
        else:
            decision = attempt.check_timeout(context.waited)
    except Exception as error:
        if context.number:
            return _deferred(attempt.key, error)
        is_stalled = isinstance(error, SoftTimeLimitExceeded)
        failure = StoreUnavailable(str(error)) if is_stalled else error
        return _start(Scope(task, attempt, failure), context, run)

    if not decision:
        return _start(Scope(task, attempt), context, run)
    if decision.action is Action.TIME_OUT:
        return _start(Scope(task, attempt, attempt.error_for(decision)), context, run)
    if decision.action is Action.SKIP:
        store_skip(task, attempt.delivery.id, request, attempt.error_for(decision))
    return untraced(decision)


def _start(scope: Scope, context: DispatchContext, run: Callable[[], Any]) -> Any:
    """Hand the call to Celery, once the main process knows that it may acknowledge the message."""
    try:
        report_start(context.pipe, context.number)
    except StoreUnavailable as error:
        return _deferred(scope.attempt.key if scope.attempt else "", error)
    return scope.call(run)


def _deferred(key: str, error: Exception) -> Any:
    return untraced(Decision(Action.DEFER, key, fit_for_a_log(error)))


def _is_finished(outcome: Any) -> bool:
    # `untraced` puts a decision where Celery's tracer has the text of the result.
    if isinstance(decision := outcome.retstr, Decision):
        return decision.action is Action.SKIP
    reason = outcome.info and outcome.info.retval
    return not (isinstance(reason, Reject) and reason.requeue)
