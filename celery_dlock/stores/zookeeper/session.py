"""A kazoo client whose calls end in time, and whose timeout is the one that the server granted."""

import atexit
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

from kazoo import exceptions
from kazoo.handlers.threading import KazooTimeoutError
from kazoo.protocol.states import KazooState, KeeperState

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.zookeeper.client import create_client
from celery_dlock.stores.zookeeper.paths import parent

T = TypeVar("T")

FIRST_CONTACT_TIMEOUT = 10.0
_PASSING = (
    exceptions.ConnectionLoss,
    exceptions.SessionExpiredError,
    exceptions.SessionMovedError,
    exceptions.OperationTimeoutError,
)
_DENIALS = (
    exceptions.NoAuthError,
    exceptions.AuthFailedError,
    exceptions.InvalidACLError,
    exceptions.SessionClosedRequireSaslError,
)
# Certificates that are refused or unreadable, and options that kazoo cannot use. The other
# subclasses of SSLError mean only that the connection broke.
_LASTING = (
    ssl.SSLCertVerificationError,
    ssl.SSLError,
    FileNotFoundError,
    IsADirectoryError,
    ValueError,
    exceptions.SASLException,
)


class Conflict(Exception):
    """A node came or went between reading and writing: read again."""


class Session:
    def __init__(
        self, url: str, options: Mapping[str, Any], lease: float, on_change: Callable[[], None]
    ) -> None:
        self.client, hosts, self.chroot = create_client(url, options, lease)
        self.address = f"zookeeper://{hosts}{self.chroot}"
        self.timeout = lease
        self.has_alternatives = "," in hosts
        self.closed = threading.Event()
        self.connected_at = 0.0
        """When the last handshake began. It goes to the leader, unlike other signs of life."""
        self.generation = 0
        """Rises whenever the connection changes, which drops every watch."""
        self._on_change = on_change
        self._connected = threading.Event()
        self._starting = threading.Lock()
        self._started = self._ever_connected = False
        self._refusal: BaseException | None = None
        self._deadline = threading.local()
        self._heard_at = self._clock_offset = 0.0
        self.client.add_listener(self._on_state)
        self._observe_handshake()
        self._reconnect_on_skipped_answer()

    def _observe_handshake(self) -> None:
        # kazoo keeps both the negotiated timeout and a refused certificate to itself.
        handshake = self.client._connection._connect

        def observed(*args: object) -> tuple[float, float]:
            # A server that has lost its data hangs up on a client that has seen a later zxid.
            if monotonic() - self._heard_at > 2 * self.timeout:
                self.client.last_zxid = 0
            began = monotonic()
            try:
                read_timeout, connect_timeout = handshake(*args)
            except Exception as error:
                is_wrapped = isinstance(error, exceptions.ConnectionDropped)
                if type(cause := error.__context__ if is_wrapped else error) in _LASTING:
                    self._refusal = cause
                raise
            self.timeout = round(read_timeout * 1.5) / 1000
            # kazoo gives each host its share of this to answer a handshake in.
            self.client._session_timeout = round(self.timeout * 1000)
            self.connected_at, self._heard_at = began, monotonic()
            self._ever_connected, self._refusal = True, None
            self._connected.set()
            return read_timeout, connect_timeout

        self.client._connection._connect = observed

    def _reconnect_on_skipped_answer(self) -> None:
        """A server that skips a request's answer would otherwise end kazoo's thread for good."""
        read = self.client._connection._read_response

        def read_in_order(header: Any, *args: object) -> Any:
            if not self.client._pending or self.client._pending[0][2] != header.xid:
                raise exceptions.ConnectionDropped("the server skipped a request")
            return read(header, *args)

        self.client._connection._read_response = read_in_order

    def _on_state(self, state: str) -> None:
        self.generation += 1
        if state != KazooState.CONNECTED:
            self._connected.clear()
        self._on_change()

    def run(self, operation: Callable[..., T], *args: object) -> T:
        """Repeat an operation through conflicts and lost connections, for half the timeout."""
        patience = self.timeout / 2
        if not self._ever_connected:
            patience = min(max(patience, 1), FIRST_CONTACT_TIMEOUT)
            with self._starting:
                if not self._started:
                    self._started = True
                    self.client.start_async()
                    # It would run before we have released, and under gevent in the wrong thread.
                    atexit.unregister(self.client.handler.stop)
        self._deadline.at = monotonic() + patience
        while (left := self._deadline.at - monotonic()) > 0 and self._connected.wait(left):
            try:
                return operation(*args)
            except (Conflict, KazooTimeoutError, *_PASSING):
                continue
            except _DENIALS as error:
                raise self._denied(type(error).__name__) from None
            except exceptions.KazooException as error:
                raise StoreUnavailable(f"ZooKeeper at {self.address}: {error!r}") from None
        if self._refusal or self.client.client_state == KeeperState.AUTH_FAILED:
            raise self._denied(self._refusal or "authentication failed")
        raise StoreUnavailable(
            f"ZooKeeper at {self.address} does not answer: it is down, or this host is past "
            "its maxClientCnxns."
        )

    def pause(self, seconds: float) -> None:
        """Within `run`, and not counted against its patience."""
        self._deadline.at += seconds
        self.closed.wait(seconds)

    @contextmanager
    def up_to_date(self, folder: str) -> Iterator[None]:
        """Reads in this block see every write that was acknowledged before it.

        A sync will not do: a deposed leader still answers one. Even a write that fails needs a
        majority, and the requests behind it wait for it.
        """
        write = self.client.set_async(folder, b"")
        yield
        self.find(write)

    def set_clock(self, stat: Any) -> None:
        """Learn the server's time from a node that we have just written."""
        self._clock_offset = stat.mtime / 1000 - monotonic()

    def now(self) -> float:
        return monotonic() + self._clock_offset

    def _denied(self, reason: object) -> AccessDenied:
        return AccessDenied(f"ZooKeeper at {self.address}: {reason}. Check the credentials.")

    def wait(self, request: Any) -> Any:
        """The answer to a request that was sent within `run`."""
        silence, generation = self.timeout / 4, self.generation
        while not request.wait(min(max(self._deadline.at - monotonic(), 0.001), silence)):
            if monotonic() >= self._deadline.at:
                raise KazooTimeoutError
            if monotonic() - self._heard_at >= silence and generation == self.generation:
                self._move_on()
        self._heard_at = monotonic()
        return request.get()

    def _move_on(self) -> None:
        """Leave a silent server. kazoo notices one only by pinging, and pings only when idle."""
        if self.has_alternatives and self._connected.is_set():
            with suppress(OSError):
                # An SSLSocket's own method would pull its state from under kazoo's thread.
                socket.socket.shutdown(self.client._connection._socket, socket.SHUT_RDWR)

    def find(self, request: Any) -> Any:
        """As `wait`, but None if the node does not exist."""
        try:
            return self.wait(request)
        except exceptions.NoNodeError:
            return None

    def results(self, commit: Any) -> list[Any]:
        """The results of a transaction. kazoo returns its errors instead of raising them."""
        results: list[Any] = self.wait(commit)
        aborted = (exceptions.RolledBackError, exceptions.RuntimeInconsistency)
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, aborted):
                raise result
        return results

    def try_to_remove(self, path: str) -> None:
        try:
            self.find(self.client.delete_async(path))
        except exceptions.NotEmptyError:
            return

    def ensure(self, path: str) -> None:
        """Create a path. Folders above it may belong to others, so only what is missing."""
        if path and not self.wait(self.client.exists_async(path)):
            self.ensure(parent(path))
            try:
                self.wait(self.client.create_async(path))
            except exceptions.NodeExistsError:
                return

    def close(self) -> None:
        self.closed.set()
        if self._started:
            # Stopping waits for the server, and the session ends by itself if that is gone.
            stopping = threading.Thread(target=self._stop, name="dlock-zookeeper", daemon=True)
            try:
                stopping.start()
            except RuntimeError:  # Python starts no thread while it exits.
                self.client.stop()
            else:
                stopping.join(2)

    def _stop(self) -> None:
        self.client.stop()
        self.client.close()
