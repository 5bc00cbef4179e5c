"""A store inside one process, for tests and demos. The real stores are checked against it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic, time_ns

from celery_dlock.compat import threads
from celery_dlock.stores.base import (
    ABSENT,
    AcquireRequest,
    Claim,
    Conditions,
    Granted,
    Holder,
    QueueEntry,
    Refused,
    Snapshot,
    Store,
    admits,
)
from celery_dlock.stores.inboxes import Inboxes


@dataclass
class _Hold:
    label: str
    token: int
    since: float
    deadline: float


@dataclass
class _Key:
    """One key as of `now`. Each queue entry and each claim is paired with its deadline."""

    now: float = 0
    holds: dict[str, _Hold] = field(default_factory=dict)
    entries: dict[str, tuple[QueueEntry, float]] = field(default_factory=dict)
    claims: dict[str, tuple[str, float]] = field(default_factory=dict)

    def advance(self) -> bool:
        """Drop the holds and entries that have expired, and tell whether there were any."""
        self.now, before = monotonic(), len(self.holds) + len(self.entries)
        self.holds = {o: hold for o, hold in self.holds.items() if hold.deadline > self.now}
        self.entries = {r: entry for r, entry in self.entries.items() if entry[1] > self.now}
        return len(self.holds) + len(self.entries) < before

    def admits(self, limit: int, rank: str) -> bool:
        return admits(limit, rank, len(self.holds), list(self.entries))

    def find(self, names: Iterable[str]) -> dict[str, Claim]:
        found = ((name, *self.claims[name]) for name in names if name in self.claims)
        return {n: Claim(n, value, end - self.now) for n, value, end in found if end > self.now}

    def write(self, claims: Sequence[Claim]) -> None:
        for name, value, ttl in claims:
            if ttl:
                self.claims[name] = (value, self.now + ttl)
            elif name in self.claims and self.claims[name][0].endswith(value):
                del self.claims[name]

    def snapshot(self, names: Iterable[str]) -> Snapshot:
        holders = [
            Holder(owner, hold.label, hold.token, self.now - hold.since, hold.deadline - self.now)
            for owner, hold in self.holds.items()
        ]
        queue = [self.entries[rank][0].label for rank in sorted(self.entries)]
        return Snapshot(holders, queue, self.find(names))


class MemoryStore(Store):
    address = "memory://"
    tied_to_process = True

    def __init__(self, lease: float) -> None:
        self.lease = lease
        self._keys: dict[str, _Key] = {}
        self._mutex = threads.mutex()
        self._inboxes: Inboxes[str] = Inboxes()
        self._last_ticket = 0

    @contextmanager
    def _open(self, key: str, *, announce: bool = False) -> Iterator[_Key]:
        """Lock a key. With `announce`, or if something has expired, wake the waiter that is due."""
        first = None
        with self._mutex:
            state = self._keys.pop(key, None) or _Key()
            announce |= state.advance()
            try:
                yield state
            finally:
                if state.holds or state.entries or state.claims:
                    self._keys[key] = state
            if announce and state.entries:
                entry = state.entries[min(state.entries)][0]
                first = entry if state.admits(entry.limit, entry.rank) else None
        if first:
            self._inboxes.put(first.inbox, first.rank)

    def _next_ticket(self) -> int:
        self._last_ticket = max(self._last_ticket + 1, time_ns() // 1000)
        return self._last_ticket

    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        with self._open(request.key, announce=bool(request.rank)) as state:
            if request.owner not in state.holds:
                fails_condition = request.is_refused_by(state.find(request.conditions))
                if fails_condition or not state.admits(request.limit, request.rank):
                    return Refused(state.snapshot(request.conditions))
                state.entries.pop(request.rank, None)
                state.write(request.claims)
                hold = _Hold(request.label, self._next_ticket(), state.now, state.now + self.lease)
                state.holds[request.owner] = hold
            return Granted(state.holds[request.owner].token)

    def relabel(self, key: str, owner: str, label: str) -> None:
        with self._open(key) as state:
            if owner in state.holds:
                state.holds[owner].label = label

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        held = {}
        for key, owner in holds:
            with self._open(key) as state:
                held[owner] = owner in state.holds
                if held[owner]:
                    state.holds[owner].deadline = state.now + self.lease
        return held

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        with self._open(key, announce=True) as state:
            state.write(claims)
            state.holds.pop(owner, None)

    def ticket(self, key: str = "") -> int:
        with self._open(""):
            return self._next_ticket()

    def enqueue(self, entry: QueueEntry) -> float:
        with self._open(entry.key) as state:
            state.entries[entry.rank] = (entry, state.now + self.lease)
            if state.admits(entry.limit, entry.rank):
                return 0
            deadlines = [hold.deadline for hold in state.holds.values()]
            return min(deadlines + [end for _, end in state.entries.values()]) - state.now

    def dequeue(self, key: str, rank: str) -> None:
        with self._open(key, announce=True) as state:
            state.entries.pop(rank, None)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        return self._inboxes.take(inbox, timeout)

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        with self._open(key) as state:
            for name, value in (provided or {}).items():
                if state.find([name]).get(name, Claim(name, ABSENT)).value != value:
                    return False
            state.write(claims)
            return True

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        with self._open(key) as state:
            return state.snapshot(names)

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        for key in [only] if only else list(self._keys):
            with self._open(key) as state:
                snapshot = state.snapshot(list(state.claims))
            if any(snapshot):
                yield key, snapshot

    def sweep(self) -> None:
        # Opening a key moves it to the end, so the next sweep goes on from here.
        for key in list(self._keys)[:1000]:
            with self._open(key) as state:
                state.claims = {n: c for n, c in state.claims.items() if c[1] > state.now}

    def weaknesses(self) -> list[str]:
        return ["The memory store excludes calls within one process or one worker only."]

    def close(self) -> None:
        self._inboxes.wake_all()


def from_url(url: str, options: object, prefix: str, lease: float) -> MemoryStore:
    return MemoryStore(lease)
