"""Which server has a key: the only one, the one that Sentinel names, or a cluster's shard."""

import zlib
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.redis.address import completed, connection_arguments, describe
from celery_dlock.stores.redis.server import Server

DISCOVERY_TIMEOUT = 1.0


class Lone:
    """Keys fall into buckets. A bucket is the part of a name that decides where it lives."""

    buckets = ("",)
    fails_over = False

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        arguments = connection_arguments(url, options, timeout)
        self.address = f"{describe(arguments)}/{arguments['db']}"
        self._server = Server(arguments)

    def bucket(self, key: str) -> str:
        return ""

    def server(self, name: str) -> Server:
        return self._server

    def forget(self) -> None:
        """Drop connections, and whatever was learned of where the servers are."""
        self._server.disconnect()


class _Discovered:
    """Primaries whose addresses are learned by asking the first of several nodes to answer."""

    fails_over = True

    def __init__(self, arguments: dict[str, Any], guides: list[dict[str, Any]]) -> None:
        self._arguments = arguments
        self._guides = [Server(guide) for guide in guides]
        self._servers: dict[tuple[str, int], Server] = {}
        self.address = ",".join(map(describe, guides))
        Server(arguments)

    def _ask(self, *command: str) -> Any:
        problem: Exception = redis.ConnectionError(f"no node answers {' '.join(command)}")
        for guide in list(self._guides):
            try:
                if answer := guide.command(*command):
                    self._guides = [guide, *(other for other in self._guides if other is not guide)]
                    return answer
            except redis.RedisError as error:
                problem = error
        raise problem

    def _server_at(
        self, host: str, port: int, verify_role: Callable[[Server], None] | None = None
    ) -> Server:
        if (host, port) not in self._servers:
            arguments = self._arguments | {"host": host, "port": port}
            self._servers[host, port] = Server(arguments, verify_role)
        return self._servers[host, port]

    def forget(self) -> None:
        for server in [*self._guides, *self._servers.values()]:
            server.disconnect()


class Sentinel(_Discovered):
    buckets = ("",)

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        nodes = [connection_arguments(part, options, timeout) for part in url.split(";") if part]
        arguments = dict(nodes[0])
        self._name = arguments.pop("master_name", None)
        if not self._name:
            raise ConfigurationError("Sentinel needs dlock_options = {'master_name': ...}.")
        login = arguments.pop("sentinel_kwargs", None) or {}
        patience = min(timeout / 4, DISCOVERY_TIMEOUT)
        guides = [{**login, "host": node["host"], "port": node["port"]} for node in nodes]
        super().__init__(arguments, [completed(guide, patience) for guide in guides])
        self.address += f"/{arguments['db']} ({self._name})"
        self._primary: Server | None = None

    def bucket(self, key: str) -> str:
        return ""

    def server(self, name: str) -> Server:
        return self._primary or self._discover()

    def _discover(self) -> Server:
        host, port = self._ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        primary = self._primary = self._server_at(host, int(port), self._verify_role)
        return primary

    def _verify_role(self, server: Server) -> None:
        # A replaced primary goes on taking writes until Sentinel gets round to demoting it.
        try:
            primary = self._discover()
        except redis.RedisError:
            return
        if primary is not server:
            raise redis.ConnectionError("Sentinel has chosen another primary")

    def forget(self) -> None:
        self._primary = None
        super().forget()


class Cluster(_Discovered):
    BUCKETS = 64

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        nodes = [connection_arguments(part, options, timeout) for part in url.split(";") if part]
        self._patience = min(timeout / 4, DISCOVERY_TIMEOUT)
        super().__init__(nodes[0], [completed(node, self._patience) for node in nodes])
        self.buckets = tuple(_evenly_spread_tags(self.BUCKETS))
        self._slots: list[tuple[int, int, Server]] = []

    def bucket(self, key: str) -> str:
        return self.buckets[zlib.crc32(key.encode()) % self.BUCKETS]

    def server(self, name: str) -> Server:
        slot = key_slot(name.encode())
        for first, last, server in self._slots or self._discover():
            if first <= slot <= last:
                return server
        raise redis.ConnectionError(f"no shard serves slot {slot}")

    def _discover(self) -> list[tuple[int, int, Server]]:
        slots = []
        for first, last, *nodes in self._ask("CLUSTER", "SLOTS"):
            places = [(node[0] or self._guides[0].arguments["host"], node[1]) for node in nodes]
            slots.append((first, last, self._server_at(*places[0])))
            # The nodes in the URL may all be gone one day.
            known = {(guide.arguments["host"], guide.arguments["port"]) for guide in self._guides}
            for host, port in set(places) - known:
                guide = self._arguments | {"host": host, "port": port}
                self._guides.append(Server(completed(guide, self._patience)))
        self._slots = slots
        return slots

    def forget(self) -> None:
        self._slots = []
        super().forget()


def _evenly_spread_tags(number: int) -> list[str]:
    """For each equal share of the slots, the lowest number that hashes into it."""
    tags: dict[int, str] = {}
    for candidate in count():
        share = key_slot(b"%d" % candidate) * number // REDIS_CLUSTER_HASH_SLOTS
        tags.setdefault(share, f"{{{candidate}}}:")
        if len(tags) == number:
            break
    return [tags[share] for share in range(number)]


Topology = Lone | Sentinel | Cluster


def topology_of(url: str, options: Mapping[str, Any], timeout: float) -> Topology:
    scheme = url.partition("://")[0].lower()
    kind = Sentinel if scheme == "sentinel" else Cluster if "cluster" in scheme else Lone
    return kind(url, options, timeout)
