"""The hooks by which a module in `features/` takes part in a call's send and its attempts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from celery import Task

from celery_dlock.config.options import Options
from celery_dlock.execution.decision import Decision, Obstacle
from celery_dlock.leases.label import Label, read_label
from celery_dlock.stores.base import Claim, Conditions

if TYPE_CHECKING:
    from celery_dlock.execution.attempt import Attempt

Publish = Callable[..., Any]
"""Is called as `publish(args, kwargs, **options)`, and returns the call's AsyncResult."""

FEATURES: list["Feature"] = []


class Feature:
    """Subclass it, and override the hooks that you need. One instance serves all threads."""

    claims: ClassVar[Mapping[str, str]] = {}
    """The kinds of claims that it owns, and the sentence that `dlock list` shows for each, which
    may use {id} and {time}. A kind whose sentence is empty is not shown anywhere.
    A claim's name is its kind, and perhaps a dash and what it is about.
    """

    def __init_subclass__(cls) -> None:
        FEATURES.append(cls())

    def install(self) -> None:
        """Hook into Celery. Called once in each process, when its first locked task is bound."""

    def on_consumer_start(self, consumer: Any, on_stop: ExitStack) -> None:
        """A worker has connected to its broker. `on_stop` is closed when that connection ends."""

    def check(self, options: Options) -> None:
        """Raise ConfigurationError for options that make no sense together."""

    def call_behind(self, claim: Claim) -> tuple[str | None, str | None]:
        """The task name and the task id that `key_status` and `dlock list` show for a claim."""
        return None, None

    # In the sender, where options are `task.lock_options`. Calls by name do not come through here.

    def handles_send(self, task: Task, options: Mapping[str, Any]) -> bool:
        return False

    def send(self, task: Task, publish: Publish, args: Any, kwargs: Any, /, **options: Any) -> Any:
        """Wraps `apply_async`, also for a task's retries. Features nest in no fixed order."""
        return publish(args, kwargs, **options)

    # Where the call runs. The other hooks are called only if `applies_to` says so.

    def applies_to(self, attempt: "Attempt") -> bool:
        return False

    def conditions(self, attempt: "Attempt") -> Conditions:
        """The claims that keep this call out, by name, and the value that each may have."""
        return {}

    def obstacle(self, attempt: "Attempt", claim: Claim) -> Obstacle | None:
        """What it means that this claim has refused the call. With None, the call passes it."""
        return Obstacle(f"closed for another {claim.ttl:.1f} s", claim.ttl)

    def may_give_up(self, attempt: "Attempt", decision: Decision) -> bool:
        """The call is about to be skipped or to time out. With False, it waits on."""
        return True

    def claims_at_grant(self, attempt: "Attempt", owner: str) -> Sequence[Claim]:
        """Written in one step with the grant of the key to `owner`."""
        return ()

    def claims_at_end(self, attempt: "Attempt") -> Sequence[Claim]:
        """Written in one step with the release, whether the body returned, raised or retried.

        A call that was skipped or timed out writes them too, and has no `attempt.hold`. One that
        retries also writes them at its retry. None are written if LockLost ends the body, if the
        message is requeued or the process is killed, or if the thread held the key already.
        """
        return ()

    def after_waiting(self, attempt: "Attempt") -> None:
        """The call has its key or has given up, so it is no longer queued or waiting."""


def kind_of(claim_name: str) -> str:
    return claim_name.partition("-")[0]


def feature_of(claim_name: str) -> Feature:
    """A claim that only a later release knows gets the defaults."""
    return next((f for f in FEATURES if kind_of(claim_name) in f.claims), None) or Feature()


def wording_of(claim_name: str) -> str:
    return feature_of(claim_name).claims.get(kind_of(claim_name), "claimed for another {time}")


def signed_claim(name: str, owner: str, label: str, ttl: float) -> Claim:
    """A claim that says which hold has made it."""
    return Claim(name, f"{owner} {label}", ttl)


def signer_of(claim: Claim) -> tuple[str, Label]:
    """The owner and the label in a `signed_claim`."""
    owner, _, label = claim.value.partition(" ")
    return owner, read_label(label)


def signing_call(claim: Claim) -> tuple[str, str]:
    """`call_behind` for a `signed_claim`."""
    _, label = signer_of(claim)
    return label.task, label.id
