"""Where we touch the private names of Celery and kombu, or patch them.

tests/workers/test_internals.py pins these on the oldest and the newest Celery, but for `hand_back`,
`survive_lost_redis`, `validates_models`, `current_app` and those about binding a task, which tests
of their effect pin.
What only a worker needs is imported where it is used, to spare the senders.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from queue import Empty
from types import FunctionType, MethodType
from typing import Any

from celery import Celery, Task, _state
from celery.app.amqp import AMQP
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.local import Proxy
from celery.signals import before_task_publish
from celery.utils.functional import maybe_list
from kombu.common import PREFETCH_COUNT_MAX

Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]
REQUEST_CALLBACKS = ("on_accepted", "on_success", "on_failure", "on_timeout")


class WrappedTracer:
    """`Task.__trace__`: the worker sets it to the function that runs a call and its hooks."""

    def __init__(self, wrap: Callable[[Task, Tracer], Tracer]) -> None:
        self._wrap = wrap

    def __get__(self, task: Task | None, owner: type | None = None) -> Tracer | None:
        return None if task is None else vars(task).get("__trace__")

    def __set__(self, task: Task, tracer: Tracer | None) -> None:
        vars(task)["__trace__"] = tracer and self._wrap(task, tracer)


def untraced(value: object) -> Any:
    """A tracer's result that reaches the request's `on_success` as `value`."""
    from celery.app.trace import trace_ok_t

    return trace_ok_t(None, None, 0, value)


def trace_here(request: Any) -> tuple[bool, Any, float]:
    """Run a request in this thread, and return what a pool would pass to its `on_success`."""
    context_of(request)  # Adds the canvas to the request's dict.
    result, failure, runtime, text = request.task.__trace__(
        request.id, request.args, request.kwargs, request.request_dict
    )
    return (True, result, runtime) if failure else (False, text, runtime)


def context_of(request: Any) -> Any:
    """What `self.request` would be for a request in the main process."""
    return request._context


def canvas_of(request: Any) -> Mapping[str, Any]:
    """The links and the chord in a message's body."""
    return embed if isinstance(embed := request._payload[2], dict) else {}


def publishes_as_given(app: Celery, apply_async: Callable[..., Any]) -> bool:
    """Whether only Celery's code, and our one receiver, stands between a send and the broker."""
    return (
        len(before_task_publish.receivers) == 1
        and type(app.amqp) is AMQP
        and _is_method_from(Task.__module__, apply_async)
        and _is_method_from(Celery.__module__, app.send_task)
    )


def _is_method_from(module: str, method: Any) -> bool:
    # By exact type, because a proxy of wrapt's passes every other test.
    is_plain = type(method) is MethodType and type(method.__func__) is FunctionType
    return is_plain and _defined_in(method) == module


def _defined_in(function: object) -> object:
    """Unlike `__module__`, this tells a wrapper from the function that it wraps."""
    return getattr(function, "__globals__", {}).get("__name__")


def reserve(request: Any) -> None:
    from celery.worker import state

    state.task_reserved(request)


def unreserve(request: Any, *, forget: bool) -> None:
    """Stop counting a request against the pool. Unless forgotten, a revoke still finds it."""
    from celery.worker import state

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
    from celery.concurrency import solo

    return issubclass(pool, solo.TaskPool)


def prefetch_widener(qos: Any) -> Callable[[int], None]:
    """Sets what is added to the count that Celery keeps, and resets after each reconnect."""
    apply, extra = qos.callback, 0

    def apply_with_extra(prefetch_count: int) -> None:
        apply(prefetch_count=prefetch_count and min(prefetch_count + extra, PREFETCH_COUNT_MAX))

    def widen(by: int) -> None:
        nonlocal extra
        if by != extra:
            # The consumer's loop applies the count whenever it differs from `prev`.
            extra, qos.prev = by, None

    qos.callback = apply_with_extra
    return widen


def has_static_prefetch(consumer: Any) -> bool:
    """With quorum queues, a consumer keeps the prefetch count that it started with."""
    from celery.utils.quorum_queues import detect_quorum_queues

    app, driver = consumer.app, consumer.connection.transport.driver_type
    return bool(app.conf.worker_detect_quorum_queues and detect_quorum_queues(app, driver)[0])


def restore(consumer: Any, requests: Iterable[Any]) -> None:
    """Put messages of a lost Redis connection back now, not after the visibility timeout."""
    if consumer.connection.transport.driver_type == "redis":
        for request in requests:
            consumer.task_consumer.channel.qos.restore_by_tag(request.message.delivery_tag)


