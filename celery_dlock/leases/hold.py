"""A hold: the right of one owner to a key, until it is released or its lease runs out."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from celery_dlock.errors import LockLost


class Ledger:
    """Where a prefork child shows its holds to the supervisor. This base class records nothing."""

    def add(self, hold: "Hold") -> None:
        """The acquire request for a hold is about to be sent."""

    def update(self, hold: "Hold") -> None:
        """A hold's `deadline`, `loss` or `interrupt` has changed."""

    def remove(self, hold: "Hold") -> None:
        """A hold is certainly not in the store."""

    def renewed_until(self, hold: "Hold") -> float:
        """The deadline that the supervisor's renewals have given a hold, or 0."""
        return 0


NO_LEDGER = Ledger()


@dataclass(eq=False, repr=False)
class Hold:
    """What `self.lock` is in a running task. `key`, `token`, `lost` and `check` are public."""

    key: str
    owner: str
    task: str = ""
    task_id: str = ""
    ledger: Ledger = NO_LEDGER

    token = 0
    since = 0.0
    deadline = 0.0
    """When, on the monotonic clock, the hold counts as lost unless it is renewed."""
    loss = ""
    """Why the hold is lost, if it is."""
    depth = 1
    """How often its thread has taken the key without releasing it."""
    is_released = was_interrupted = loss_was_reported = False
    was_raised = False
    """LockLost has been raised for it, by an interrupt or by `check`."""
    interrupt: Callable[[], None] | None = None
    """Raises LockLost in the body that runs under the hold, while there is one."""
    thread_holds: "Held | None" = None
    """All the holds of the thread that took this one."""

    @property
    def lost(self) -> bool:
        """Whether someone else may have been granted the key. Once true, it stays true."""
        if not self.loss and not self.is_released and monotonic() > self.deadline:
            self.deadline = max(self.deadline, self.ledger.renewed_until(self))
            if monotonic() > self.deadline:
                self.loss = "its lease could not be renewed in time"
                self.ledger.update(self)
        return bool(self.loss)

    @property
    def wants_renewal(self) -> bool:
        """Renewing a lost hold would block the key for as long as its body hangs."""
        return not self.lost

    def check(self) -> None:
        """Raise LockLost if the hold is lost."""
        if self.lost:
            raise self.error()

    def error(self) -> LockLost:
        self.was_raised = True
        return LockLost(f"The lock on {self.key!r} is lost: {self.loss}.")

    def __repr__(self) -> str:
        return f"<Hold {self.key!r} token={self.token}>"


Held = dict[tuple[object, str], Hold]
_held: ContextVar[tuple[tuple[int, int], Held] | None] = ContextVar("dlock_held", default=None)


def held_here() -> Held:
    """The holds of this thread or greenlet, by lease manager and key."""
    found, here = _held.get(), (os.getpid(), threading.get_ident())
    # A copied context or a fork inherits the variable, but must not inherit the holds.
    if found is None or found[0] != here:
        found = (here, {})
        _held.set(found)
    return found[1]
