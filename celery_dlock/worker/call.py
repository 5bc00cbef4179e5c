"""A locked task's message, from its arrival in the main process until it starts."""

import math
import random
from contextlib import suppress
from time import monotonic
from typing import Any

from kombu.serialization import registry

from celery_dlock import internals
from celery_dlock.config.options import Options
from celery_dlock.execution.pool import ORDERS, Orders
from celery_dlock.leases.wait_queue import Waiter, rank_like
from celery_dlock.messages.context import custom_headers, restore_custom_headers
from celery_dlock.messages.delivery import has_dependents
from celery_dlock.messages.header import publish_with, read_header, rejections
from celery_dlock.messages.outgoing import InterceptingProducer, Outgoing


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
        self.header = header = read_header(request.request_dict)
        in_canvas = has_dependents(internals.canvas_of(request))
        self.options: Options = request.task.lock_options.for_call(header.policy, in_canvas)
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
        return (self.options.policy == "wait" or bool(self.rank)) and self.find_key()

    def find_key(self) -> bool:
        request = self.request
        # A call that has no key goes to the pool, to fail there with its errbacks.
        with suppress(Exception):
            headers = custom_headers(request.request_dict)
            self.key = self.key or self.options.keys.key(request.args, request.kwargs, headers)
        return bool(self.key)

    def give_orders(self, launch: int, pipe: str, out_of_time: bool) -> None:
        first, waited = self.is_first_try, 0 if self.is_first_try else self.waited
        orders = Orders(launch, pipe, self.key, self.rank, waited, monotonic(), first, out_of_time)
        self._orders = [orders]
        self.request.request_dict[ORDERS] = self._orders

    def recall(self) -> None:
        """Reaches a request queued in a pool that shares our memory. Prefork drops its own."""
        self._orders[0] = self._orders[0]._replace(is_recalled=True)

    def back_off(self) -> float:
        options = self.options
        longest = max(options.retry_delay_max, options.retry_delay)
        ceiling = min(options.retry_delay * 2 ** min(self.header.tries, 40), longest)
        return random.uniform(ceiling / 2, ceiling)

    def publish_again(self, delay: float, producer: Any, **options: Any) -> None:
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

        def as_it_came(message: Outgoing) -> None:
            # This process has no tenant, and an app's `send_task` or receivers would say so.
            if message.field("id") == request.id:
                message.headers.pop(ORDERS, None)
                restore_custom_headers(message.headers, request.message.headers)
            message.publish()

        options |= {
            "producer": InterceptingProducer(producer, as_it_came),
            "countdown": delay or None,
            "argsrepr": request.argsrepr,
            "kwargsrepr": request.kwargsrepr,
            "ignore_result": request.ignore_result,
            "serializer": registry.type_to_name[request.message.content_type],
            "compression": request.message.headers.get("compression"),
        }
        publish_with(header, request.id, signature.apply_async, **options)
