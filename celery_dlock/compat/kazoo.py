"""A kazoo client that shows what kazoo keeps to itself, and survives what kazoo's does not."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionDropped

from celery_dlock.errors import ConfigurationError

NEEDS = (
    "kazoo.client:KazooClient _call _connection _session_timeout",
    "kazoo.protocol.connection:ConnectionHandler _connect _read_response _socket",
)

# A server hangs up on a request over jute.maxbuffer, by default 1,048,575 bytes.
MAX_REQUEST_BYTES = 1_000_000

AroundHandshake = Callable[[], AbstractContextManager[None]]


class Client(KazooClient):  # type: ignore[misc]
    def __init__(self, around_handshake: AroundHandshake, **arguments: Any) -> None:
        """Each attempt to connect runs within `around_handshake`, which sees why it fails."""
        super().__init__(**arguments)
        connection = self._connection
        connection._connect = partial(self._shake_hands, connection._connect, around_handshake)
        connection._read_response = partial(_read_in_order, connection._read_response)

    @property
    def session_timeout(self) -> float:
        """In seconds. After a handshake, the one that the server granted."""
        return self._session_timeout / 1000

    def drop_connection(self) -> None:
        """Make kazoo go on to the next server."""
        with suppress(OSError):
            # An SSLSocket's own method would free its state while kazoo's thread is using it.
            socket.socket.shutdown(self._connection._socket, socket.SHUT_RDWR)

    def _shake_hands(self, connect: Any, around: AroundHandshake, *args: object) -> Any:
        with around():
            read_timeout, connect_timeout = connect(*args)
            # The read timeout is two thirds of the granted one. kazoo also divides this
            # attribute among the hosts, as the time that each has to answer a handshake.
            self._session_timeout: int = round(read_timeout * 1.5)
        return read_timeout, connect_timeout

    def _call(self, request: Any, result: Any) -> Any:
        """Every request passes through here."""
        if (size := len(request.serialize())) <= MAX_REQUEST_BYTES:
            return super()._call(request, result)
        limit = f"ZooKeeper takes at most {MAX_REQUEST_BYTES:,} bytes in a request"
        raise ConfigurationError(f"{limit}, and this needs {size:,}. Use a shorter id or name.")


def _read_in_order(read: Any, *args: object) -> Any:
    """An answer out of order would end kazoo's thread for good. This makes it reconnect."""
    try:
        return read(*args)
    except (RuntimeError, IndexError):
        raise ConnectionDropped("the server skipped a request") from None
