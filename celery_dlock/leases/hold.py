"""One execution's possession of a key."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

from celery_dlock.errors import LockLost


class Witness:
    """Is told of a process's holds, so that another process can look after them."""

    def announce(self, hold: "Hold") -> None:
        """A hold is about to be asked for."""

    def note(self, hold: "Hold") -> None:
        """Its deadline has changed, or whether it is lost or can be interrupted."""

    def forget(self, hold: "Hold") -> None:
        """A hold is surely not in the store."""

    def vouches_until(self, hold: "Hold") -> float:
        """The deadline that the other process's renewals have earned."""
        return 0


class Hold:
    """What `self.lock` is in a running task. `key`, `token`, `lost` and `check` are public."""

    token = 0
    since = 0.0
    deadline = 0.0
    """When, on the monotonic clock, the hold counts as lost unless it is renewed."""
    loss = ""
    depth = 1
    is_released = was_interrupted = False
    was_raised = False
    """LockLost has been raised for it, by an interrupt or by `check`."""
    interrupt: Callable[[], None] | None = None
    """Stops the body that depends on the hold, while there is one."""
    among: "Held | None" = None
    """The holds of the thread that took it."""

    def __init__(self, key: str, owner: str, task: str, task_id: str, witness: Witness) -> None:
        self.key = key
        self.owner = owner
        self.task = task
        self.task_id = task_id
        self.witness = witness

    @property
    def lost(self) -> bool:
        """Whether another may have been granted the key. Once true, it stays so."""
        if not self.loss and not self.is_released and monotonic() > self.deadline:
            self.deadline = max(self.deadline, self.witness.vouches_until(self))
            if monotonic() > self.deadline:
                self.loss = "its lease could not be renewed in time"
                self.witness.note(self)
        return bool(self.loss)

    @property
    def wants_renewal(self) -> bool:
        """Renewing a lost hold would keep the key from others for as long as its body hangs."""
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
    """The holds of this thread or greenlet, by keeper and key."""
    found, here = _held.get(), (os.getpid(), threading.get_ident())
    # A copied context or a fork inherits the variable, but must not inherit the holds.
    if found is None or found[0] != here:
        found = (here, {})
        _held.set(found)
    return found[1]
