"""`LockedTask`: where locking meets Celery's task class."""

from functools import cache, cached_property, partial
from typing import Any, cast

from celery import Celery, Task, signals
from celery.exceptions import OperationalError, Reject

from celery_dlock import features  # noqa: F401
from celery_dlock.compat import task_classes, tasks
from celery_dlock.config.options import Options, TaskOptions, check_policy_of_call
from celery_dlock.errors import ConfigurationError, LockLost
from celery_dlock.execution import guards
from celery_dlock.execution.feature import FEATURES
from celery_dlock.execution.pool import locked_tracer
from celery_dlock.leases.hold import Hold

_APPLY = ("link", "link_error", "task_id", "retries", "throw", "logfile", "loglevel", "headers")
_APPLY_ASYNC = ("task_id", "producer", "link", "link_error", "shadow")


class LockedTask(TaskOptions, Task):  # type: ignore[misc]
    """A task that runs only while it holds the lock on its key. `TaskOptions` lists its options."""

    _is_bound = False

    # The guards wrap the tracer and sit on the instance, so that no subclass overrides them.
    __trace__ = tasks.WrappedTracer(locked_tracer)

    def __new__(cls, *args: Any, **kwargs: Any) -> "LockedTask":
        if cls.__module__.startswith("celery."):
            # With `task_cls`, Celery's own canvas tasks derive from us, and must not be locked.
            return cast(LockedTask, task_classes.without_lock(cls, TaskOptions)())
        if app := tasks.decorating_app(cls):
            task_classes.add_app_class(cls, app, LockedTask)
            # Another thread may have made this task while the app's class was being imported.
            if (made := tasks.registered_tasks(app).get(cls.name)) is not None:
                return cast(LockedTask, made)
        task: LockedTask = super().__new__(cls)
        task.run = guards.guard_body(task)
        task.before_start = guards.guard_start(task)  # type: ignore[method-assign]
        return task

    @classmethod
    def bind(cls, app: Celery) -> Any:
        with tasks.binding_mutex(app):
            if task_classes.add_app_class_late(cls, app, LockedTask):
                return cls.bind(app)
            app.steps["worker"].add("celery_dlock.worker.steps:Locks")
            app.steps["consumer"].add("celery_dlock.worker.steps:LockedCalls")
            _install()
            return super().bind(app)

    def _wait_until_bound(self) -> None:
        """Other threads can use a task while the first one is still applying its settings."""
        if not self._is_bound:
            with tasks.binding_mutex(self.app):
                tasks.bind_if_unbound(self)
                self._is_bound = True

    @cached_property
    def lock_options(self) -> Options:
        self._wait_until_bound()
        try:
            options = Options(self)
            for feature in FEATURES:
                feature.check(options)
        except ConfigurationError as error:
            raise ConfigurationError(f"Task {self.name}: {error}") from None
        return options

    @property
    def lock(self) -> Hold:
        """The running call's hold, with `key`, `token`, `lost` and `check()`."""
        attempt = guards.running_attempt(self)
        if not attempt or not attempt.hold:
            raise AttributeError(f"{self.name} has a lock only in the thread of a running call.")
        return attempt.hold

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        self._wait_until_bound()
        options.update(zip(_APPLY_ASYNC, more, strict=False))
        check_policy_of_call(options)
        publish = super().apply_async
        for feature in FEATURES:
            if feature.handles_send(self, options):
                publish = partial(feature.send, self, publish)
        return publish(args, kwargs, **options)

    def apply(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        options.update(zip(_APPLY, more, strict=False))
        return guards.guard_apply(self, super().apply, args, kwargs, options)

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
            # Celery drops a call if any error, even our interrupt, stops the retry's publish.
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
        if (attempt := guards.running_attempt(self)) and attempt.delivery.id == task_id:
            attempt.end()


@cache
def _install() -> None:
    for feature in FEATURES:
        feature.install()
    signals.worker_process_init.connect(_join_supervisor, weak=False)


def _join_supervisor(**_: object) -> None:
    from celery_dlock.prefork import child

    child.join()
