"""What an error from Redis means, and the remedy for those that waiting does not cure.

Versions of redis-py and of the server word their errors differently.
"""

import re
import ssl
from contextlib import suppress
from traceback import walk_tb

import redis
from redis import exceptions

from celery_dlock.errors import ConfigurationError, StoreUnavailable
from celery_dlock.stores.redis.server import Server

# Older servers refuse a write in a script that has read the clock.
OLDEST_VERSION = (5, 0)
TOO_OLD = "is too old. Use Redis {}.{} or later, or Valkey.".format(*OLDEST_VERSION)

_DENIED = re.compile(
    "WRONGPASS|NOAUTH|NOPERM|ACL failure|user executing the script|in protected mode"
    "|alert (certificate|unknown ca|bad certificate)"
)
_IN_TRANSIT = re.compile(
    "^(MOVED|ASK|TRYAGAIN|CLUSTERDOWN|MASTERDOWN|NOREPLICAS|UNBLOCKED)"
    "|non local key|replica instances|read only replica"
)
_IN_TRANSIT_KINDS = (
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.ReadOnlyError,
)
_UNKNOWN = re.compile(r"(?:unknown|unsupported) command [`'\"](\w+)", re.IGNORECASE)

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


def is_denial(error: Exception) -> bool:
    """The server refused our credentials, or we refused its certificate."""
    return (
        isinstance(error, redis.AuthenticationError | exceptions.NoPermissionError)
        or isinstance(error.__context__, ssl.SSLCertVerificationError)
        or _DENIED.search(str(error)) is not None
    )


def is_transient(error: Exception) -> bool:
    """Another try may succeed: the link broke, or the key is on its way to another server."""
    return (
        not isinstance(error, redis.ResponseError)
        or isinstance(error, _IN_TRANSIT_KINDS)
        or _IN_TRANSIT.search(str(error)) is not None
    )


def is_read_only(error: Exception) -> bool:
    return isinstance(error, exceptions.ReadOnlyError) or "read only replica" in str(error)


def is_from_connecting(error: Exception) -> bool:
    """A new connection could not be opened, which says nothing of those that are open."""
    if isinstance(error, redis.ResponseError) or is_denial(error):
        return False
    # redis-py raises the same errors for connecting as for a command.
    return any(frame.f_code.co_name == "connect" for frame, _ in walk_tb(error.__traceback__))


def remedy_for(error: Exception, server: Server | None) -> str:
    """What follows the server's name in the message, or nothing if the error may pass."""
    if unknown := _UNKNOWN.match(str(error)):
        command = unknown[1].upper()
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
        return "_mode:sentinel" in server.info("server")
    return False
