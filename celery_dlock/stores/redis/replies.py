"""What an error from Redis means. Versions of redis-py and of the server word them differently."""

import re
import ssl

import redis
from redis import exceptions

_DENIED = re.compile(
    "WRONGPASS|NOAUTH|NOPERM|ACL failure|user executing the script"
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
