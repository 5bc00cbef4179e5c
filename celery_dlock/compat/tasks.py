"""The insides of Celery's apps, tasks and result backends."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

from celery import Celery, Task, _state
from celery.app import app_or_default
from celery.app.amqp import AMQP
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.signals import before_task_publish

NEEDS = (
    "celery._state _get_active_apps",
    "celery:Celery _tasks _finalize_mutex",
    "celery:Task __bound__ __trace__",
    "celery.app.trace trace_ok_t",
)
Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]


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


def validates_models(function: Any) -> bool:
    """Whether a task's function is under the wrapper of `pydantic=True`."""
    while function and _defined_in(function) != Celery.__module__:
        function = getattr(function, "__wrapped__", None)
    return function is not None


def current_app() -> Celery:
    """Celery's current app is that of one thread, and in others an empty stand-in."""
    app = app_or_default()
    if app.main == "default" and not app.set_as_current:
        real = [other for other in tuple(_state._get_active_apps()) if other.set_as_current]
        if len(real) == 1:
            return real[0]
    return app


def decorating_app(cls: type) -> Celery | None:
    """The app whose decorator has made this class, if one has."""
    return vars(cls).get("app") if vars(cls).get("_decorated") else None


def registered_tasks(app: Celery) -> Mapping[str, Task]:
    """Unlike `app.tasks`, this does not finalize the app."""
    tasks: Mapping[str, Task] = app._tasks
    return tasks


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
