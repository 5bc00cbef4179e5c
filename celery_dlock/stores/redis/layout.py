"""The names of our Redis keys and channels. `lua/prelude.lua` describes the values."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote
from zlib import crc32

from celery_dlock.stores.base import Claim, Holder, Snapshot
from celery_dlock.stores.redis.link import Argument

BATCH = 500
"""How many keys one command may touch, so that the server stays responsive."""
EVERYONE = "all"
"""The inbox to which every process with waiters listens."""


class Space:
    """Redis keys that one script can use together: all of ours, or on a cluster one hash tag's."""

    def __init__(self, start: str) -> None:
        self._start = start
        self.index = f"{start}deadlines"
        self.token = f"{start}token"
        self.mark = f"{start}epoch"

    def hash(self, key: str) -> str:
        return f"{self._start}lock:{key}"

    def claim(self, key: str, name: str) -> str:
        return f"{self._start}claim:{name}:{key}"

    def names(self, key: str, claims: Iterable[str]) -> list[str]:
        """A key's hash, and these of its claims."""
        names = [self.hash(key)]
        for name in claims:
            names.append(self.claim(key, name))
        return names

    def add_claims(
        self, keys: list[str], args: list[Argument], key: str, claims: Sequence[Claim]
    ) -> None:
        """Extend a script's keys and arguments by claims for it to write."""
        for name, value, ttl in claims:
            keys.append(self.claim(key, name))
            args += (milliseconds(ttl), value)


class Layout:
    def __init__(self, prefix: str, hash_tags: Sequence[str]) -> None:
        self.prefix = prefix
        self.spaces = [Space(f"{prefix}:{tag}") for tag in hash_tags]

    def space(self, key: str) -> Space:
        spaces = self.spaces
        return spaces[crc32(key.encode()) % len(spaces) if len(spaces) > 1 else 0]

    def channel(self, inbox: str) -> str:
        return quote(f"{self.prefix}:wake:{inbox}", safe=":@{}")

    def glob(self, key: str) -> str:
        """Matches at least the names that belong to a key, or to any if it is empty."""
        prefix, key = (re.sub(r"([][*?\\])", r"\\\1", text) for text in (self.prefix, key))
        return f"{prefix}:*{key}"

    def parser(self) -> re.Pattern[str]:
        """Splits a hash's or a claim's name into the groups `claim` and `key`."""
        rest = r":(?:\{\d+\}:)?(?:lock|claim:(?P<claim>[^:]+)):(?P<key>.*)"
        return re.compile(re.escape(self.prefix) + rest, re.DOTALL)


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def read_snapshot(reply: Any, names: Iterable[str]) -> Snapshot:
    """From what the prelude's `snapshot` returns, for the claims of these names."""
    now, fields, claims = reply
    snapshot = Snapshot([], [], {})
    for field, value in sorted(zip(fields[::2], fields[1::2], strict=True)):
        deadline, token, since, label = value.split(" ", 3)
        if (left := (int(deadline) - now) / 1000) <= 0:
            continue
        if field[0] == "h":
            age = (now - int(since)) / 1000
            snapshot.holders.append(Holder(field[1:], label, int(token), age, left))
        else:
            snapshot.queue.append(label)
    for name, value, ttl in zip(names, claims[::2], claims[1::2], strict=True):
        if value is not None:
            snapshot.claims[name] = Claim(name, value, max(ttl, 1) / 1000)
    return snapshot
