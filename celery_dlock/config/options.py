"""The options of a locked task: each is declared here, and nowhere else."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from celery import Task

from celery_dlock.config import values
from celery_dlock.config.settings import read_header_rules
from celery_dlock.config.values import at_least, one_of, optional
from celery_dlock.errors import ConfigurationError
from celery_dlock.keys import Keys, digest

POLICIES = ("skip", "retry", "wait")
_OTHER_LIBRARIES_OPTIONS = ("once", "unique_on", "raise_on_duplicate", "lock_expiry", "heimdall")
_MISTAKEN_FOR_THE_LEASE = ("lock_timeout", "dlock_lease")

Duration = float | timedelta


class TaskOptions:
    """The base that gives `LockedTask` its options, as `name: Annotated[type, check] = default`."""

    on_contention: Annotated[str | None, optional(one_of(*POLICIES))] = None
    """What a call does if its key is taken: "skip" (the default), "retry" or "wait"."""
    lock_args: Annotated[Sequence[str] | None, optional(values.names)] = None
    """The names of the arguments in the key. By default, all."""
    lock_key: Annotated[str | Callable[..., Any] | None, optional(values.template_or_function)] = (
        None
    )
    """The whole key, as a format string or a function of the task's arguments."""
    lock_wait_timeout: Annotated[Duration | None, optional(values.seconds)] = None
    """How long "retry" and "wait" go on before LockTimeout."""
    lock_retry_delay: Annotated[Duration, at_least(0.001)] = 1
    """The first delay of "retry". It doubles with each try."""
    lock_retry_delay_max: Annotated[Duration, at_least(0.001)] = 60
    """Where the doubling ends."""
    lock_limit: Annotated[int, values.count] = 1
    """How many calls may hold the key at once."""
    lock_min_hold: Annotated[Duration, values.seconds_or_off] = 0
    """How long after a run starts the key is closed to fresh calls of this task."""
    unique: Annotated[bool | Literal["key"], values.flag_or_key] = False
    """Drop duplicates when they are sent. "key" takes all calls with one key for equal."""
    unique_for: Annotated[Duration, at_least(0.001)] = timedelta(minutes=5)
    """How long duplicates are dropped if the queued call never starts."""
    on_lock_lost: Annotated[str, one_of("interrupt", "continue")] = "interrupt"
    """Whether a body that has lost its lock gets LockLost, or runs on."""


CHECKS = values.checks_of(TaskOptions)


class Options(SimpleNamespace):
    """A task's options once they are checked: under the same names, with durations in seconds."""

    def __init__(self, task: Task) -> None:
        _refuse_misspellings(task)
        if inspect.iscoroutinefunction(body_of(task)):
            raise ConfigurationError(
                "an async function would run after its lock is released. "
                "Call it with asyncio.run() from a plain function."
            )
        super().__init__(**{n: check(n, _given(task, n)) for n, check in CHECKS.items()})
        if self.lock_args is not None and self.lock_key is not None:
            raise ConfigurationError("lock_key replaces the arguments in the key: drop lock_args.")
        self.tag = digest(task.name)[:16]
        """Stands for the task in the names of its claims."""
        self.header_rules = rules = read_header_rules(task.app.conf)
        as_json = task.serializer == "json"
        self.keys = Keys(task.name, task.run, self.lock_args, self.lock_key, as_json, rules.in_key)
        if self.on_contention is None and self.keys.is_shared:
            raise ConfigurationError(
                "unequal calls can share its key, so set on_contention to 'wait' or 'retry' "
                "(all of them run) or to 'skip' (a call that finds the key taken is dropped)."
            )

    def policy_for(self, sent_with: str | None = None, has_dependents: bool = False) -> str:
        """The policy that a call was sent with, or the task's, or that which its canvas needs."""
        if sent_with:
            # It may come from a later release, and waiting loses nothing.
            return sent_with if sent_with in POLICIES else "wait"
        return self.on_contention or ("wait" if has_dependents else "skip")

    def wait_timeout_under(self, policy: str) -> float | None:
        """Under "skip" a call waits only if it must run, so it never times out."""
        return None if policy == "skip" else self.lock_wait_timeout


def is_locked(task: object) -> bool:
    return isinstance(task, TaskOptions)


def check_policy_of_call(options: dict[str, Any]) -> None:
    """Make `on_contention` exact among the options of `apply_async` or `apply`."""
    if policy := options.get("on_contention"):
        options["on_contention"] = CHECKS["on_contention"]("on_contention", policy)


def body_of(task: Task) -> Any:
    """`run` as the class has it, without the guard and `autoretry_for` on the instance."""
    run = inspect.getattr_static(type(task), "run")
    return run.__get__(task, type(task)) if hasattr(run, "__get__") else run


def _given(task: Task, name: str) -> Any:
    # The decorator makes a function a class attribute, but it is a method only if it says so.
    value = inspect.getattr_static(task, name)
    return value if inspect.isfunction(value) and not _is_method(value) else getattr(task, name)


def _refuse_misspellings(task: Task) -> None:
    """Celery takes any option without complaint, so a typo would silently mean the default."""
    ours = [base for base in type(task).__mro__ if hasattr(base, "lock_options")]
    for name, value in (item for base in ours for item in vars(base).items()):
        if name in CHECKS or name in vars(Task) or name in vars(ours[-1]) or _is_method(value):
            continue
        if name in _OTHER_LIBRARIES_OPTIONS:
            raise ConfigurationError(f"{name} is another library's option. See docs/migrating.md.")
        if name in _MISTAKEN_FOR_THE_LEASE:
            raise ConfigurationError(
                f"there is no option {name}. A lock lasts as long as its run; see the app's "
                "dlock_lease for a dead holder, and lock_wait_timeout for a waiting call."
            )
        if close := difflib.get_close_matches(name, CHECKS, n=1, cutoff=0.81):
            raise ConfigurationError(f"there is no option {name}. Did you mean {close[0]}?")


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) and [*inspect.signature(value).parameters][:1] == ["self"]
