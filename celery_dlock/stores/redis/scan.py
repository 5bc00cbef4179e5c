"""Finds the keys in use, and reads them in batches."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from celery_dlock.stores.base import Snapshot
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import BATCH, Space, read_snapshot
from celery_dlock.stores.redis.server import Server

Batch = list[tuple[str, list[str]]]
"""Keys, each with some of its claims' names."""


def scan(client: Client, only: str) -> Iterator[tuple[str, Snapshot]]:
    snapshots: dict[str, Snapshot] = {}
    for space, batch in _batches(client, _find_keys(client, only)):
        keys = [name for key, claims in batch for name in space.names(key, claims)]
        counts = [len(claims) for _, claims in batch]
        replies = client.on(space, Server.script, "scan", [space.index, *keys], counts)
        for (key, claims), reply in zip(batch, replies, strict=True):
            snapshot = read_snapshot(reply, claims)
            snapshots.setdefault(key, snapshot).claims.update(snapshot.claims)
    return ((key, snapshot) for key, snapshot in snapshots.items() if any(snapshot))


def _find_keys(client: Client, only: str) -> dict[str, set[str]]:
    """Each key in use, with the names of its claims."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    glob, parse = client.layout.glob(only), client.layout.parser().fullmatch
    for space in client.one_space_a_server():
        cursor = None
        while cursor != "0":
            step = ("SCAN", cursor or 0, "MATCH", glob, "COUNT", BATCH)
            cursor, names = client.on(space, Server.command, *step)
            for match in filter(None, map(parse, names)):
                if only in ("", match["key"]):
                    found[match["key"]].update(filter(None, [match["claim"]]))
    return found


def _batches(client: Client, found: dict[str, set[str]]) -> Iterator[tuple[Space, Batch]]:
    batches: defaultdict[Space, Batch] = defaultdict(list)
    sizes: Counter[Space] = Counter()
    for key, names in found.items():
        space, claims = client.layout.space(key), list(names)
        for start in range(0, len(claims) or 1, BATCH):
            some = claims[start : start + BATCH]
            batches[space].append((key, some))
            sizes[space] += 1 + len(some)
            if sizes[space] >= BATCH:
                del sizes[space]
                yield space, batches.pop(space)
    yield from batches.items()
