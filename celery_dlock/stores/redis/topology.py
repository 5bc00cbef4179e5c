"""Which server has a key: the only one, the one that Sentinel names, or a cluster's shard.

redis-py's own discovery will not do. It reports a refused password as a missing primary, and its
list of replicas lacks the facts by which `Sentinel` notices a failover that is under way.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count, takewhile
from time import monotonic
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.redis.address import completed, connection_arguments, describe
from celery_dlock.stores.redis.errors import is_denial
from celery_dlock.stores.redis.server import Address, FindCandidates, Server, field

CLUSTER_TAGS = 64
DISCOVERY_TIMEOUT = 1.0
# Short tries leave time for a new connection, or for the successor of a silent primary.
TRIES_IN_SILENCE = 4
# Sentinel pings each replica once a second.
REPLICA_SILENCE_MS = 2500
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_nodes_seen: dict[str, set[tuple[str, int]]] = {}
"""For each cluster. A forked child inherits them, and so does not depend on those in the URL."""


class SingleServer:
    hash_tags = ("",)
    fails_over = False

    def __init__(self, arguments: dict[str, Any], timeout: float) -> None:
        self.address = f"{describe(arguments)}/{arguments['db']}"
        self._server = Server(completed(arguments, timeout / TRIES_IN_SILENCE), timeout)

    def server(self, name: str) -> Server:
        return self._server

    def forget(self) -> None:
        """Drop connections, and whatever was learned of where the servers are."""
        self._server.disconnect()


class _Discovered:
    """Primaries whose addresses are learned from whichever seed node answers."""

    fails_over = True

    def __init__(
        self, arguments: dict[str, Any], seeds: list[dict[str, Any]], timeout: float
    ) -> None:
        self._arguments = completed(arguments, timeout / TRIES_IN_SILENCE)
        self._timeout = timeout
        self._nodes: dict[str, Server] = {}
        self._seeds = [self._node(seed) for seed in seeds]
        self._servers: dict[tuple[str, int], Server] = {}
        self.address = ",".join(map(describe, seeds))
        Server(arguments)  # Refuses wrong options now, and not at the first discovery.

    def _node(self, arguments: Mapping[str, Any]) -> Server:
        """Any server that we only ask about the topology, and so do not wait long for."""
        if (where := describe(arguments)) not in self._nodes:
            timeout = min(self._timeout / TRIES_IN_SILENCE, DISCOVERY_TIMEOUT)
            self._nodes[where] = Server(completed(arguments, timeout))
        return self._nodes[where]

    def _ask(self, *command: str) -> Any:
        problems: list[Exception] = []
        for seed in list(self._seeds):
            try:
                if (answer := seed.command(*command)) is not None:
                    self._seeds = [seed, *(other for other in self._seeds if other is not seed)]
                    return answer
                problems.insert(0, redis.ConnectionError(f"no node knows {command[-1]!r}"))
            except (redis.RedisError, OSError) as error:
                problems.append(error)
        raise next(filter(is_denial, problems), problems[0])

    def _server_at(
        self, host: str, port: int, find_candidates: FindCandidates | None = None
    ) -> Server:
        if (host, port) not in self._servers:
            arguments = self._arguments | {"host": host, "port": port}
            self._servers[host, port] = Server(arguments, self._timeout, find_candidates)
        return self._servers[host, port]

    def forget(self) -> None:
        for server in [*self._nodes.values(), *self._servers.values()]:
            server.disconnect()


class Sentinel(_Discovered):
    hash_tags = ("",)

    def __init__(self, nodes: list[dict[str, Any]], timeout: float) -> None:
        arguments = dict(nodes[0])
        self._name = arguments.pop("master_name", None)
        if not self._name:
            raise ConfigurationError("Sentinel needs dlock_options = {'master_name': ...}.")
        login = arguments.pop("sentinel_kwargs", None) or {}
        seeds = [{**login, "host": node["host"], "port": node["port"]} for node in nodes]
        super().__init__(arguments, seeds, timeout)
        self.address += f"/{arguments['db']} ({self._name})"
        self._primary: Server | None = None
        self._ask_again_at = 0.0

    def server(self, name: str) -> Server:
        return self._primary or self._discover()

    def _discover(self) -> Server:
        host, port = self._ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        find_candidates = partial(self._find_candidates, (host, port))
        primary = self._primary = self._server_at(host, int(port), find_candidates)
        return primary

    def _find_candidates(
        self, address: Address, online: set[Address], primary_id: str
    ) -> set[Address]:
        """A replaced primary goes on taking writes until Sentinel demotes it.

        Sentinel lists a promoted replica until it names it as the primary. So the old primary
        is made to wait for that replica's acknowledgement, which never comes.
        """
        if (started := monotonic()) < self._ask_again_at:
            return set()
        absent: set[Address] = set()
        primary = None
        try:
            listed = self._ask("SENTINEL", "REPLICAS", self._name)
            primary = self._discover()
            states = [dict(zip(state[::2], state[1::2], strict=True)) for state in listed]
            replicas = {(state["ip"], state["port"]): state for state in states}
            others = {at: r for at, r in replicas.items() if at not in online and _is_up(r)}
            absent = {at for at, replica in others.items() if _follows(replica, address)}
            absent = _without_aliases(absent, online - replicas.keys())
            absent |= {at for at in others.keys() - absent if self._was_promoted(at, primary_id)}
        except (redis.RedisError, OSError) as error:
            if is_denial(error):
                raise
            # Silent nodes may take a fifth of a caller's time, and no more.
            self._ask_again_at = monotonic() + 4 * (monotonic() - started)
        if primary and primary is not self._servers[address[0], int(address[1])]:
            raise redis.ConnectionError("Sentinel has chosen another primary")
        return absent

    def _was_promoted(self, address: Address, primary_id: str) -> bool:
        """Asks the replica itself, because what Sentinel says of it can be ten seconds old."""
        replica = self._node(self._arguments | {"host": address[0], "port": int(address[1])})
        try:
            info = replica.info("replication")
        except (redis.ResponseError, redis.AuthenticationError):
            return False
        return field(info, "master_replid2") == primary_id

    def forget(self) -> None:
        self._primary = None
        super().forget()


def _is_up(replica: Mapping[str, str]) -> bool:
    silence = int(replica["last-ok-ping-reply"])
    return "s_down" not in replica["flags"] and silence < REPLICA_SILENCE_MS


def _follows(replica: Mapping[str, str], primary: Address) -> bool:
    followed = (replica["master-host"], replica["master-port"])
    return followed == primary and replica["master-link-status"] == "ok"


def _without_aliases(absent: set[Address], unlisted: set[Address]) -> set[Address]:
    """Sentinel may know by its IP address a replica that the primary knows by its name."""
    if all(_IP_ADDRESS.fullmatch(host) for host, _ in absent | unlisted):
        return absent
    return set(sorted(absent)[len(unlisted) :])


class Cluster(_Discovered):
    def __init__(self, nodes: list[dict[str, Any]], timeout: float) -> None:
        super().__init__(nodes[0], nodes, timeout)
        self.hash_tags = tuple(_evenly_spread_tags(CLUSTER_TAGS))
        self._slots: list[tuple[int, int, Server]] = []
        self._is_stale = True
        self._add_seeds(_nodes_seen.get(self.address, ()))

    def server(self, name: str) -> Server:
        if self._is_stale:
            self._discover()
        if not (server := self._last_known(name)):
            raise redis.ConnectionError(f"no shard serves slot {key_slot(name.encode())}")
        return server

    def shard(self, name: str) -> str:
        return describe(server.arguments) if (server := self._last_known(name)) else ""

    def _last_known(self, name: str) -> Server | None:
        slot = key_slot(name.encode())
        return next((server for first, last, server in self._slots if first <= slot <= last), None)

    def _discover(self) -> None:
        slots, seen = [], set()
        for first, last, *nodes in self._ask("CLUSTER", "SLOTS"):
            addresses = [(node[0] or self._seeds[0].arguments["host"], node[1]) for node in nodes]
            slots.append((first, last, self._server_at(*addresses[0])))
            seen.update(addresses)
        self._add_seeds(seen)
        self._slots, self._is_stale, _nodes_seen[self.address] = slots, False, seen

    def _add_seeds(self, nodes: Iterable[tuple[str, int]]) -> None:
        """The nodes in the URL may all be gone one day."""
        more = [self._node(self._arguments | {"host": host, "port": port}) for host, port in nodes]
        self._seeds = list(dict.fromkeys(self._seeds + more))

    def forget(self) -> None:
        self._is_stale = True
        super().forget()


def _evenly_spread_tags(number: int) -> list[str]:
    """For each equal share of the slots, the lowest number that hashes into it."""
    tags: dict[int, str] = {}
    for candidate in takewhile(lambda _: len(tags) < number, count()):
        share = key_slot(b"%d" % candidate) * number // REDIS_CLUSTER_HASH_SLOTS
        tags.setdefault(share, f"{{{candidate}}}:")
    return [tags[share] for share in range(number)]


def topology_of(
    url: str, options: Mapping[str, Any], timeout: float
) -> SingleServer | Sentinel | Cluster:
    scheme = url.partition("://")[0].lower()
    if scheme != "sentinel" and "cluster" not in scheme:
        return SingleServer(connection_arguments(url, options, timeout), timeout)
    nodes = [connection_arguments(part, options, timeout) for part in url.split(";") if part]
    return (Sentinel if scheme == "sentinel" else Cluster)(nodes, timeout)
