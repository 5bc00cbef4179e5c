"""One store, used from other processes or threads through Unix sockets that have no name.

A prefork worker shares its ZooKeeper session with its children this way. Under gevent, it lets a
client's own threads run in a native thread, where a greenlet that never yields cannot stop them.
"""

import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import LockError, StoreUnavailable
from celery_dlock.stores import descriptors
from celery_dlock.stores.base import Snapshot, Store
from celery_dlock.stores.idle import Idle

LONGEST_SCAN = 600


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(pickle.dumps(message))


def _receive(connection: socket.socket) -> Any:
    # The buffer cannot swallow a later message, because each side waits for the other's reply.
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


class ProxyServer:
    """Serves a store to those who inherit `sender`. It unpickles, so no others may reach it."""

    def __init__(self, open_store: Callable[[], Store]) -> None:
        self._open_store = open_store
        self.sender, self._receiver = descriptors.channel()
        threads.spawn(self._accept, "dlock-proxy")

    def _accept(self) -> None:
        with socket.socket(fileno=self._receiver) as receiver, suppress(EOFError, OSError):
            store = self._open_store()
            receiver.settimeout(None)
            while True:
                # Out of descriptors or threads, we fail this client and serve the next.
                if (descriptor := descriptors.receive(receiver)) is None:
                    continue
                args = (store, socket.socket(fileno=descriptor))
                with suppress(RuntimeError):
                    threading.Thread(None, self._serve, "dlock-proxy", args, daemon=True).start()

    @staticmethod
    def _serve(store: Store, connection: socket.socket) -> None:
        with connection, suppress(EOFError, OSError, pickle.UnpicklingError):
            connection.settimeout(None)
            _send(connection, None)
            while True:
                method, args, kwargs = _receive(connection)
                try:
                    result = getattr(store, method)(*args, **kwargs)
                    result = list(result) if method == "scan" else result
                except LockError as error:
                    result = error
                except Exception as error:
                    # As an outage, it defers calls and fails none. Its message may quote a secret.
                    result = StoreUnavailable(f"{store.address} failed: {type(error).__name__}.")
                _send(connection, (result, store.lease))

    def close(self) -> None:
        # Closing alone would end nothing while a child has its copy open.
        with suppress(OSError):
            self.sender.shutdown(socket.SHUT_WR)
        self.sender.close()


def _forward(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._call(method, *args, **kwargs)


_METHODS = {name: _forward(name) for name in Store.__abstractmethods__}
_Forwarding: Any = type("_Forwarding", (Store,), _METHODS)
"""Sends every method that a store must have to the server. Optional ones keep their defaults."""


class ProxyClient(_Forwarding):  # type: ignore[misc]
    """The store behind a `ProxyServer`. Sweeping and closing it are left to whoever opened it."""

    tied_to_process = True

    def __init__(self, sender: descriptors.Sender, address: str, lease: float) -> None:
        self.address = address
        self.lease = lease
        self._sender = sender
        self._idle = Idle(self._connect)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(self.lease)
            descriptors.send(self._sender, theirs.fileno())
            # Wait for the greeting: macOS drops a socket that is closed while it is on its way.
            _receive(ours)
            # The original is closed either way, so that a failure leaks nothing.
            return ours.dup()

    def _call(self, method: str, *args: object, extra_time: float = 0, **kwargs: object) -> Any:
        try:
            connection = self._idle.take()
            try:
                connection.settimeout(self.lease + extra_time)
                _send(connection, (method, args, kwargs))
                result, self.lease = _receive(connection)
            except BaseException:
                connection.close()
                raise
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            message = f"The process that speaks to {self.address} for this one is silent."
            raise StoreUnavailable(message) from error
        self._idle.keep(connection)
        if isinstance(result, LockError):
            raise result
        return result

    def listen(self, inbox: str, timeout: float) -> Any:
        return self._call("listen", inbox, timeout, extra_time=timeout)

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        yield from self._call("scan", only, extra_time=LONGEST_SCAN)

    def sweep(self) -> None:
        pass

    def close(self) -> None:
        for connection in self._idle.take_all():
            connection.close()


class NativeThreadStore(ProxyClient):
    """A store that lives in a native thread of this process. `twin` is an unused copy of it."""

    def __init__(self, twin: Store, open_store: Callable[[], Store]) -> None:
        self._server = ProxyServer(open_store)
        super().__init__(self._server.sender, twin.address, twin.lease)
        self.tied_to_process = twin.tied_to_process
        self._twin = twin

    def check_limit(self, limit: int) -> None:
        self._twin.check_limit(limit)

    def sweep(self) -> None:
        self._call("sweep")

    def close(self) -> None:
        with suppress(StoreUnavailable):
            self._call("close")
        self._server.close()
        super().close()
