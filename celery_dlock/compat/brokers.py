"""What differs between brokers, and the insides of kombu's transports."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty
from typing import Any

from celery.utils.quorum_queues import detect_quorum_queues
from kombu.common import PREFETCH_COUNT_MAX

NEEDS = (
    "kombu.common:QoS prev",
    "kombu.transport.redis:QoS restore_by_tag",
    "kombu.transport.redis:Channel _in_poll _brpop_read _connparams",
)


def _is_redis(consumer: Any) -> bool:
    return bool(consumer.connection.transport.driver_type == "redis")


def prefetch_widener(qos: Any) -> Callable[[int], None]:
    """Sets what is added to the count that Celery keeps, and resets after each reconnect."""
    apply, extra = qos.callback, 0

    def apply_with_extra(prefetch_count: int) -> None:
        apply(prefetch_count=prefetch_count and min(prefetch_count + extra, PREFETCH_COUNT_MAX))

    def widen(by: int) -> None:
        nonlocal extra
        if by != extra:
            # The consumer's loop applies the count whenever it differs from `prev`.
            extra, qos.prev = by, None

    qos.callback = apply_with_extra
    return widen


def has_static_prefetch(consumer: Any) -> bool:
    """With quorum queues, a consumer keeps the prefetch count that it started with."""
    app, driver = consumer.app, consumer.connection.transport.driver_type
    return bool(app.conf.worker_detect_quorum_queues and detect_quorum_queues(app, driver)[0])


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
