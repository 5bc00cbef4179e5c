"""The messages that a worker keeps unacknowledged, and their places in line."""

from collections.abc import Callable, Iterator
from functools import partial

from celery_dlock import internals
from celery_dlock.leases.wait_queue import Waiter, WaitQueue
from celery_dlock.worker.call import Call
from celery_dlock.worker.prefetch import Prefetch


class Parking:
    """Lives as long as one connection to the broker, as do the messages in it.

    The first call for a key goes to the pool as a scout, without joining the line, so that an
    uncontended call costs nothing more. Later ones keep out of the line until it has returned.
    """

    def __init__(
        self, line: WaitQueue, prefetch: Prefetch, on_turn: Callable[[Call], None]
    ) -> None:
        self._line = line
        self._prefetch = prefetch
        self._on_turn = on_turn
        self._calls: dict[Call, None] = {}
        self._in_line: dict[str, dict[Waiter, Call]] = {}
        self._scouts: dict[str, tuple[Call, list[Call]]] = {}

    def __contains__(self, call: object) -> bool:
        return call in self._calls

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Call]:
        """Safe while calls come and go."""
        return (call for call in list(self._calls) if call in self._calls)

    def add(self, call: Call) -> None:
        call.is_first_try = False
        internals.unreserve(call.request, forget=False)
        self._calls[call] = None
        self._prefetch.add(call, len(self))

    def remove(self, call: Call) -> None:
        """Its place in line stays, for the bid."""
        if call in self._calls:
            del self._calls[call]
            self._prefetch.discard(call, len(self))

    def make_room(self) -> None:
        self._prefetch.reopen(len(self))

    def queue_up(self, call: Call) -> bool:
        """Put a call behind the others for its key. False if there are none, so it is the scout."""
        if call.key in self._scouts:
            self._scouts[call.key][1].append(call)
        elif call.key in self._in_line or call.rank:
            self.join_line(call)
        else:
            self._scouts[call.key] = (call, [])
            return False
        return True

    def dismiss_scout(self, call: Call) -> list[Call]:
        """If the call is a scout, it is one no longer, and these were kept behind it."""
        if self._scouts.get(call.key, (None,))[0] is not call:
            return []
        return [c for c in self._scouts.pop(call.key)[1] if c in self._calls and not c.is_leaving]

    def scout_returned(self, call: Call) -> None:
        """A launched call has its key, its place or its end."""
        for later in self.dismiss_scout(call):
            self.join_line(later)

    def join_line(self, call: Call) -> None:
        if not call.waiter:
            request, on_turn = call.request, partial(self._on_turn, call)
            who = (request.type, request.id, call.rank)
            call.waiter = Waiter(call.key, call.options.limit, on_turn, *who, needs_slot=True)
            self._in_line.setdefault(call.key, {})[call.waiter] = call
        self._line.join(call.waiter)

    def leave_line(self, call: Call) -> None:
        if waiter := call.waiter:
            call.waiter = None
            self._line.leave(waiter)
            call.rank = waiter.rank
            del self._in_line[waiter.key][waiter]
            if not self._in_line[waiter.key]:
                del self._in_line[waiter.key]

    def most_junior(self) -> Call:
        """The call that loses least by a trip through the broker."""
        newest = next(call for call in reversed(self._calls) if not call.is_leaving)
        if last := self._line.last(newest.key):
            return self._in_line[last.key][last]
        # None has a rank to keep yet, and a scout is parked after those who came later.
        return max((c for c in self._calls if not c.is_leaving), key=lambda call: call.arrived)

    def close(self) -> list[Call]:
        """Empty the lines, and return the calls that were parked or had a place."""
        in_line = [call for calls in self._in_line.values() for call in calls.values()]
        for call in in_line:
            self.leave_line(call)
        calls = [*self._calls, *in_line]
        self._calls.clear()
        self._scouts.clear()
        return calls
