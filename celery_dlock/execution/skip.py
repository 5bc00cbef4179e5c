"""Shows a skip in the result backend, for the call and for all that waits on it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from celery import Task, signals, states
from celery.app import pop_current_task, push_current_task
from celery.app.task import Context

from celery_dlock.compat.tasks import shares_results, stores_results
from celery_dlock.errors import LockError
from celery_dlock.leases.events import logger


def stores_errors(task: Task, request: dict[str, Any]) -> bool:
    ignored = request.get("ignore_result")
    wanted = not (task.ignore_result if ignored is None else ignored)
    return (wanted or task.store_errors_even_if_ignored) and stores_results(task.backend)


def store_skip(task: Task, task_id: str, request: dict[str, Any], skipped: LockError) -> None:
    """Celery's `mark_as_failure` would overwrite results down a chain, and would miss groups."""
    backend, own = task.backend, Context(request, id=task_id, called_directly=False)
    try:
        later = [
            (Context(options, id=options["task_id"], group=options.get("group_id")), is_end)
            for link in request.get("chain") or ()
            for options, is_end in _calls_in(link)
        ]
        stores_own = stores_errors(task, request)
        # If this skip completes a chord, its errbacks are run or sent from here.
        in_chord = own.chord or any(call.chord for call, _ in later)
        needs_set_up = in_chord or ((stores_own or later) and _is_djangos(backend))
        with _between_task_signals(task, own, skipped) if needs_set_up else nullcontext():
            if stores_own:
                _store(backend, own, skipped)
            ends = [own]
            for call, is_end in later:
                # If another member of the group has skipped this call, the chord has counted it.
                if _store(backend, call, skipped) != states.REVOKED and is_end:
                    ends.append(call)
            # Last, because a chord that is complete reads the results of all its members.
            for end in ends:
                if end.chord:
                    backend.on_chord_part_return(end, states.REVOKED, skipped)
    except Exception:
        logger.exception("The result backend did not take the skip of %s.", task_id)


def _is_djangos(backend: object) -> bool:
    return any(cls.__module__.startswith("django_celery_results.") for cls in type(backend).__mro__)


@contextmanager
def _between_task_signals(task: Task, request: Context, skipped: LockError) -> Iterator[None]:
    """Django replaces dead connections, and a tenant's schema is chosen, in these two signals."""
    call = {"task_id": request.id, "task": task, "args": request.args, "kwargs": request.kwargs}
    push_current_task(task)
    task.request_stack.push(request)
    try:
        signals.task_prerun.send(sender=task, **call)
        yield
    finally:
        signals.task_postrun.send(sender=task, **call, retval=skipped, state=states.REVOKED)
        task.request_stack.pop()
        pop_current_task()


def _store(backend: Any, request: Context, skipped: LockError) -> str:
    """Returns the former state. An id may be sent again, and a skip must not replace its result."""
    is_readable = stores_results(backend) and shares_results(backend)
    former: str = backend.get_state(request.id) if is_readable else states.PENDING
    if former not in states.READY_STATES:
        backend.store_result(request.id, skipped, states.REVOKED, request=request)
    return former


def _calls_in(canvas: Any, is_end: bool = True) -> Iterator[tuple[dict[str, Any], bool]]:
    """The options of each call in a signature, and whether no other call in it comes after."""
    if not isinstance(canvas, dict):
        for member in canvas or ():
            yield from _calls_in(member, is_end)
    elif kind := canvas.get("subtask_type"):
        parts = canvas["kwargs"]
        yield from _calls_in(parts.get("header"), False)
        yield from _calls_in(parts.get("body"), is_end)
        steps = parts.get("tasks") or ()
        if kind == "chain":
            yield from _calls_in(steps[:-1], False)
            steps = steps[-1:]
        yield from _calls_in(steps, is_end)
    elif (options := canvas["options"]).get("task_id"):
        yield options, is_end
