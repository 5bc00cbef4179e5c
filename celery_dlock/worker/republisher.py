"""Takes messages back to the broker, off the consumer's thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from celery import Celery

from celery_dlock.leases.events import logger
from celery_dlock.worker.call import Call

TIMEOUT = 10


class Courier:
    """Has a connection of its own, because RabbitMQ confirms a publish only if it is asked to,
    and the old message must not be acknowledged for a new one that never arrived.
    """

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._thread = ThreadPoolExecutor(1, "dlock-courier")
        self._producer: Any = None
        self._is_failing = False

    def take(self, call: Call, delay: float, then: Callable[[bool], None]) -> None:
        """`then` is told, in the courier's thread, whether the broker has the new message."""
        # The second try is for a connection that went stale while it was idle.
        self._thread.submit(lambda: then(any(self._publish(call, delay) for _ in range(2))))

    def _publish(self, call: Call, delay: float) -> bool:
        try:
            if not self._producer:
                options = {"confirm_publish": True, "max_retries": 0, "socket_timeout": TIMEOUT}
                connection = self._app.connection_for_write(transport_options=options)
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
            timeouts = {"timeout": TIMEOUT, "confirm_timeout": TIMEOUT}
            call.publish_again(delay, producer=self._producer, retry=False, **timeouts)
        except Exception as error:
            if not self._is_failing:
                logger.warning(
                    "The broker did not take a waiting call back: %s", type(error).__name__
                )
            self._is_failing = True
            self._hang_up()
            return False
        self._is_failing = False
        return True

    def _hang_up(self) -> None:
        if producer := self._producer:
            self._producer = None
            with suppress(Exception):
                producer.connection.collect(socket_timeout=1)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
