"""A task's lock options, checked once."""

import difflib
import inspect
from dataclasses import dataclass, replace
from typing import Any, Literal

from celery import Task

from celery_dlock.claims import CLOSED, RETRY
from celery_dlock.config import values
from celery_dlock.errors import ConfigurationError
from celery_dlock.keys import Keys, digest
from celery_dlock.messages.context import HeaderRules

POLICIES = ("skip", "retry", "wait")
NAMES = (
    "on_contention",
    "lock_args",
    "lock_key",
    "lock_wait_timeout",
    "lock_retry_delay",
    "lock_retry_delay_max",
    "lock_limit",
    "lock_min_hold",
    "unique",
    "unique_for",
    "on_lock_lost",
)
FOREIGN_NAMES = ("once", "unique_on", "raise_on_duplicate", "lock_expiry", "heimdall")
LEASE_NAMES = ("lock_timeout", "dlock_lease")


@dataclass(frozen=True)
class Options:
    keys: Keys
    header_rules: HeaderRules
    policy: str
    is_policy_given: bool
    wait_timeout: float | None
    retry_delay: float
    retry_delay_max: float
    limit: int
    min_hold: float
    unique: bool | Literal["key"]
    unique_for: float
    interrupts: bool
    tag: str
    """Stands for the task in the names of its claims."""

    @property
    def retry_claim(self) -> str:
        """The name of the claim that keeps the key for the task's own retry, if it makes one."""
        return f"{RETRY}-{self.tag}" if self.policy == "skip" and self.limit == 1 else ""

    @property
    def closed_claim(self) -> str:
        return f"{CLOSED}-{self.tag}"

    def for_call(self, policy: str, has_dependents: bool = False) -> "Options":
        """Under the policy that a call was sent with, or else that which its canvas needs."""
        if not policy:
            policy = "wait" if has_dependents and not self.is_policy_given else self.policy
        elif policy not in POLICIES:
            policy = "wait"
        return self if policy == self.policy else replace(self, policy=policy)


def body_of(task: Task) -> Any:
    """`run` as the class has it, without the guard and `autoretry_for` on the instance."""
    run = inspect.getattr_static(type(task), "run")
    return run.__get__(task, type(task)) if hasattr(run, "__get__") else run


def read_options(task: Task) -> Options:
    try:
        return _read(task)
    except ConfigurationError as error:
        raise ConfigurationError(f"Task {task.name}: {error}") from None


def _read(task: Task) -> Options:
    _refuse_misspellings(task)
    if inspect.iscoroutinefunction(body_of(task)):
        raise ConfigurationError(
            "an async function would run after its lock is released. "
            "Call it with asyncio.run() from a plain function."
        )
    if task.lock_args is not None and task.lock_key is not None:
        raise ConfigurationError("lock_key replaces the arguments in the key: drop lock_args.")
    as_json = task.serializer == "json"
    lock_args = None if task.lock_args is None else values.names("lock_args", task.lock_args)
    rules = HeaderRules(task.app.conf)
    keys = Keys(task.name, task.run, lock_args, _lock_key(task), as_json, rules.in_key)
    if task.on_contention is None and keys.is_shared:
        raise ConfigurationError(
            "unequal calls can share its key, so set on_contention to 'wait' or 'retry' "
            "(all of them run) or to 'skip' (a call that finds the key taken is dropped)."
        )
    policy = "skip" if task.on_contention is None else checked_policy(task.on_contention)
    limit = values.count("lock_limit", task.lock_limit)
    timeout, tag = task.lock_wait_timeout, digest(task.name)[:16]
    on_lost = values.choice("on_lock_lost", task.on_lock_lost, ("interrupt", "continue"))
    options = Options(
        keys,
        rules,
        policy,
        task.on_contention is not None,
        None if timeout is None else values.seconds("lock_wait_timeout", timeout),
        values.seconds("lock_retry_delay", task.lock_retry_delay, least=0.001),
        values.seconds("lock_retry_delay_max", task.lock_retry_delay_max, least=0.001),
        limit,
        values.seconds("lock_min_hold", task.lock_min_hold or 0),
        _unique(task.unique),
        values.seconds("unique_for", task.unique_for, least=0.001),
        on_lost == "interrupt",
        tag,
    )
    if options.min_hold and options.limit > 1:
        raise ConfigurationError("lock_min_hold needs a lock_limit of 1.")
    return options


def _refuse_misspellings(task: Task) -> None:
    """Celery takes any option without complaint, so a typo would silently mean the default."""
    ours = [base for base in type(task).__mro__ if hasattr(base, "lock_options")]
    for name, value in (item for base in ours for item in vars(base).items()):
        if name in NAMES or name in vars(Task) or name in vars(ours[-1]) or _is_method(value):
            continue
        if name in FOREIGN_NAMES:
            raise ConfigurationError(f"{name} is another library's option. See docs/migrating.md.")
        if name in LEASE_NAMES:
            raise ConfigurationError(
                f"there is no option {name}. A lock lasts as long as its run; see the app's "
                "dlock_lease for a dead holder, and lock_wait_timeout for a waiting call."
            )
        if close := difflib.get_close_matches(name, NAMES, n=1, cutoff=0.81):
            raise ConfigurationError(f"there is no option {name}. Did you mean {close[0]}?")


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) and [*inspect.signature(value).parameters][:1] == ["self"]


def checked_policy(policy: object) -> str:
    return values.choice("on_contention", policy, POLICIES)


def _unique(value: object) -> bool | Literal["key"]:
    if isinstance(value, str) and value.strip().lower() == "key":
        return "key"
    try:
        return values.flag("unique", value)
    except ConfigurationError:
        raise values.refuse("unique", "True, False or 'key'", value) from None


def _lock_key(task: Task) -> Any:
    # The decorator makes a function a class attribute, but it is a method only if it says so.
    key = inspect.getattr_static(task, "lock_key")
    if not inspect.isfunction(key) or _is_method(key):
        key = task.lock_key
    if key is None or callable(key) or (isinstance(key, str) and key):
        return key
    raise values.refuse("lock_key", "a format string or a function", key)
