"""Publishes a waiting call's message again, off the consumer's thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from celery import Celery
from kombu.serialization import registry

from celery_dlock.compat.worker import context_of
from celery_dlock.leases.events import logger
from celery_dlock.messages.context import DISPATCH_FIELD, restore_custom_headers
from celery_dlock.messages.header import publish_with
from celery_dlock.messages.outgoing import InterceptingProducer, Outgoing
from celery_dlock.worker.call import Call

TIMEOUT = 10


class Republisher:
    """Has a connection of its own, because RabbitMQ confirms a publish only if it is asked to,
    and the old message must not be acknowledged for a new one that never arrived.
    """

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._thread = ThreadPoolExecutor(1, "dlock-republisher")
        self._producer: Any = None
        self._is_failing = False

    def republish(self, call: Call, delay: float, then: Callable[[bool], None]) -> None:
        """`then` is told, in another thread, whether the broker has the new message."""
        # The second try is for a connection that went stale while it was idle.
        self._thread.submit(lambda: then(any(self._publish(call, delay) for _ in range(2))))

    def _publish(self, call: Call, delay: float) -> bool:
        try:
            if not self._producer:
                options = {"confirm_publish": True, "max_retries": 0, "socket_timeout": TIMEOUT}
                connection = self._app.connection_for_write(transport_options=options)
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
            timeouts = {"timeout": TIMEOUT, "confirm_timeout": TIMEOUT}
            _publish_again(call, delay, producer=self._producer, retry=False, **timeouts)
        except Exception as error:
            if not self._is_failing:
                logger.warning(
                    "The broker did not take a waiting call back: %s", type(error).__name__
                )
            self._is_failing = True
            if producer := self._producer:
                self._producer = None
                with suppress(Exception):
                    producer.connection.collect(socket_timeout=1)
            return False
        self._is_failing = False
        return True

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _publish_again(call: Call, delay: float, producer: Any, **options: Any) -> None:
    """The same message in the same encoding, but for our header and the time when it is due."""
    request = call.request
    signature = request.task.signature_from_request(context_of(request))

    def as_it_came(message: Outgoing) -> None:
        # An app's `send_task` or receivers would overwrite the tenant with this process's, or none.
        if message.field("id") == request.id:
            message.headers.pop(DISPATCH_FIELD, None)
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
    publish_with(call.next_header(delay), request.id, signature.apply_async, **options)
