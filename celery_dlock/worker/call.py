"""A locked task's message, from its arrival in the main process until it starts."""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from celery_dlock.compat.worker import canvas_of
from celery_dlock.config.options import Options
from celery_dlock.execution.pool import DispatchContext
from celery_dlock.leases.wait_queue import WaitQueue
from celery_dlock.leases.waiter import Waiter, rank_like
from celery_dlock.messages.context import custom_headers
from celery_dlock.messages.delivery import has_dependents
from celery_dlock.messages.header import Header, read_header, rejections
from celery_dlock.worker.states import State


class Call:
    state = State.ARRIVED
    key = ""
    """Worked out only once it is needed here, because the pool does that for most calls."""
    number = 0
    """That of its latest dispatch, by which the pool reports a start."""
    _waiter: Waiter | None = None
    due_at = 0.0
    """When a pause or a back-off is over."""
    shard = ""
    """The part of the store that a deferred call waits for."""

    def __init__(self, request: Any, former_rank: str = "") -> None:
        self.request, self.arrived_at = request, monotonic()
        self.header = header = read_header(request.request_dict)
        self.options: Options = request.task.lock_options
        self.policy = self.options.policy_for(header.policy, has_dependents(canvas_of(request)))
        rank = header.rank or former_rank
        self._rank = rank and rank_like(rank)
        self.has_waited_elsewhere = bool(self._rank or header.tries)
        timeout = self.options.wait_timeout_under(self.policy)
        self.times_out_at = (
            math.inf if timeout is None else self.arrived_at + timeout - header.waited
        )
        self.check_timeout_at = self.times_out_at
        """A successor keeps waiting past its timeout. Check again at this time."""

    @property
    def rank(self) -> str:
        return self._waiter.rank if self._waiter else self._rank

    @property
    def waited(self) -> float:
        return self.header.waited + monotonic() - self.arrived_at

    def join(self, queue: WaitQueue, on_turn: Callable[["Call"], None]) -> None:
        if not self._waiter:
            who = (self.request.type, self.request.id, self._rank)
            limit = self.options.lock_limit
            self._waiter = Waiter(self.key, limit, partial(on_turn, self), *who, needs_slot=True)
        queue.join(self._waiter)

    def leave(self, queue: WaitQueue) -> None:
        """It keeps its rank."""
        if waiter := self._waiter:
            queue.leave(waiter)
            self._rank, self._waiter = waiter.rank, None

    def find_key(self) -> str:
        request = self.request
        # A call that has no key goes to the pool, to fail there with its errbacks.
        with suppress(Exception):
            headers = custom_headers(request.request_dict)
            self.key = self.key or self.options.keys.key(request.args, request.kwargs, headers)
        return self.key

    def back_off(self) -> float:
        first = self.options.lock_retry_delay
        longest = max(self.options.lock_retry_delay_max, first)
        ceiling = min(first * 2 ** min(self.header.tries, 40), longest)
        return random.uniform(ceiling / 2, ceiling)

    def dispatch_context(self, pipe: str, is_at_once: bool) -> DispatchContext:
        has_tried = self.has_waited_elsewhere or not is_at_once
        waited, has_slot = self.waited if has_tried else 0, self.state is not State.TIMING_OUT
        times = (waited, monotonic(), self.times_out_at)
        return DispatchContext(self.number, pipe, self.key, self.rank, has_tried, *times, has_slot)

    def next_header(self, delay: float) -> Header:
        """For republishing. It has durations, not times, so that no two clocks are compared."""
        request, header = self.request, self.header
        return header._replace(
            rank=self.rank,
            waited=self.waited + delay,
            rejections=rejections(request.request_dict, header),
            tries=header.tries + 1,
            redelivered=header.redelivered or bool(request.delivery_info["redelivered"]),
        )
