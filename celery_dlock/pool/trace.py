"""In the pool: bid for the key, then let Celery run the call, or tell the main process why not."""

from time import monotonic
from typing import Any, NamedTuple

from celery import Task
from celery.exceptions import Reject, SoftTimeLimitExceeded

from celery_dlock import internals
from celery_dlock.attempt import Attempt, under
from celery_dlock.delivery import Delivery
from celery_dlock.errors import StoreUnavailable, TaskSkipped
from celery_dlock.locking.events import logger
from celery_dlock.policy import Action, Verdict
from celery_dlock.pool.skip import store_skip, stores_errors
from celery_dlock.pool.starts import report_start

ORDERS = "dlock_orders"


class Orders(NamedTuple):
    """What the main process knows of a call. It travels to the pool as a plain list."""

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
        orders = Orders(*request.pop(ORDERS, ()))
        attempt, finished = Attempt(task, Delivery(task_id, request)), False
        try:
            if verdict := _take(attempt, orders, args, kwargs, request):
                finished = verdict.action is Action.SKIP
                return internals.untraced(verdict)
            report_start(orders.pipe, orders.launch)
            outcome = under(attempt, trace, task_id, args, kwargs, request)
            finished = not _was_requeued(outcome)
            return outcome
        finally:
            if attempt.hold or finished:
                attempt.end(finished)

    return locked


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
    except (StoreUnavailable, SoftTimeLimitExceeded) as error:
        if orders.launch:
            return Verdict(Action.PUT_OFF, attempt.key, str(error))
        attempt.error = StoreUnavailable(str(error))
        return None
    except TaskSkipped as skipped:
        store_skip(attempt.task, attempt.delivery.id, request, skipped)
        return Verdict(Action.SKIP, attempt.key)
    except Exception as error:
        attempt.error = error
        return None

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
    in_canvas = get("chain") or get("chord") or get("callbacks") or get("errbacks")
    attempt.shows_result = bool(in_canvas) or stores_errors(task, request)


def _was_requeued(outcome: Any) -> bool:
    reason = outcome.info and outcome.info.retval
    return isinstance(reason, Reject) and bool(reason.requeue)
