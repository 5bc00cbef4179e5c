"""What an error from Redis means. Versions of redis-py and of the server word them differently."""

import re
import ssl
from traceback import walk_tb

import redis
from redis import exceptions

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
# In older and in newer versions of redis-py.
_CONNECTING = ("connect", "connect_check_health")


def is_denial(error: Exception) -> bool:
    """The server refused our credentials, or we refused its certificate."""
    return (
        isinstance(error, redis.AuthenticationError | exceptions.NoPermissionError)
        or isinstance(error.__context__, ssl.SSLCertVerificationError)
        or _DENIED.search(str(error)) is not None
    )


def may_pass(error: Exception) -> bool:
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
    # redis-py connects inside a command, and raises the same errors for both.
    return any(frame.f_code.co_name in _CONNECTING for frame, _ in walk_tb(error.__traceback__))


def unknown_command(error: Exception) -> str:
    """The name of the command that the server lacks, if that is the error."""
    return found[1].upper() if (found := _UNKNOWN.match(str(error))) else ""
