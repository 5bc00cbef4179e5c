"""The insides of Celery's worker, and of billiard, which runs its prefork pool."""

from collections.abc import Callable, Mapping
from typing import Any

from billiard import common, current_process
from celery.app.task import Context
from celery.concurrency import solo
from celery.worker import state

NEEDS = (
    "celery.worker.request:Request _payload",
    "celery.worker.state task_reserved reserved_requests active_requests requests",
    "celery.worker.consumer:Consumer on_task_request on_task_message task_buckets",
    "celery.concurrency.base:BasePool uses_semaphore",
    "billiard.common _should_have_exited",
    "billiard.process:BaseProcess _config",
)
REQUEST_CALLBACKS = ("on_accepted", "on_success", "on_failure", "on_timeout")


def canvas_of(request: Any) -> Mapping[str, Any]:
    """The links and the chord in a message's body."""
    return embed if isinstance(embed := request._payload[2], dict) else {}


def context_of(request: Any) -> Any:
    """What `self.request` would be for a request in the main process."""
    return Context(request.request_dict, **canvas_of(request))


def trace_here(request: Any) -> tuple[bool, Any, float]:
    """Run a request in this thread, and return what a pool would pass to its `on_success`."""
    result, failure, runtime, text = request.task.__trace__(
        request.id, request.args, request.kwargs, {**request.request_dict, **canvas_of(request)}
    )
    return (True, result, runtime) if failure else (False, text, runtime)


def reserve(request: Any) -> None:
    state.task_reserved(request)


def unreserve(request: Any, *, forget: bool) -> None:
    """Stop counting a request against the pool. Unless forgotten, a revoke still finds it."""
    state.reserved_requests.discard(request)
    if state.requests.get(request.id) is request:
        # A copy of the message has the same id, and if that one runs, a terminate must find it.
        if running := [other for other in tuple(state.active_requests) if other.id == request.id]:
            state.requests[request.id] = running[0]
        elif forget:
            del state.requests[request.id]


def forks(pool: Any) -> bool:
    return bool(pool.uses_semaphore)


def is_solo(pool: type) -> bool:
    return issubclass(pool, solo.TaskPool)


def wake_often(connection: Any, is_busy: Callable[[], bool]) -> None:
    """Without an event loop, the consumer does what it is asked only between sleeps of 2 s."""
    drain = connection.drain_events

    def drain_events(timeout: float | None = None) -> Any:
        return drain(timeout=min(timeout, 0.05) if timeout and is_busy() else timeout)

    connection.drain_events = drain_events


def inherited_by_children() -> dict[str, Any]:
    """billiard copies this dict into each process that it forks, and pickles it for a spawn."""
    config: dict[str, Any] = current_process()._config
    return config


def was_told_to_exit() -> bool:
    """Whether this child got SIGTERM, for a hard time limit or `revoke(terminate=True)`."""
    return bool(common._should_have_exited[0])
