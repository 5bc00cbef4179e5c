"""What a process knows of a store's history, and its wait for a store that has lost its data.

With the history, `lua/epoch.lua` can tell such a store from one that was never used, and closes it
to new grants for a short pause.
"""

from collections.abc import Callable
from time import monotonic, sleep
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import AcquireRequest, Granted, Refused, Store

ASK_EVERY = 0.25
LONGEST_WAIT = 0.75
"""A share of the lease. One pause takes half at most, but another can follow it."""
POLLED_PAUSE = 1.0
"""Long enough for holders that probe every quarter of a second, on a busy machine."""
CLOCK_SLACK = 0.9

# Kept in the module, so that a forked child knows what its parent knew.
_first_seen: dict[str, float] = {}
_epochs: dict[str, str] = {}


class History:
    """For one space of one store."""

    def __init__(self, name: str, channel: str, lease: float, is_polled: bool) -> None:
        """`is_polled`: holders probe the store between their renewals."""
        self._name, self._lease = name, lease
        # A holder may be waiting on a dead connection, or for a renewal, for an eighth of a lease.
        long = min(lease / 8 + POLLED_PAUSE, lease / 2)
        short = min(POLLED_PAUSE, long) if is_polled else long
        self._if_replaced = f"{long * 1000:.0f} {channel}"
        self._if_flushed = f"{short * 1000:.0f} {channel}"

    @property
    def epoch(self) -> str:
        """That of the last answer. Empty before the first."""
        return _epochs.get(self._name, "")

    def note_answer(self, epoch: str) -> None:
        if _epochs.get(self._name) != epoch:
            _first_seen.setdefault(self._name, monotonic())
            _epochs[self._name] = epoch

    def describe(self, epoch: str, awaits_replicas: bool) -> str:
        """The argument of `lua/epoch.lua`, for a script that will run on a server of this epoch."""
        if (known := _epochs.get(self._name)) is None:
            return f"{awaits_replicas:d} {epoch} -1 {self._if_replaced}"
        # Understated, so that a server whose clock is slower does not seem younger than it is.
        known_for = min(monotonic() - _first_seen[self._name], self._lease) * CLOCK_SLACK
        pause = self._if_flushed if known == epoch else self._if_replaced
        return f"{awaits_replicas:d} {epoch} {int(known_for * 1000)} {pause}"


class Closed(NamedTuple):
    """The key looks free, but its holder has this long to put its hold back."""

    seconds: float


def wait_out(
    store: Store,
    ask: Callable[[AcquireRequest], Granted | Refused | Closed],
    request: AcquireRequest,
) -> Granted | Refused:
    """Keeps asking during the pause, so that a restored hold refuses the request at once."""
    give_up = 0.0
    while isinstance(answer := ask(request), Closed):
        give_up = give_up or monotonic() + store.lease * LONGEST_WAIT
        if monotonic() > give_up:
            raise StoreUnavailable(f"{store.address} has lost data, and is waiting for holders.")
        sleep(min(answer.seconds, ASK_EVERY))
    return answer
