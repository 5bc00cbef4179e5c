"""Shows a skip in the result backend, for the call and for all that waits on it."""

from collections.abc import Iterator
from typing import Any

from celery import Task, states
from celery.app.task import Context

from celery_dlock import internals
from celery_dlock.errors import TaskSkipped
from celery_dlock.locking.events import logger


def stores_errors(task: Task, request: dict[str, Any]) -> bool:
    ignored = request.get("ignore_result")
    wanted = not (task.ignore_result if ignored is None else ignored)
    return (wanted or task.store_errors_even_if_ignored) and internals.stores_results(task.backend)


def store_skip(task: Task, task_id: str, request: dict[str, Any], skipped: TaskSkipped) -> None:
    backend = task.backend
    try:
        if stores_errors(task, request):
            _store(backend, task_id, Context(request), skipped)
        # Unlike `mark_as_revoked`, this also tells a chord at the end of the chain.
        options = {"store_result": False, "call_errbacks": False, "state": states.REVOKED}
        backend.mark_as_failure(task_id, skipped, request=Context(request), **options)
        # Not left to Celery, which writes over later links' results and leaves out groups.
        for link in request.get("chain") or ():
            for later in _calls_in(link):
                _store(backend, later["task_id"], Context(later, id=later["task_id"]), skipped)
    except Exception:
        logger.exception("The result backend did not take the skip of %s.", task_id)


def _store(backend: Any, task_id: str, request: Context, skipped: TaskSkipped) -> None:
    """An id may be sent again, and a skip must not replace its result."""
    is_readable = internals.stores_results(backend) and internals.shares_results(backend)
    if not is_readable or backend.get_state(task_id) not in states.READY_STATES:
        backend.store_result(task_id, skipped, states.REVOKED, request=request)


def _calls_in(canvas: Any, is_nested: bool = False) -> Iterator[dict[str, Any]]:
    """The options of each call in a signature, or in a list of them."""
    if not isinstance(canvas, dict):
        for member in canvas or ():
            yield from _calls_in(member, True)
    elif canvas.get("subtask_type"):
        for part in "tasks", "header", "body":
            yield from _calls_in(canvas["kwargs"].get(part), True)
        yield from _calls_in(canvas["options"].get("chord"), True)
    else:
        if (options := canvas["options"]).get("task_id"):
            yield options
        if is_nested:
            yield from _calls_in(options.get("chord"), True)
