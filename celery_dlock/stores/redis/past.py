"""What a process knows of a store's past. By this, `lua/epoch.lua` tells a store that has lost
its data from one that was never used.
"""

from time import monotonic

WATCHED_PAUSE = 1.0
"""Long enough for holders that look every quarter of a second, on a busy machine."""
CLOCK_SLACK = 0.9

# Of the module, so that a forked child knows what its parent knew.
_met_at: dict[str, float] = {}
_epochs: dict[str, str] = {}


class Past:
    """For one space of one store."""

    def __init__(self, name: str, channel: str, lease: float, is_watched: bool) -> None:
        """`is_watched`: holders look at the store between their renewals."""
        self._name, self._lease = name, lease
        # A holder may be waiting on a dead connection, or for a renewal, for an eighth of a lease.
        long = min(lease / 8 + WATCHED_PAUSE, lease / 2)
        short = min(WATCHED_PAUSE, long) if is_watched else long
        self._if_replaced = f"{long * 1000:.0f} {channel}"
        self._if_flushed = f"{short * 1000:.0f} {channel}"

    @property
    def epoch(self) -> str:
        """That of the last answer. Empty before the first."""
        return _epochs.get(self._name, "")

    def note_answer(self, epoch: str) -> None:
        if _epochs.get(self._name) != epoch:
            _met_at.setdefault(self._name, monotonic())
            _epochs[self._name] = epoch

    def describe(self, epoch: str) -> str:
        """For a script that is about to run on a server of this epoch."""
        if (known := _epochs.get(self._name)) is None:
            return f"{epoch} -1 {self._if_replaced}"
        # Understated, so that a server whose clock is slower does not seem younger than it is.
        known_for = min(monotonic() - _met_at[self._name], self._lease) * CLOCK_SLACK
        pause = self._if_flushed if known == epoch else self._if_replaced
        return f"{epoch} {int(known_for * 1000)} {pause}"
