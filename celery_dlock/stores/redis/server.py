"""One Redis primary: its connections, its scripts, and the wait for its replicas."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from time import monotonic
from typing import Any

import hiredis
import redis
from redis.exceptions import NoScriptError

from celery_dlock import native
from celery_dlock.errors import ConfigurationError

Argument = str | int
MAX_IDLE_CONNECTIONS = 64
REPLICA_CENSUS_INTERVAL = 1.0
REPLICA_MAX_LAG = 2


def _script(name: str) -> tuple[str, str]:
    source = (_LUA / "prelude.lua").read_text() + (_LUA / f"{name}.lua").read_text()
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


# Read now: an import that a keeper's thread is in when the process forks stays locked in the child.
_LUA = files(__package__) / "lua"
_SCRIPTS = {name: _script(name) for name in (file.name[:-4] for file in _LUA.iterdir())}


def exchange(connection: Any, *command: Any) -> Any:
    # redis-py's client adds several times the cost of the round trip; its connections do not.
    connection.send_packed_command([hiredis.pack_command(command)], check_health=False)
    return connection.read_response()


class Server:
    def __init__(
        self,
        arguments: Mapping[str, Any],
        patience: float = 0,
        vet: Callable[["Server"], int] | None = None,
    ) -> None:
        """`patience` is for the replicas. `vet` raises if the server is no longer the primary,
        and otherwise tells how many replicas could be promoted in its place.
        """
        self.arguments = dict(arguments)
        self._vet = vet
        self._timeout = float(arguments["socket_timeout"])
        self._patience = patience or self._timeout
        self._domain = native.socket_domain()
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._replicas = 0
        self._replicas_seen = self._next_census = 0.0
        try:
            self.new_connection()
        except (TypeError, redis.DataError) as error:
            raise ConfigurationError(f"Redis does not take these dlock_options: {error}") from None

    def new_connection(self) -> Any:
        arguments = dict(self.arguments)
        return arguments.pop("connection_class")(**arguments)

    def command(self, *command: Argument) -> Any:
        return self._borrow(exchange, *command)

    def script(
        self, name: str, keys: Sequence[str], args: Sequence[Argument], replicated: bool = False
    ) -> Any:
        """With `replicated`, a reply counts only once the replicas have what the script wrote."""
        return self._borrow(self._evaluate, name, keys, args, replicated)

    def subscribe(self, channel: str) -> Any:
        """A connection that listens on the channel, and is the caller's from now on."""
        return self._use(exchange, "SUBSCRIBE", channel)[0]

    def _borrow(self, use: Callable[..., Any], *args: object) -> Any:
        connection, result = self._use(use, *args)
        self._keep(connection)
        return result

    def _use(self, use: Callable[..., Any], *args: object) -> tuple[Any, Any]:
        try:
            connection = self._idle[self._domain()].pop()
        except IndexError:
            connection = self.new_connection()
        try:
            return connection, use(connection, *args)
        except BaseException:
            connection.disconnect()
            # It reconnects when next used. A new one for each failure piles up as cyclic garbage.
            self._keep(connection)
            raise

    def _keep(self, connection: Any) -> None:
        if len(idle := self._idle[self._domain()]) < MAX_IDLE_CONNECTIONS:
            idle.append(connection)
        else:
            connection.disconnect()

    def _evaluate(
        self,
        connection: Any,
        name: str,
        keys: Sequence[str],
        args: Sequence[Argument],
        replicated: bool,
    ) -> Any:
        if (replicated or self._vet) and monotonic() >= self._next_census:
            self._count_replicas(connection)
        digest, source = _SCRIPTS[name]
        try:
            reply = exchange(connection, "EVALSHA", digest, len(keys), *keys, *args)
        except NoScriptError:
            reply = exchange(connection, "EVAL", source, len(keys), *keys, *args)
        if replicated and self._replicas:
            self._await_replicas(connection)
        return reply

    def _await_replicas(self, connection: Any) -> None:
        give_up = monotonic() + self._patience
        step = max(1, int(min(self._timeout / 4, 0.5) * 1000))
        while (wanted := self._replicas) and exchange(connection, "WAIT", wanted, step) < wanted:
            if monotonic() > give_up:
                raise redis.TimeoutError("its replicas did not acknowledge a write")
            self._count_replicas(connection)

    def _count_replicas(self, connection: Any) -> None:
        lags = re.findall(r"state=online.*lag=(\d+)", exchange(connection, "INFO", "replication"))
        # In this order: a frozen primary may be replaced while it keeps the question waiting.
        candidates = self._vet(self) if self._vet else 0
        online = max(sum(int(lag) <= REPLICA_MAX_LAG for lag in lags), candidates)
        now = monotonic()
        # A replica that has just left may have been promoted, which takes a moment to be known.
        if online >= self._replicas or now > self._replicas_seen + min(self._patience / 2, 3):
            self._replicas, self._replicas_seen = online, now
        self._next_census = now + REPLICA_CENSUS_INTERVAL

    def info(self, section: str) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):(.*?)\r?$", self.command("INFO", section), re.MULTILINE))

    def disconnect(self) -> None:
        self._next_census = 0
        idle, taken = self._idle[self._domain()], []
        # One by one, because another thread may be taking from the same list.
        with suppress(IndexError):
            while True:
                taken.append(idle.pop())
        for connection in taken:
            connection.disconnect()
            self._keep(connection)
