"""A store that has lost its data is closed: it grants nothing during a short pause."""

from collections.abc import Callable
from time import monotonic, sleep
from typing import NamedTuple

from celery_dlock.errors import StoreUnavailable
from celery_dlock.stores.base import AcquireRequest, Granted, Refused, Store

ASK_EVERY = 0.25
LONGEST_WAIT = 0.75
"""A share of the lease. One pause takes half at most, but another can follow it."""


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
