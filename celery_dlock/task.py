"""`LockedTask`: where locking meets Celery's task class."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, cast

from celery import Celery, Task
from celery.exceptions import OperationalError, Reject

from celery_dlock import internals, wiring
from celery_dlock.compat import task_classes as bases
from celery_dlock.config.options import Options, read_options
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import ConfigurationError, LockLost
from celery_dlock.execution import inline as local
from celery_dlock.execution import sending
from celery_dlock.execution.attempt import current
from celery_dlock.execution.pool import locked_tracer
from celery_dlock.leases.hold import Hold

_APPLY = ("link", "link_error", "task_id", "retries", "throw", "logfile", "loglevel", "headers")
_APPLY_ASYNC = ("task_id", "producer", "link", "link_error", "shadow")


class LockedTask(Task):  # type: ignore[misc]
    """A task that runs only while it holds the lock on its key. See docs/reference.md."""

    on_contention: str | None = None
    lock_args: Sequence[str] | None = None
    lock_key: str | Callable[..., Any] | None = None
    lock_wait_timeout: float | timedelta | None = None
    lock_retry_delay: float | timedelta = 1
    lock_retry_delay_max: float | timedelta = 60
    lock_limit: int = 1
    lock_min_hold: float | timedelta = 0
    unique: bool | Literal["key"] = False
    unique_for: float | timedelta = timedelta(minutes=5)
    on_lock_lost: str = "interrupt"

    _is_bound = False

    # The guards go round the tracer and on the instance, where no subclass can override them.
    __trace__ = internals.WrappedTracer(locked_tracer)

    def __new__(cls, *args: Any, **kwargs: Any) -> "LockedTask":
        if cls.__module__.startswith("celery."):
            # With `task_cls`, the tasks that carry canvases derive from us. None may be skipped.
            return cast(LockedTask, bases.without_lock(cls, LockedTask)())
        if app := internals.decorating_app(cls):
            bases.add_app_class(cls, app, LockedTask)
            # Another thread may have made this task while the app's class was being imported.
            if (made := internals.registered_task(app, cls.name)) is not None:
                return cast(LockedTask, made)
        task: LockedTask = super().__new__(cls)
        task.run = local.guard_body(task)
        task.before_start = local.guard_start(task)  # type: ignore[method-assign]
        return task

    @classmethod
    def bind(cls, app: Celery) -> Any:
        with internals.binding_mutex(app):
            if bases.add_app_class_late(cls, app, LockedTask):
                return cls.bind(app)
            wiring.install(app)
            return super().bind(app)

    def _wait_until_bound(self) -> None:
        """Other threads can use a task while the first one is still applying its settings."""
        if not self._is_bound:
            with internals.binding_mutex(self.app):
                internals.bind_if_unbound(self)
                self._is_bound = True

    @cached_property
    def lock_options(self) -> Options:
        self._wait_until_bound()
        return read_options(self)

    @property
    def lock(self) -> Hold:
        """The running call's hold, with `key`, `token`, `lost` and `check()`."""
        attempt = current.get()
        while attempt and attempt.task is not self:
            attempt = attempt.outer
        if not attempt or not attempt.hold:
            raise AttributeError(f"{self.name} has a lock only in the thread of a running call.")
        return attempt.hold

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        self._wait_until_bound()
        options.update(zip(_APPLY_ASYNC, more, strict=False))
        return sending.send(self, super().apply_async, args, kwargs, options)

    def apply(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        options.update(zip(_APPLY, more, strict=False))
        return local.apply(self, super().apply, args, kwargs, options)

    def push_request(self, *args: Any, **kwargs: Any) -> None:
        self._wait_until_bound()
        super().push_request(*args, **kwargs)

    # In Django, Celery gives these two only to apps that name no `task_cls`.
    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **options: Any) -> None:
        from django.db import transaction

        transaction.on_commit(partial(self.apply_async, *args, **options))

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().retry(*args, **kwargs)
        except Reject as rejection:
            # Celery drops a call whose retry it cannot publish, and takes our interrupt for that.
            if isinstance(rejection.reason, LockLost):
                raise rejection.reason from None
            if self.acks_late and isinstance(rejection.reason, OperationalError):
                raise Reject(rejection.reason, requeue=True) from None
            raise

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        # Celery calls only the hooks that a class defines.
        super().before_start(task_id, args, kwargs)

    def after_return(
        self, status: str, retval: Any, task_id: str, *more: Any, **named: Any
    ) -> None:
        super().after_return(status, retval, task_id, *more, **named)
        # On a hard time limit this runs in the main process, which has no such attempt.
        if (attempt := current.get()) and attempt.task is self and attempt.delivery.id == task_id:
            attempt.end()


def check_tasks(app: Celery) -> None:
    """Raise ConfigurationError for the first locked task whose options cannot be used."""
    for task in app.tasks.values():
        if isinstance(task, LockedTask):
            limit, store = task.lock_options.limit, runtime_of(app).leases.store
            try:
                store.check_limit(limit)
            except ConfigurationError as error:
                raise ConfigurationError(f"Task {task.name}: lock_limit: {error}") from None
