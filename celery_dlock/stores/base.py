"""What a store must do: keep holds, wait queues and claims.

To add a store, subclass `Store` and list it in `stores.REGISTRY`. `memory.py` is the model.
Times are in seconds, by the store's clock.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol


class Claim(NamedTuple):
    """A named value on a key, which expires after `ttl`."""

    name: str
    value: str = ""
    ttl: float = 0


Removal = Claim
"""Writing `Removal(name)`, which has no `ttl`, removes the claim of that name.
`Removal(name, ending)` removes it only if its value ends with that text.
"""

Conditions = Mapping[str, str]
"""Names of claims, each with the value that is expected of it."""
ABSENT = ""
"""As a condition: there is no claim of that name."""


class AcquireRequest(NamedTuple):
    """A request for a hold. Each has an owner of its own, so that sending it twice is safe."""

    key: str
    owner: str
    limit: int = 1
    label: str = ""
    rank: str = ""
    """That of the caller's entry in the wait queue, if it has one. A grant removes the entry."""
    conditions: Conditions = {}  # noqa: RUF012
    """A claim of one of these names refuses the request, unless it has the given value.

    `ABSENT` tolerates no value. A missing claim always passes.
    """
    claims: Sequence[Claim] = ()
    """Written if the request is granted."""

    def is_refused_by(self, claims: Mapping[str, Claim]) -> bool:
        """Whether one of these claims fails its condition."""
        return bool(unmet(self.conditions, claims))


def unmet(conditions: Conditions, claims: Mapping[str, Claim]) -> list[Claim]:
    """The claims that refuse an acquire request with these conditions."""
    found = (claims[name] for name in conditions if name in claims)
    return [c for c in found if conditions[c.name] == ABSENT or c.value != conditions[c.name]]


class QueueEntry(NamedTuple):
    """A waiter in a key's wait queue. Ranks are unique and sort as text; the lowest goes first."""

    key: str
    rank: str
    limit: int = 1
    label: str = ""
    inbox: str = ""
    """Where its turn is announced: see `QueueStore.listen`."""


class Holder(NamedTuple):
    owner: str
    label: str
    token: int
    age: float
    lease_left: float | None
    """None where the store cannot tell."""


class Snapshot(NamedTuple):
    """What a key looks like: `queue` has the labels of its entries, first to last."""

    holders: list[Holder]
    queue: list[str]
    claims: dict[str, Claim]


class Granted(NamedTuple):
    token: int


class Refused(NamedTuple):
    snapshot: Snapshot
    """Has those of the claims named in the request's conditions that exist."""


def admits(limit: int, rank: str, holders: int, ranks: Sequence[str]) -> bool:
    """A waiter must be first in the queue. Any other caller must leave room for all waiters."""
    if rank:
        return holders < limit and all(rank <= other for other in ranks)
    return holders + len(ranks) < limit


class LeaseStore(Protocol):
    """Holds, which expire unless they are renewed."""

    lease: float
    """How long a hold or a queue entry outlives its last renewal."""

    @abstractmethod
    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        """Take a hold, if the request's conditions pass and `admits` allows it."""

    @abstractmethod
    def relabel(self, key: str, owner: str, label: str) -> None:
        """Change the label of a hold, if it exists."""

    @abstractmethod
    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        """For each (key, owner), whether the owner still holds. Owners in doubt are left out.

        A hold that the store has lost by a fault is put back, if no other can have been granted.
        """

    @abstractmethod
    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        """Write the claims, then end the hold if it exists."""

    def post_release(self, key: str, owner: str, then: Callable[[], object]) -> None:
        """Start a release. `then` is called once it is known to be done, which may be never."""
        self.release(key, owner)
        then()

    def needs_renewal(self, holds: Sequence[tuple[str, str]]) -> bool:
        """Whether to renew ahead of time, as when the store has lost its data. Asked often."""
        return False

    def check_limit(self, limit: int) -> None:
        """Raise ConfigurationError if the store cannot enforce this limit. Asks no server."""
        return


class QueueStore(Protocol):
    """A wait queue for each key."""

    @abstractmethod
    def ticket(self, key: str = "") -> int:
        """A number that is higher than those given out before for this key, for making ranks."""

    @abstractmethod
    def enqueue(self, entry: QueueEntry) -> float:
        """Add or renew an entry. 0 if it is its turn, else how soon that may come unannounced."""

    @abstractmethod
    def dequeue(self, key: str, rank: str) -> None:
        """Remove an entry, if it exists."""

    @abstractmethod
    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        """Wait for ranks whose turn has come. None if some may have been missed."""


class ClaimStore(Protocol):
    """Claims, in which features keep their state."""

    @abstractmethod
    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        """A key's holders and wait queue, and those of the named claims that exist."""

    @abstractmethod
    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        """Write all the claims or none, and tell which. Each condition must match exactly.

        After a lost reply, False may mean that this very write has changed what was expected.
        """

    def epoch(self, key: str) -> str:
        """Changes when a write to this key may have been lost. As of the store's last answer."""
        return ""

    def show_presence(self, name: str) -> None:
        """Keep a connection open under this name, and none under any other. Repeat it often."""
        return

    def is_present(self, name: str) -> bool:
        """False if that connection is known to be gone, as it is once its process is killed."""
        return True


class AdminStore(Protocol):
    """Inspection and upkeep."""

    address: str
    """Where the store is, fit for a log."""

    @abstractmethod
    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        """Every key in use, or only that one, with all its claims. Reads in small steps."""

    @abstractmethod
    def sweep(self) -> None:
        """Remove a bounded share of what has expired."""

    @abstractmethod
    def weaknesses(self) -> list[str]:
        """What in the server's set-up weakens the guarantees."""

    @abstractmethod
    def close(self) -> None:
        """Close connections and end threads."""

    def shard(self, key: str) -> str:
        """Names the part of the store that has this key and can fail alone. Asks no server."""
        return ""


class Store(LeaseStore, QueueStore, ClaimStore, AdminStore):
    """Every method may be repeated safely, ends in bounded time, and fails as StoreUnavailable.

    A method that is not abstract is optional: a store may keep its default.
    """

    tied_to_process = False
    """Holds end with the process that took them, so no other process can keep them alive."""
    has_threads = False
    """The client has threads of its own, which gevent would turn into greenlets."""
