"""Ids that are unique across processes, and cheaper to make than a UUID."""

import os
from random import Random

# Not the shared generator, which an app may seed.
_random = Random()
os.register_at_fork(after_in_child=_random.seed)


def new_id() -> str:
    """32 hexadecimal digits."""
    return _random.randbytes(16).hex()
