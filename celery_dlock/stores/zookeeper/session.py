"""A kazoo client whose calls end in time, and whose timeout is the one that the server granted."""

import atexit
import logging
import select
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from posixpath import dirname
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import unquote

from kazoo import exceptions
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.protocol.paths import normpath
from kazoo.protocol.states import KazooState, KeeperState
from kazoo.security import make_digest_acl

from celery_dlock.compat.kazoo import AroundHandshake, Client
from celery_dlock.errors import AccessDenied, ConfigurationError, StoreUnavailable

# kazoo logs each attempt to reconnect, and at its lowest levels the credentials.
_kazoo_logger = logging.getLogger("celery_dlock.kazoo")
_kazoo_logger.setLevel(logging.ERROR)
T = TypeVar("T")

FIRST_CONTACT_TIMEOUT = 10.0
_TRANSIENT = (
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
_PERMANENT = (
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
        self.client, hosts, self.chroot = create_client(url, options, lease, self._around_handshake)
        self.address = f"zookeeper://{hosts}{self.chroot}"
        self.timeout = lease
        self.has_alternatives = "," in hosts
        self.closed = threading.Event()
        self.connected_at = 0.0
        """When the last handshake began. Unlike a ping, a handshake reaches the leader at once."""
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

    @contextmanager
    def _around_handshake(self) -> Iterator[None]:
        # A server that has lost its data hangs up on a client that has seen a later zxid.
        if (began := monotonic()) - self._heard_at > 2 * self.timeout:
            self.client.last_zxid = 0
        try:
            yield
        except Exception as error:
            is_wrapped = isinstance(error, exceptions.ConnectionDropped)
            if type(cause := error.__context__ if is_wrapped else error) in _PERMANENT:
                self._refusal = cause
            raise
        self.timeout = self.client.session_timeout
        self.connected_at, self._heard_at = began, monotonic()
        self._ever_connected, self._refusal = True, None
        self._connected.set()

    def _on_state(self, state: str) -> None:
        self.generation += 1
        if state != KazooState.CONNECTED:
            self._connected.clear()
        self._on_change()

    def run(self, operation: Callable[..., T], *args: object) -> T:
        """Repeat an operation through conflicts and lost connections, for half the timeout."""
        max_wait = self.timeout / 2
        if not self._ever_connected:
            max_wait = min(max(max_wait, 1), FIRST_CONTACT_TIMEOUT)
            with self._starting:
                if not self._started:
                    self._started = True
                    self.client.start_async()
                    # kazoo's exit handler would run before our holds are released, and under
                    # gevent in the wrong thread.
                    atexit.unregister(self.client.handler.stop)
        self._deadline.at = monotonic() + max_wait
        while (left := self._deadline.at - monotonic()) > 0 and self._connected.wait(left):
            try:
                return operation(*args)
            except (Conflict, KazooTimeoutError, *_TRANSIENT):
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
        """Sleep within `run`, and extend its deadline by as much."""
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
            # kazoo notices a silent server only by pinging, and pings only when it is idle.
            is_silent = monotonic() - self._heard_at >= silence and generation == self.generation
            if is_silent and self.has_alternatives and self._connected.is_set():
                self.client.drop_connection()
        self._heard_at = monotonic()
        # This is how kazoo fails a request that the server has skipped.
        if isinstance(request.exception, RuntimeError):
            raise exceptions.ConnectionLoss
        return request.get()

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
        with suppress(exceptions.NotEmptyError):
            self.find(self.client.delete_async(path))

    def ensure(self, path: str) -> None:
        """Create a path. Folders above it may belong to others, so only what is missing."""
        if path and not self.wait(self.client.exists_async(path)):
            self.ensure(dirname(path))
            with suppress(exceptions.NodeExistsError):
                self.wait(self.client.create_async(path))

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


def create_client(
    url: str, options: Mapping[str, Any], lease: float, around: AroundHandshake
) -> tuple[Any, str, str]:
    """The client, not started, and the URL's hosts and chroot."""
    # Not urlsplit, which takes one IPv6 address at most and quotes a password in its errors.
    location, slash, path = url.partition("://")[2].partition("/")
    credentials, _, hosts = location.rpartition("@")
    if "?" in hosts + path:
        # As a part of the chroot, it would separate apps that must exclude each other.
        raise ConfigurationError("A ZooKeeper URL takes no query: use dlock_options.")
    try:
        if "@" in path:
            raise ValueError  # A / in the password: its start would be taken for a port.
        normpath(path)
        client = Client(around, **_client_arguments(hosts, credentials, options, lease))
    except (TypeError, ValueError, exceptions.ConfigurationError) as error:
        raise ConfigurationError(
            "ZooKeeper needs dlock_url = 'zookeeper://host:port,host:port/chroot', and "
            f"dlock_options that KazooClient takes ({type(error).__name__})."
        ) from None
    return client, hosts, (slash + path).rstrip("/")


def _client_arguments(
    hosts: str, credentials: str, options: Mapping[str, Any], lease: float
) -> dict[str, Any]:
    arguments = {"check_hostname": bool(options.get("verify_certs", True)), **options}
    arguments.setdefault("handler", _Handler())
    logins = {tuple(login) for login in options.get("auth_data", ())}
    if credentials:
        logins.add(("digest", unquote(credentials)))
    if digests := [login.split(":", 1) for scheme, login in logins if scheme == "digest"]:
        acl = [make_digest_acl(user, password, all=True) for user, password in digests]
        arguments.setdefault("default_acl", acl)
    # By default kazoo's pause between attempts to reconnect grows to an hour.
    reconnect = {"max_tries": -1, "delay": 0.05, "max_delay": min(lease / 20, 1)}
    ours = {"hosts": hosts, "timeout": lease, "auth_data": logins, "connection_retry": reconnect}
    return arguments | ours | {"logger": _kazoo_logger}


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    def select(self, readers: Any, writers: Any, errors: Any, timeout: float | None = None) -> Any:
        """kazoo selects five times for each request, and would open a new epoll each time."""
        poll = select.poll()
        for sockets, events in (readers, select.POLLIN), (writers, select.POLLOUT):
            for each in sockets:
                poll.register(each, events)
        ready = dict(poll.poll(None if timeout is None else timeout * 1000))
        return [[each for each in given if each.fileno() in ready] for given in (readers, writers)]
