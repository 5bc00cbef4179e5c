"""Who waits for a key. `wait_queue.py` gives out the ranks and the turns."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from celery_dlock.leases.ids import new_id

_POSITION = re.compile("[0-9a-f]{28}")


@dataclass(eq=False, slots=True)
class Waiter:
    key: str
    limit: int
    on_turn: Callable[[], None]
    """Called in another thread, when it is worth trying to acquire the key."""
    task: str = ""
    task_id: str = ""
    rank: str = ""
    needs_slot: bool = False
    """True for a call that needs a free pool slot to use its turn, False for a blocked thread."""


def rank_like(rank: str) -> str:
    """A new rank that sorts next to this one, so that two copies of a message share no entry."""
    position = _POSITION.match(rank)
    return position[0] + new_id() if position else ""
