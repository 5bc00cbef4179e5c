"""`Lock`, for code outside tasks."""

from datetime import timedelta

from celery import Celery

from celery_dlock.compat.tasks import current_app
from celery_dlock.config import values
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockError
from celery_dlock.execution.decision import describe_holders
from celery_dlock.keys import checked_key
from celery_dlock.leases.blocking import Turns
from celery_dlock.leases.events import emit
from celery_dlock.leases.hold import Hold, held_here
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import write_label
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.stores.base import AcquireRequest


class Lock:
    """Excludes other `Lock`s on `key`, and tasks whose `lock_key` gives the same text.

    Threads may share one. A thread may take a key again, and releases it as often as it took it.
    """

    def __init__(self, key: str, *, app: Celery | None = None, limit: int = 1) -> None:
        self.key = checked_key(key)
        self._app = app
        self._limit = values.count("limit", limit)
        self._taken: list[tuple[LeaseManager, Hold]] = []
        self._latest: Hold | None = None

    def acquire(self, blocking: bool = True, timeout: float | timedelta | None = None) -> bool:
        """Take the key, and tell whether that worked. Raises StoreUnavailable in an outage."""
        patience = None if timeout is None else values.seconds("timeout", timeout)
        leases = runtime_of(self._app or current_app()).leases
        hold = leases.reenter(self.key) or self._take(leases, patience if blocking else 0)
        if hold:
            self._taken.append((leases, hold))
            self._latest = hold
        return hold is not None

    def _take(self, leases: LeaseManager, timeout: float | None) -> Hold | None:
        request = AcquireRequest(self.key, new_id(), self._limit, write_label())
        answer = leases.acquire(request)
        if isinstance(answer, Hold):
            return answer
        emit("contended", self.key, "", "", reason=describe_holders(answer.snapshot.holders))
        with Turns(leases.wait_queue, self.key, self._limit, timeout) as turns:
            while turns.wait():
                request = request._replace(owner=new_id(), rank=turns.rank)
                if isinstance(answer := leases.acquire(request, waited=turns.waited), Hold):
                    return answer
        return None

    def release(self) -> None:
        """Give the key back. Raises LockLost if it was lost meanwhile."""
        self._release().check()

    def _release(self) -> Hold:
        if not (taken := self._mine()):
            raise LockError(f"This thread has not acquired {self.key!r} with this Lock.")
        self._taken.remove(taken)
        leases, hold = taken
        leases.release(hold)
        return hold

    def _mine(self) -> tuple[LeaseManager, Hold] | None:
        here = held_here()
        return next((t for t in self._taken.copy() if here.get((t[0], self.key)) is t[1]), None)

    @property
    def _hold(self) -> Hold:
        if not (hold := taken[1] if (taken := self._mine()) else self._latest):
            raise LockError(f"This Lock has not acquired {self.key!r} yet.")
        return hold

    @property
    def token(self) -> int:
        """The fencing token: higher than that of every earlier hold of the key."""
        return self._hold.token

    @property
    def lost(self) -> bool:
        """Whether another may have been granted the key while we held it."""
        return self._hold.lost

    def check(self) -> None:
        """Raise LockLost if the lock is lost."""
        self._hold.check()

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        hold = self._release()
        if error is None:
            hold.check()

    def __repr__(self) -> str:
        return f"<Lock {self.key!r}>"
