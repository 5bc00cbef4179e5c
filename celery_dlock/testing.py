"""Test your own tasks against a held key, a lost lock and a store that is down, with no server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from celery.canvas import Signature

from celery_dlock.config import runtime
from celery_dlock.errors import LockError, StoreUnavailable
from celery_dlock.keys import checked_key
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import write_label
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.messages.context import ANY_CONTEXT
from celery_dlock.status import attempt_for
from celery_dlock.stores.base import AcquireRequest, Granted, Refused, Snapshot
from celery_dlock.stores.memory import MemoryStore

__all__ = ["FakeLocks"]

# Long enough to sit at a breakpoint.
LEASE = 86400


class _FallibleStore(MemoryStore):
    """Releases get through an outage, so that no key stays held after the `with` block."""

    is_down = False

    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        self._answer()
        return super().acquire(request)

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        self._answer()
        return super().read(key, names)

    def owners(self, key: str) -> list[str]:
        return [holder.owner for holder in super().read(key).holders]

    def _answer(self) -> None:
        if self.is_down:
            raise StoreUnavailable("The lock store is down, because the test says so.")


class FakeLocks:
    """While entered, every app locks in one clean memory store. The `dlock` fixture is one.

    Methods take a key as text, or a call such as `sync.s(42)`.
    """

    def __init__(self) -> None:
        self._store = _FallibleStore(LEASE)
        self._leases = LeaseManager(self._store)

    def __enter__(self) -> "FakeLocks":
        self._outer, runtime.stand_in = runtime.stand_in, self._leases
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        runtime.stand_in = self._outer
        self._leases.close()

    @contextmanager
    def held(self, call: Signature | str) -> Iterator[None]:
        """Someone else holds the key: every permit, for a call with a `lock_limit`."""
        key = _key_of(call)
        limit = 1 if isinstance(call, str) else call.type.lock_options.lock_limit
        label = write_label("a test", "other", context=ANY_CONTEXT)
        requests = [AcquireRequest(key, new_id(), limit, label) for _ in range(limit)]
        try:
            if not all(isinstance(self._store.acquire(request), Granted) for request in requests):
                raise LockError(f"{key!r} is held already.")
            yield
        finally:
            for request in requests:
                self._store.release(key, request.owner)

    def lose(self, call: Signature | str | Hold) -> None:
        """Take the key from its holders, who learn of it at once. Call it while they run."""
        key = call.key if isinstance(call, Hold) else _key_of(call)
        if not (owners := self._store.owners(key)):
            raise LockError(f"Nobody holds {key!r}, so nobody can lose it.")
        for owner in owners:
            self._store.release(key, owner)
        self._leases.renew()
        self._leases.interrupt_lost()

    @contextmanager
    def outage(self) -> Iterator[None]:
        """The store is down."""
        was_down, self._store.is_down = self._store.is_down, True
        try:
            yield
        finally:
            self._store.is_down = was_down

    def is_held(self, call: Signature | str) -> bool:
        """Whether anyone holds the key."""
        return bool(self._store.owners(_key_of(call)))


def _key_of(call: Signature | str) -> str:
    return checked_key(call) if isinstance(call, str) else attempt_for(call).key
