"""What in a server's set-up weakens the guarantees, or would make locking fail."""

import json
import re

import redis

from celery_dlock.errors import AccessDenied, ConfigurationError
from celery_dlock.stores.redis import errors
from celery_dlock.stores.redis.address import describe
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import Space
from celery_dlock.stores.redis.link import Argument
from celery_dlock.stores.redis.server import Server, field

# With as many arguments as the server's check of permissions insists on.
KEY_COMMANDS = (
    *("GET", "SET v", "DEL", "EXISTS", "PTTL", "HGET f", "HGETALL", "HSET f v", "HDEL f"),
    *("ZADD 0 m", "ZREM m", "ZRANGEBYSCORE 0 0"),
)
OTHER_COMMANDS = ("EVAL s 0", "EVALSHA s 0", "WAIT 0 0", "PING")


def check_up(client: Client) -> list[str]:
    found = []
    try:
        for space in client.one_space_a_server():
            _check_version(client, space)
            _check_commands(client, space)
            found += client.on(space, _eviction) + client.on(space, _replication)
    except errors.UnusableServer as error:
        # UnusableServer also counts as an outage, which would let a worker start.
        raise ConfigurationError(*error.args) from None
    return list(dict.fromkeys(found))


def _check_version(client: Client, space: Space) -> None:
    """Valkey and others give the version of Redis that they match. Some services give none."""
    text = field(client.on(space, _if_offered, "INFO", "server"), "redis_version")
    version = re.match(r"(\d+)\.(\d+)", text)
    if version and tuple(map(int, version.groups())) < errors.OLDEST_VERSION:
        raise client.refusal(f"has version {text}, which {errors.TOO_OLD}")


def _check_commands(client: Client, space: Space) -> None:
    """A missing command or permission would otherwise show later, as an outage that never ends."""
    channel, keys = client.layout.channel("inbox"), [space.index, space.token, space.hash("k")]
    commands = [
        *([name, space.hash("k"), *args] for name, *args in map(str.split, KEY_COMMANDS)),
        ["PUBLISH", channel, "rank"],
        ["SUBSCRIBE", channel],
        *map(str.split, OTHER_COMMANDS),
    ]
    refused, missing = client.on(
        space, Server.script, "permitted", keys, [*map(json.dumps, commands)]
    )
    if refused:
        raise AccessDenied(
            f"Redis at {client.address} does not let this user run {', '.join(refused)} on "
            f"the keys and channels that start with {client.layout.prefix + ':'!r}."
        )
    if needed := [name for name in missing if name != "WAIT"]:
        raise client.refusal(errors.lacks(*needed))


def _if_offered(server: Server, *command: Argument) -> str:
    """The reply as text, or nothing if a service withholds the command. They word that freely."""
    try:
        return str(server.command(*command))
    except redis.ResponseError as error:
        if errors.is_denial(error) or errors.is_transient(error):
            raise
        return ""


def _eviction(server: Server) -> list[str]:
    found, memory = [], _if_offered(server, "INFO", "memory")
    where, policy = describe(server.arguments), field(memory, "maxmemory_policy")
    if policy.startswith("allkeys"):
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}, which can evict a held lock. "
            "Use noeviction."
        )
    elif policy.startswith("volatile") and field(memory, "maxmemory") != "0":
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}. Held locks are safe, but a full "
            "server evicts claims, so a duplicate may run after its original. Use noeviction."
        )
    return found


def _replication(server: Server) -> list[str]:
    where, replication = describe(server.arguments), server.info("replication")
    if field(replication, "connected_slaves") in ("", "0"):
        return []
    if not _if_offered(server, "WAIT", 0, 1):
        return [
            f"Redis at {where} has replicas but no WAIT command, so a grant counts before they "
            "have it, and a failover can forget the latest holds. Fence what must not run twice."
        ]
    found = (
        f"Redis at {where} has replicas. A failover can forget a hold if the primary was cut "
        "off from all of them, or if one that lagged is promoted."
    )
    if "min_slaves_good_slaves" not in replication:
        found += " Set min-replicas-to-write 1 and min-replicas-max-lag 2 to narrow that."
    return [found]
