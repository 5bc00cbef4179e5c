"""Ids that are unique across processes, and cheaper to make than a UUID."""

import itertools
import os

_process = os.urandom(10).hex()
_counter = itertools.count()


def _reseed() -> None:
    global _process
    _process = os.urandom(10).hex()


os.register_at_fork(after_in_child=_reseed)


def new_id() -> str:
    """32 hexadecimal digits."""
    return f"{_process}{next(_counter):012x}"
