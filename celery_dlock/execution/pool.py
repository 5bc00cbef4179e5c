"""In the pool: bid for the key, then let Celery run the call, or tell the main process why not."""

from time import monotonic
from typing import Any, NamedTuple

from celery import Task
from celery.exceptions import Reject, SoftTimeLimitExceeded

from celery_dlock import internals
from celery_dlock.errors import StoreUnavailable, TaskSkipped, fit_for_a_log
from celery_dlock.execution.attempt import Attempt, under
from celery_dlock.execution.decision import Action, Verdict
from celery_dlock.execution.skip import store_skip, stores_errors
from celery_dlock.leases.events import logger
from celery_dlock.messages.delivery import Delivery
from celery_dlock.prefork.starts import report_start

ORDERS = "dlock_orders"
_PASSING = (StoreUnavailable, SoftTimeLimitExceeded, OSError, MemoryError)


class Orders(NamedTuple):
    """What the main process knows of a call. It travels to the pool alone in a list."""

    launch: int = 0
    """0 if a custom `Strategy` has bypassed the gate, so that the call must wait in its slot."""
    pipe: str = ""
    key: str = ""
    rank: str = ""
    waited: float = 0
    launched: float = 0
    is_first_try: bool = True
    is_out_of_time: bool = False
    is_recalled: bool = False
    """The broker has taken the message back, so a copy will come and nobody would know."""


def locked_tracer(task: Task, trace: internals.Tracer) -> internals.Tracer:
    def locked(task_id: str, args: Any, kwargs: Any, request: dict[str, Any] | None = None) -> Any:
        request = request or {}
        orders = _take_orders(request)
        attempt, finished = Attempt(task, Delivery.of_message(task_id, request)), False
        try:
            if verdict := _take(attempt, orders, args, kwargs, request):
                finished = verdict.action is Action.SKIP
                return internals.untraced(verdict)
            try:
                report_start(orders.pipe, orders.launch)
            except StoreUnavailable as error:
                return internals.untraced(Verdict(Action.PUT_OFF, attempt.key, str(error)))
            outcome = under(attempt, trace, task_id, args, kwargs, request)
            finished = not _was_requeued(outcome)
            return outcome
        finally:
            if attempt.hold or finished:
                attempt.end(finished)

    return locked


def _take_orders(request: dict[str, Any]) -> Orders:
    match request.pop(ORDERS, None):
        case [Orders() as orders]:
            return orders
    # Anything else is a message's header of the same name.
    return Orders()


def _take(
    attempt: Attempt, orders: Orders, args: Any, kwargs: Any, request: dict[str, Any]
) -> Verdict | None:
    """None if Celery is to go on: to the body, or to `attempt.error`."""
    if orders.is_recalled:
        return Verdict(Action.WAIT, orders.key)
    try:
        attempt.prepare(args, kwargs, orders.key)
        _note_circumstances(attempt, orders, request)
        if not orders.launch:
            attempt.block()
            return None
        verdict = attempt.bid(orders.rank, orders.waited, look_only=orders.is_out_of_time)
    except TaskSkipped as skipped:
        store_skip(attempt.task, attempt.delivery.id, request, skipped)
        return Verdict(Action.SKIP, attempt.key)
    except Exception as error:
        return _fail_or_put_off(attempt, orders, error)

    if verdict is None:
        return None
    if verdict.action is Action.DROP:
        logger.info(
            "%s[%s] dropped: it is a copy of a finished run.",
            attempt.task.name,
            attempt.delivery.id,
        )
        return verdict
    if orders.is_out_of_time and verdict.action is not Action.FOLLOW:
        attempt.error = attempt.timed_out(verdict, orders.waited)
        return None
    if orders.is_first_try:
        attempt.contended(verdict)
    if verdict.action is Action.SKIP:
        store_skip(attempt.task, attempt.delivery.id, request, attempt.skipped(verdict))
    return verdict


def _fail_or_put_off(attempt: Attempt, orders: Orders, error: Exception) -> Verdict | None:
    """Only a call that has no key is at fault itself. All else may work at the next try."""
    is_callers_fault = not attempt.key and not isinstance(error, _PASSING)
    if orders.launch and not is_callers_fault:
        return Verdict(Action.PUT_OFF, attempt.key, fit_for_a_log(error))
    is_stalled = isinstance(error, SoftTimeLimitExceeded)
    attempt.error = StoreUnavailable(str(error)) if is_stalled else error
    return None


def _note_circumstances(attempt: Attempt, orders: Orders, request: dict[str, Any]) -> None:
    task, delivery, get = attempt.task, attempt.delivery, request.get
    delivery.has_tried = not orders.is_first_try
    in_pool_queue = monotonic() - orders.launched if orders.launch else 0
    attempt.may_have_copies = bool(
        task.acks_late
        or task.rate_limit
        or delivery.redelivered
        or get("eta")
        or delivery.has_tried
        or in_pool_queue > attempt.settings.visibility_timeout / 2
    )
    in_canvas = delivery.has_dependents or bool(get("errbacks"))
    attempt.shows_result = in_canvas or stores_errors(task, request)


def _was_requeued(outcome: Any) -> bool:
    reason = outcome.info and outcome.info.retval
    return isinstance(reason, Reject) and bool(reason.requeue)
