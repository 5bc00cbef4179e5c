"""Errors that waiting does not cure, each with its remedy."""

import re
from contextlib import suppress

import redis

from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.stores.redis.replies import is_read_only, unknown_command
from celery_dlock.stores.redis.server import Server

# Older servers refuse a write in a script that has read the clock.
OLDEST_VERSION = (5, 0)
TOO_OLD = "is too old. Use Redis {}.{} or later, or Valkey.".format(*OLDEST_VERSION)

_SENTINEL_URL = "set dlock_url to sentinel://..., and dlock_options to {'master_name': ...}"
_CLUSTER = (
    "is a cluster. Set dlock_url to redis+cluster://... or rediss+cluster://..., with no database "
    "number. Behind a proxy that hides the shards, use a hash tag: dlock_prefix = '{dlock}'."
)
_NO_CLUSTER = f"is no cluster. Set dlock_url to redis://... If it is a Sentinel, {_SENTINEL_URL}."
_NO_SCRIPTS = "has scripting disabled. Enable EVAL and EVALSHA, or set dlock_url to another store."
_BY_MISSING_COMMAND = {
    "EVAL": _NO_SCRIPTS,
    "EVALSHA": _NO_SCRIPTS,
    "CLUSTER": _NO_CLUSTER,
    "SENTINEL": "is no Sentinel. Name the Sentinels' ports, or set dlock_url to redis://...",
    "SELECT": f"has no numbered databases. Use database 0. If it is a Sentinel, {_SENTINEL_URL}.",
}
_BY_TEXT = {
    "non deterministic": TOO_OLD,
    "DB index is out of range": "has no database of that number. Use a lower one in dlock_url.",
    "SELECT is not allowed": _CLUSTER,
    "cluster support disabled": _NO_CLUSTER,
    "no node knows '(?!SLOTS').*": r"has no such group: \g<0>. Correct master_name.",
    "Unknown .*command called from": "lacks a command that locking needs. Enable it.",
    "wrong kind of value": "has other data under our names. Choose another dlock_prefix.",
    "WRONG_VERSION_NUMBER": "does not speak TLS. Correct the port, or use redis://.",
    "Protocol [Ee]rror(, got|: b')": "does not answer as a Redis does. Correct the host and port.",
}


class UnusableServer(ConfigurationError, StoreUnavailable):
    """Also an outage, so that a worker that is running defers its calls and fails none."""


def remedy_for(error: Exception, server: Server | None) -> str:
    """What follows the server's name in the message, or nothing if the error may pass."""
    if command := unknown_command(error):
        if server and _is_sentinel(server):
            return f"is a Sentinel. To use its primary, {_SENTINEL_URL}."
        return _BY_MISSING_COMMAND.get(command) or lacks(command)
    for pattern, remedy in _BY_TEXT.items():
        if found := re.search(pattern, str(error)):
            return found.expand(remedy)
    return ""


def remedy_for_one_server(error: Exception, prefix: str) -> str:
    """For a URL that names one server, which is never replaced by another."""
    if is_read_only(error):
        return "is a replica. Set dlock_url to its primary."
    # Newer versions of redis-py move the code of such an error into the name of its class.
    said = f"{type(error).__name__} {error}".upper()
    if re.match(r"(RESPONSEERROR |CLUSTER)?(CROSSSLOT|MOVED)", said):
        return _CLUSTER
    # With a hash tag in the prefix, one shard of a cluster serves as a plain server does.
    return _CLUSTER if "CLUSTERDOWN" in said and "{" not in prefix else ""


def lacks(*commands: str) -> str:
    return (
        f"lacks {', '.join(commands)}. Enable what is missing, or set dlock_url to another store."
    )


def _is_sentinel(server: Server) -> bool:
    with suppress(redis.RedisError, OSError):
        facts = server.info("server")
        return "sentinel" in (facts.get("redis_mode"), facts.get("server_mode"))
    return False
