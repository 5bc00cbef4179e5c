"""A locked task's message, from its arrival in the main process until it starts."""

import math
import random
from contextlib import suppress
from time import monotonic
from typing import Any

from kombu.serialization import registry

from celery_dlock import internals
from celery_dlock.headers import publish_with, read_header, rejections
from celery_dlock.locking.line import Waiter, rank_like
from celery_dlock.options import Options
from celery_dlock.pool.trace import ORDERS, Orders


class Call:
    key = rank = ""
    waiter: Waiter | None = None
    is_first_try = True
    is_leaving = False
    """The courier has it."""
    not_before = 0.0
    """It stays out of the line until then."""
    next_look = 0.0
    """Out of time, it is spared until then, because it follows the holder."""

    def __init__(self, request: Any, former_rank: str) -> None:
        self.request = request
        self.options: Options = request.task.lock_options
        self.header = header = read_header(request.request_dict)
        if rank := header.rank or former_rank:
            self.rank = rank_like(rank)
        self.arrived = monotonic()
        if self.rank or header.tries:
            self.is_first_try = False

    @property
    def waited(self) -> float:
        return self.header.waited + monotonic() - self.arrived

    @property
    def time_left(self) -> float:
        timeout = self.options.wait_timeout
        if timeout is None or self.options.policy == "skip":
            return math.inf
        return timeout - self.waited

    def joins_line_first(self) -> bool:
        """Whether its order of arrival counts, so that its key is needed here."""
        if self.options.policy == "wait" or self.rank:
            # A call that has no key goes to the pool, to fail there with its errbacks.
            with suppress(Exception):
                self.key = self.options.keys.key(self.request.args, self.request.kwargs)
                return True
        return False

    def give_orders(self, launch: int, pipe: str, out_of_time: bool) -> None:
        first, waited = self.is_first_try, 0 if self.is_first_try else self.waited
        orders = Orders(launch, pipe, self.key, self.rank, waited, monotonic(), first, out_of_time)
        self._orders: list[Any] = list(orders)
        self.request.request_dict[ORDERS] = self._orders

    def recall(self) -> None:
        """Reaches a request queued in a pool that shares our memory. Prefork drops its own."""
        self._orders[:] = Orders(*self._orders)._replace(is_recalled=True)

    def back_off(self) -> float:
        options = self.options
        longest = max(options.retry_delay_max, options.retry_delay)
        ceiling = min(options.retry_delay * 2 ** min(self.header.tries, 40), longest)
        return random.uniform(ceiling / 2, ceiling)

    def publish_again(self, delay: float, **options: Any) -> None:
        """The same attempt, in the same encoding, with its rank and the time that it has waited."""
        request = self.request
        # Durations, not times, so that no two workers' clocks are compared.
        header = self.header._replace(
            rank=self.rank,
            waited=self.waited + delay,
            rejections=rejections(request.request_dict, self.header),
            tries=self.header.tries + 1,
            redelivered=self.header.redelivered or bool(request.delivery_info["redelivered"]),
        )
        signature = request.task.signature_from_request(internals.context_of(request))
        options |= {
            "countdown": delay or None,
            "argsrepr": request.argsrepr,
            "kwargsrepr": request.kwargsrepr,
            "ignore_result": request.ignore_result,
            "serializer": registry.type_to_name[request.message.content_type],
            "compression": request.message.headers.get("compression"),
        }
        publish_with(header, request.id, signature.apply_async, **options)
