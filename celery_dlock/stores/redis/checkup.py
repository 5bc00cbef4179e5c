"""What in a server's set-up weakens the guarantees, or would make locking fail."""

import json

from celery_dlock.errors import AccessDenied
from celery_dlock.stores.redis.address import describe
from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import Space
from celery_dlock.stores.redis.server import Server

# With as many arguments as the server's check of permissions insists on.
KEY_COMMANDS = (
    *("GET", "SET v", "DEL", "EXISTS", "PTTL", "HGET f", "HGETALL", "HSET f v", "HDEL f"),
    *("ZADD 0 m", "ZREM m", "ZRANGEBYSCORE 0 0"),
)
OTHER_COMMANDS = ("EVAL s 0", "EVALSHA s 0", "WAIT 0 0", "PING")


def check_up(client: Client) -> list[str]:
    found = []
    for space in client.one_space_a_server():
        found += client.on(space, _weaknesses)
        _check_permissions(client, space)
    return list(dict.fromkeys(found))


def _check_permissions(client: Client, space: Space) -> None:
    """A missing permission would otherwise show later, as an outage that never ends."""
    channel = client.layout.channel("inbox")
    commands = [
        *([name, space.hash("k"), *args] for name, *args in map(str.split, KEY_COMMANDS)),
        ["PUBLISH", channel, "rank"],
        ["SUBSCRIBE", channel],
        *map(str.split, OTHER_COMMANDS),
    ]
    if refused := client.script("permitted", space, [], list(map(json.dumps, commands))):
        raise AccessDenied(
            f"Redis at {client.address} does not let this user run {', '.join(refused)} on "
            f"the keys and channels that start with {client.layout.prefix + ':'!r}."
        )


def _weaknesses(server: Server) -> list[str]:
    found, memory, replication = [], server.info("memory"), server.info("replication")
    where, policy = describe(server.arguments), memory.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}, which can evict a held lock. "
            "Use noeviction."
        )
    elif policy.startswith("volatile") and memory.get("maxmemory") != "0":
        found.append(
            f"Redis at {where} has maxmemory-policy {policy}. Held locks are safe, but a full "
            "server evicts claims, so a duplicate may run after its original. Use noeviction."
        )
    if replication.get("connected_slaves", "0") != "0":
        found.append(
            f"Redis at {where} has replicas. A failover can forget a hold if the primary was cut "
            "off from all of them, or if one that lagged is promoted."
        )
        if "min_slaves_good_slaves" not in replication:
            found[-1] += " Set min-replicas-to-write 1 and min-replicas-max-lag 2 to narrow that."
    return found
