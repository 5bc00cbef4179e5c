"""The insides of Celery's worker: its requests, pools and consumer."""

from collections.abc import Callable, Mapping
from typing import Any

from celery.app.task import Context
from celery.concurrency import solo
from celery.worker import state

NEEDS = (
    "celery.worker.request:Request._payload",
    "celery.worker.state:task_reserved",
    "celery.worker.state:reserved_requests",
    "celery.worker.state:active_requests",
    "celery.worker.state:requests",
    "celery.concurrency.base:BasePool.uses_semaphore",
    "celery.worker.consumer:Consumer.on_task_request",
    "celery.worker.consumer:Consumer.on_task_message",
    "celery.worker.consumer:Consumer.task_buckets",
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
