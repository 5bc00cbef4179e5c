"""What a store does: keep holds, lines and claims. Times are seconds, by the store's clock."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """A mark on a key that lapses after `ttl`."""

    name: str
    value: str = ""
    ttl: float = 0


Removal = Claim
"""Writing `Removal(name)`, which has no `ttl`, removes the claim of that name.
`Removal(name, ending)` removes it only if its value ends with that text.
"""

Conditions = Mapping[str, str]
"""The value that each of these claims must have."""
ABSENT = ""
"""As a condition: there is no claim of that name."""


class AcquireRequest(NamedTuple):
    """A request for a hold. An owner id serves for one bid, which may be repeated."""

    key: str
    owner: str
    limit: int = 1
    label: str = ""
    rank: str = ""
    """The bidder's rank in the line, if it has waited. A grant removes the place of that rank."""
    conditions: Conditions = {}  # noqa: RUF012
    """A claim of one of these names refuses the request, unless it has the given value.

    `ABSENT` tolerates no value. A missing claim always passes.
    """
    claims: Sequence[Claim] = ()
    """Written if the request is granted."""

    def is_refused_by(self, claims: Mapping[str, Claim]) -> bool:
        """Whether one of these claims fails its condition."""
        return any(
            name in claims and (value == ABSENT or claims[name].value != value)
            for name, value in self.conditions.items()
        )


class QueueEntry(NamedTuple):
    """A waiter in a key's line. Ranks are unique and sort as text; the lowest goes first."""

    key: str
    rank: str
    limit: int = 1
    label: str = ""
    inbox: str = ""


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
    """The rule of the line: a waiter must be first, and a newcomer must leave room for all."""
    if rank:
        return holders < limit and all(rank <= other for other in ranks)
    return holders + len(ranks) < limit


class Store(ABC):
    """Every method may be repeated safely, ends in bounded time, and fails as StoreUnavailable."""

    lease: float
    """How long a hold or a place outlives its last renewal."""
    address: str
    """Where the store is, fit for a log."""
    tied_to_process = False
    """Holds end with the process that took them, so no other process can keep them alive."""
    has_threads = False
    """The client has threads of its own, which gevent would turn into greenlets."""

    @abstractmethod
    def acquire(self, bid: AcquireRequest) -> Granted | Refused:
        """Take a hold, if the conditions, the limit and the wait queue allow it."""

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

    @abstractmethod
    def ticket(self, key: str = "") -> int:
        """A number that is higher than those given out before for this key, for making ranks."""

    @abstractmethod
    def enqueue(self, place: QueueEntry) -> float:
        """Take or renew a place. 0 if it is its turn, else how soon that may come unannounced."""

    @abstractmethod
    def dequeue(self, key: str, rank: str) -> None:
        """Give up a place, if it exists."""

    @abstractmethod
    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        """Wait for ranks whose turn has come. None if some may have been missed."""

    @abstractmethod
    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        """Write all the claims if the conditions hold, or none, and tell which.

        After a lost reply, False may mean that this very write has ended a condition.
        """

    @abstractmethod
    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        """A key's holders and line, and those of the named claims that exist."""

    @abstractmethod
    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        """Every key in use, or only that one, with all its claims. Reads in small steps."""

    @abstractmethod
    def sweep(self) -> None:
        """Remove a bounded share of what has lapsed."""

    @abstractmethod
    def weaknesses(self) -> list[str]:
        """What in the server's set-up weakens the guarantees."""

    @abstractmethod
    def close(self) -> None:
        """Close connections and end threads."""

    # A store may leave the rest as it is.

    def check_limit(self, limit: int) -> None:  # noqa: B027
        """Raise ConfigurationError, without asking the server, for a limit that is not kept."""

    def epoch(self, key: str) -> str:
        """Changes when a write to this key may have been lost. As of the store's last answer."""
        return ""

    def shard(self, key: str) -> str:
        """Names the part of the store that has this key and can fail alone. Asks no server."""
        return ""

    def show_presence(self, name: str) -> None:  # noqa: B027
        """Keep a connection under this name, and none under any other. To be repeated often."""

    def is_present(self, name: str) -> bool:
        """False if that connection is known to be gone, as it is once its process is killed."""
        return True

    def needs_renewal(self, holds: Sequence[tuple[str, str]]) -> bool:
        """Whether to renew ahead of time, as when the store has lost its data. Asked often."""
        return False

    def write_many(self, claims: Mapping[str, Sequence[Claim]]) -> None:
        """Write the claims of several keys, in this order."""
        for key in claims:
            self.write(key, claims[key])

    def post_release(self, key: str, owner: str, then: Callable[[], object]) -> None:
        """Start a release. `then` is called once it is known to be done, which may be never."""
        self.release(key, owner)
        then()
