"""One connection to Redis.

It uses redis-py's connection directly, because its client costs several times the round trip.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis.exceptions import NoScriptError, ResponseError

Argument = str | int
_COMMON = ("prelude", "epoch")


def _load(name: str) -> tuple[str, str]:
    source = "".join((_LUA / f"{part}.lua").read_text() for part in (*_COMMON, name))
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


# Read now: reading imports modules, and a fork during another thread's import hangs the child.
_LUA = files(__package__) / "lua"
_NAMES = [file.name.removesuffix(".lua") for file in _LUA.iterdir() if file.name.endswith(".lua")]
_SCRIPTS = {name: _load(name) for name in _NAMES if name not in _COMMON}


class Link:
    """It connects when it is used, also after it was closed."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        arguments = dict(arguments)
        self.connection = arguments.pop("connection_class")(**arguments)
        self.is_open = False
        self.epoch: str | None = None
        """That of the server at the other end, once it has been asked."""
        self._loaded: set[str] = set()
        """The scripts that have run on this connection, and which the server therefore has."""
        self._unread: list[Callable[[], object]] = []
        """For each posted script, what to call once it is known to have run."""

    def exchange(self, *command: Argument) -> Any:
        return self.pipeline(command)[0]

    def pipeline(self, *commands: Sequence[Argument]) -> list[Any]:
        """The replies to commands that are sent together. A script must be the last of them."""
        try:
            self._send(*commands)
            while self._unread:
                self._read_posted()
            return [self.connection.read_response() for _ in commands]
        except NoScriptError:
            self._loaded.clear()
            raise
        except BaseException:
            # An unread reply would be taken for that of the next command.
            self.close()
            raise

    def evaluate(self, name: str, keys: Sequence[str], args: Sequence[Argument]) -> Any:
        digest, source = _SCRIPTS[name]
        try:
            (reply,) = self.pipeline(("EVALSHA", digest, len(keys), *keys, *args))
        except NoScriptError:
            reply = self.exchange("EVAL", source, len(keys), *keys, *args)
        self._loaded.add(name)
        return reply

    def post(
        self, name: str, keys: Sequence[str], args: Sequence[Argument], then: Callable[[], object]
    ) -> None:
        """Send a script and leave its reply to the next exchange, which calls `then` if it ran."""
        if name not in self._loaded:
            self.evaluate(name, keys, args)
            then()
            return
        try:
            self._send(("EVALSHA", _SCRIPTS[name][0], len(keys), *keys, *args))
            self._unread.append(then)
        except BaseException:
            self.close()
            raise

    def _send(self, *commands: Sequence[Argument]) -> None:
        packed = b""
        for command in commands:
            # As text: hiredis crashes if a signal's handler raises while it formats a number.
            words: Any = tuple(map(str, command))
            packed += pack_command(words)
        if not self.is_open:
            self.connection.connect()
            self.is_open = True
        self.connection.send_packed_command([packed], check_health=False)

    def _read_posted(self) -> None:
        then = self._unread.pop(0)
        try:
            self.connection.read_response()
        except ResponseError:
            self._loaded.clear()
        else:
            then()

    def close(self) -> None:
        self.is_open, self.epoch = False, None
        self._unread.clear()
        self._loaded.clear()
        self.connection.disconnect()
