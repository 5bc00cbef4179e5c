"""One store, used from other processes or threads through Unix sockets that have no name.

A prefork worker shares its ZooKeeper session with its children this way. Under gevent, it
moves a client that has threads of its own out of reach of a greenlet that never yields.
"""

import pickle
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import LockError, StoreUnavailable
from celery_dlock.stores import descriptors
from celery_dlock.stores.base import (
    AcquireRequest,
    Claim,
    Conditions,
    Granted,
    QueueEntry,
    Refused,
    Snapshot,
    Store,
)
from celery_dlock.stores.descriptors import Entrance
from celery_dlock.stores.idle import Idle


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(pickle.dumps(message))


def _receive(connection: socket.socket) -> Any:
    # A fresh buffer loses nothing, because the two sides speak in turn.
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


class Relay:
    """Serves a store to those who inherit `entrance`. It unpickles, so no others may reach it."""

    def __init__(self, open_store: Callable[[], Store]) -> None:
        self._open_store = open_store
        self.entrance, self._receiver = descriptors.channel()
        threads.spawn(self._accept, "dlock-relay")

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
                    threading.Thread(None, self._serve, "dlock-relay", args, daemon=True).start()

    @staticmethod
    def _serve(store: Store, connection: socket.socket) -> None:
        with connection, suppress(EOFError, OSError, pickle.UnpicklingError):
            connection.settimeout(None)
            _send(connection, None)
            while True:
                method, args = _receive(connection)
                try:
                    result = getattr(store, method)(*args)
                    result = list(result) if method == "scan" else result
                except LockError as error:
                    result = error
                except Exception as error:
                    # Calls are put off for it, and not failed. Its message may quote a secret.
                    result = StoreUnavailable(f"{store.address} failed: {type(error).__name__}.")
                _send(connection, (result, store.lease))

    def close(self) -> None:
        # Closing alone would end nothing while a child has the entrance open.
        with suppress(OSError):
            self.entrance.shutdown(socket.SHUT_WR)
        self.entrance.close()


class RelayedStore(Store):
    """The store behind a relay. Sweeping and closing it are left to whoever opened it."""

    tied_to_process = True

    def __init__(self, entrance: Entrance, address: str, lease: float) -> None:
        self.address = address
        self.lease = lease
        self._entrance = entrance
        self._idle = Idle(self._connect)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(self.lease)
            descriptors.send(self._entrance, theirs.fileno())
            # Wait for the greeting: macOS drops a socket that is closed while it is on its way.
            _receive(ours)
            # The original is closed either way, so that a failure leaks nothing.
            return ours.dup()

    def _call(self, method: str, *args: object, patience: float = 0) -> Any:
        try:
            connection = self._idle.take()
            try:
                connection.settimeout(self.lease + patience)
                _send(connection, (method, args))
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

    def acquire(self, bid: AcquireRequest) -> Granted | Refused:
        answer: Granted | Refused = self._call("acquire", bid)
        return answer

    def relabel(self, key: str, owner: str, label: str) -> None:
        self._call("relabel", key, owner, label)

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        return dict(self._call("renew", holds))

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        self._call("release", key, owner, claims)

    def ticket(self, key: str = "") -> int:
        return int(self._call("ticket"))

    def enqueue(self, place: QueueEntry) -> float:
        return float(self._call("enqueue", place))

    def dequeue(self, key: str, rank: str) -> None:
        self._call("dequeue", key, rank)

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        ranks: list[str] | None = self._call("listen", inbox, timeout, patience=timeout)
        return ranks

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        return bool(self._call("write", key, claims, provided))

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        return Snapshot(*self._call("read", key, names))

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        yield from self._call("scan", only, patience=600)

    def sweep(self) -> None:
        pass

    def weaknesses(self) -> list[str]:
        return list(self._call("weaknesses"))

    def close(self) -> None:
        for connection in self._idle.take_all():
            connection.close()


class ShelteredStore(RelayedStore):
    """A store that lives in a native thread of this process."""

    def __init__(self, model: Store, open_store: Callable[[], Store]) -> None:
        self._relay = Relay(open_store)
        super().__init__(self._relay.entrance, model.address, model.lease)
        self.tied_to_process = model.tied_to_process
        self._model = model

    def check_limit(self, limit: int) -> None:
        self._model.check_limit(limit)

    def sweep(self) -> None:
        self._call("sweep")

    def close(self) -> None:
        with suppress(StoreUnavailable):
            self._call("close")
        self._relay.close()
        super().close()