def hand_back(consumer: Any, requests: Sequence[Any]) -> None:
    """Stop consuming, and requeue messages so that other workers get them in this order."""
    consumer.task_consumer.cancel()
    channel = consumer.task_consumer.channel
    # A BRPOP that is still waiting would take the first of them, with nobody to read it.
    if consumer.connection.transport.driver_type == "redis" and channel._in_poll:
        with suppress(Empty):
            channel._brpop_read()
    for request in requests:
        request.message.requeue()


def validates_models(function: Any) -> bool:
    """Whether a task's function is under the wrapper of `pydantic=True`."""
    while function and _defined_in(function) != Celery.__module__:
        function = getattr(function, "__wrapped__", None)
    return function is not None


def wake_often(connection: Any, is_busy: Callable[[], bool]) -> None:
    """Without an event loop, the consumer does what it is asked only between sleeps of 2 s."""
    drain = connection.drain_events

    def drain_events(timeout: float | None = None) -> Any:
        return drain(timeout=min(timeout, 0.05) if timeout and is_busy() else timeout)

    connection.drain_events = drain_events


def survive_lost_redis(consumer: Any) -> None:
    """Celery 5.7 dies of an AttributeError when it restores or rejects a message on a lost Redis
    connection. Waiters would make that the rule, so turn it into the error that Celery expects.
    """
    if consumer.connection.transport.driver_type == "redis":
        channel, transport = consumer.task_consumer.channel, consumer.connection.transport
        read_parameters = channel._connparams

        def parameters(*args: Any, **kwargs: Any) -> Any:
            if transport.client is None:
                raise OSError("The connection is closed.")
            return read_parameters(*args, **kwargs)

        channel._connparams = parameters


def before_revoking(callback: Callable[[Celery, list[str]], None]) -> None:
    """Celery has no signal for `control.revoke`."""
    from celery.app.control import Control

    revoke = Control.revoke

    @wraps(revoke)
    def observed(control: Control, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        callback(control.app, list(maybe_list(task_id) or ()))
        return revoke(control, task_id, *args, **kwargs)

    Control.revoke = observed


def after_purging(callback: Callable[[Celery], None]) -> None:
    """Nor for `control.purge`, which `celery worker --purge` uses too."""
    from celery.app.control import Control

    purge = Control.purge

    @wraps(purge)
    def observed(control: Control, *args: Any, **kwargs: Any) -> Any:
        count = purge(control, *args, **kwargs)
        callback(control.app)
        return count

    Control.purge = Control.discard_all = observed


def after_purge_command(callback: Callable[[], None]) -> None:
    """Nor for `celery purge`, which goes straight to the broker."""
    from celery.bin.purge import purge as command

    purge = command.callback

    @wraps(purge)
    def observed(*args: Any, **kwargs: Any) -> None:
        purge(*args, **kwargs)
        callback()

    command.callback = observed


def on_revoke_command(callback: Callable[[Celery, list[str]], None]) -> None:
    """Nor for a worker's receipt of it, until the message is about to run."""
    from celery.worker.control import Panel

    revoke = Panel.data["revoke"]

    @wraps(revoke)
    def observed(state: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        callback(state.app, list(maybe_list(task_id) or ()))
        return revoke(state, task_id, *args, **kwargs)

    Panel.data["revoke"] = observed


def current_app() -> Celery:
    """Celery's current app is that of one thread, and in others an empty stand-in."""
    app = _state.get_current_app()
    if app.main == "default" and not app.set_as_current:
        real = [other for other in tuple(_state._get_active_apps()) if other.set_as_current]
        if len(real) == 1:
            return real[0]
    return app


def behind_proxy(app: Celery) -> Celery:
    """A task that is used before it is bound binds itself to the proxy `current_app`."""
    return app._get_current_object() if isinstance(app, Proxy) else app


def decorating_app(cls: type) -> Celery | None:
    """The app whose decorator has made this class, if one has."""
    return vars(cls).get("app") if vars(cls).get("_decorated") else None


def registered_task(app: Celery, name: str) -> Task | None:
    """Unlike `app.tasks`, this and `registered_tasks` do not finalize the app."""
    return app._tasks.get(name)


def registered_tasks(app: Celery) -> list[Task]:
    return list(app._tasks.values())


def binding_mutex(app: Celery) -> AbstractContextManager[Any]:
    """Celery binds under this re-entrant mutex when it finalizes, so a second could deadlock."""
    mutex: AbstractContextManager[Any] = app._finalize_mutex
    return mutex


def bind_if_unbound(task: Task) -> None:
    if not task.__bound__:
        task.bind(task.app)


def stores_results(backend: object) -> bool:
    return not isinstance(backend, DisabledBackend)


def shares_results(backend: object) -> bool:
    """Whether anyone but the sender can wait for a result, or there is none to wait for."""
    return not isinstance(backend, RPCBackend)
