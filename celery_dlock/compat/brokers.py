"""What differs between brokers, and the insides of kombu's transports."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty
from time import monotonic
from typing import Any

from celery.utils.quorum_queues import detect_quorum_queues
from kombu.common import PREFETCH_COUNT_MAX

QUIET_AFTER = 0.2
NEEDS = (
    "kombu.common:QoS prev",
    "kombu.transport.redis:QoS restore_by_tag",
    "kombu.transport.redis:Channel _in_poll _brpop_read _connparams",
)


def _is_redis(consumer: Any) -> bool:
    return bool(consumer.connection.transport.driver_type == "redis")


def has_static_prefetch(consumer: Any) -> bool:
    """On quorum queues and on RabbitMQ 4, a consumer keeps the count that it started with."""
    app, connection = consumer.app, consumer.connection
    driver = connection.transport.driver_type
    if app.conf.worker_detect_quorum_queues and detect_quorum_queues(app, driver)[0]:
        return True
    is_rabbitmq = (
        driver == "amqp" and connection.connection.server_properties.get("product") == "RabbitMQ"
    )
    return bool(is_rabbitmq and connection.qos_semantics_matches_spec)


def restore(consumer: Any, requests: Iterable[Any]) -> None:
    """Put messages of a lost Redis connection back now, not after the visibility timeout."""
    if _is_redis(consumer):
        for request in requests:
            consumer.task_consumer.channel.qos.restore_by_tag(request.message.delivery_tag)


def hand_back(consumer: Any, requests: Sequence[Any]) -> None:
    """Stop consuming, and requeue messages so that other workers get them in this order."""
    consumer.task_consumer.cancel()
    channel = consumer.task_consumer.channel
    # A BRPOP that is still waiting would take the first of them, with nobody to read it.
    if _is_redis(consumer) and channel._in_poll:
        with suppress(Empty):
            channel._brpop_read()
    for request in requests:
        request.message.requeue()


def survive_lost_redis(consumer: Any) -> None:
    """Celery 5.7 dies of an AttributeError when it restores or rejects a message on a lost Redis
    connection. Waiters would make that the rule, so turn it into the error that Celery expects.
    """
    if _is_redis(consumer):
        channel, transport = consumer.task_consumer.channel, consumer.connection.transport
        read_parameters = channel._connparams

        def parameters(*args: Any, **kwargs: Any) -> Any:
            if transport.client is None:
                raise OSError("The connection is closed.")
            return read_parameters(*args, **kwargs)

        channel._connparams = parameters


class Prefetch:
    """Keeps other messages flowing, by raising the prefetch count for each one that waits."""

    def __init__(self, qos: Any, most: int) -> None:
        self._qos, self._most = qos, most
        self._waiting: set[object] = set()
        # Celery keeps a count of its own, so ours is added on its way to the broker.
        self._apply, qos.callback = qos.callback, self._apply_with_waiting

    def _apply_with_waiting(self, prefetch_count: int) -> None:
        wanted = prefetch_count + min(len(self._waiting), self._most)
        self._apply(prefetch_count=prefetch_count and min(wanted, PREFETCH_COUNT_MAX))

    def add(self, call: Any) -> None:
        self._waiting.add(call)
        # The consumer's loop applies the count whenever it differs from `prev`.
        self._qos.prev = None

    def discard(self, call: Any) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            self._qos.prev = None

    def reopen(self) -> None:
        """Only `StaticPrefetch` needs this."""


class StaticPrefetch(Prefetch):
    """Where the prefetch count cannot change, a new consumer gets as many messages again."""

    def __init__(self, consumer: Any, most: int, reopen_soon: Callable[[], None]) -> None:
        self._consumer, self._most, self._reopen_soon = consumer, most, reopen_soon
        self._waiting = set()
        self._in_window: set[object] = set()
        self._opened_at = self._last_arrival = 0.0

    def add(self, call: Any) -> None:
        self._waiting.add(call)
        if call.arrived_at > self._opened_at:
            self._in_window.add(call)
            self._last_arrival = call.arrived_at
            self._reopen_soon()

    def discard(self, call: Any) -> None:
        self._waiting.discard(call)
        self._in_window.discard(call)

    def reopen(self) -> None:
        consumer, taken = self._consumer, len(self._in_window)
        if not taken or not (size := consumer.qos.value) or len(self._waiting) > self._most:
            return
        # A message that is on its way to a cancelled consumer is requeued out of order.
        is_quiet = taken >= size or monotonic() - self._last_arrival > QUIET_AFTER
        if is_quiet and taken > size - consumer.pool.num_processes:
            self._in_window.clear()
            queues = consumer.task_consumer.queues
            # The broker deletes an auto-delete queue, with its messages, when its consumer goes.
            for queue in queues:
                if not queue.auto_delete:
                    consumer.task_consumer.cancel_by_queue(queue.name)
            consumer.task_consumer.queues = queues
            self._opened_at = monotonic()
            consumer.task_consumer.consume()


def prefetch_of(consumer: Any, most: int, reopen_soon: Callable[[], None]) -> Prefetch:
    if has_static_prefetch(consumer):
        return StaticPrefetch(consumer, most, reopen_soon)
    return Prefetch(consumer.qos, most)
