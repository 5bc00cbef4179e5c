"""From URLs, as Celery's users write them, to the arguments of a redis-py connection."""

import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from redis import connection

from celery_dlock.errors import ConfigurationError

_OURS: dict[str, Any] = {"protocol": 2, "decode_responses": True, "encoding_errors": "replace"}
# We pool and retry by ourselves: a client's own retries would overrun the lease.
_IGNORED = ("max_connections", "retry", "retry_on_timeout", "retry_on_error", "timeout")


def connection_arguments(url: str, options: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """`connection_class`, and what to call it with."""
    scheme, _, rest = url.strip().partition("://")
    words = scheme.lower().split("+")
    plain = "unix" if "socket" in words else "rediss" if "rediss" in words else "redis"
    try:
        parsed = connection.parse_url(f"{plain}://{rest}")  # type: ignore[no-untyped-call]
        arguments = {**options, **parsed}
        if plain != "unix":
            arguments.setdefault("host", "localhost")
            arguments.setdefault("port", 26379 if "sentinel" in words else 6379)
            arguments["db"] = int(urlsplit(url).path.strip("/") or arguments.get("db", 0))
        arguments["db"] = int(arguments.pop("virtual_host", arguments.get("db", 0)))
    except ValueError:
        # The parser's own message may quote a password.
        raise ConfigurationError(
            "The Redis URL of the lock store is malformed: check its port, database number and "
            "query, and percent-encode the password."
        ) from None
    return completed(arguments, timeout)


def completed(given: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    arguments = {name: value for name, value in given.items() if name not in _IGNORED} | _OURS
    for name in ("socket_timeout", "socket_connect_timeout"):
        arguments[name] = min(float(arguments.get(name) or timeout), timeout)
    if arguments.pop("ssl", False) or any(name.startswith("ssl_") for name in arguments):
        arguments["connection_class"] = connection.SSLConnection
    kind = arguments.setdefault("connection_class", connection.Connection)
    if issubclass(kind, connection.SSLConnection):
        mode = arguments["ssl_cert_reqs"] = _verify_mode(arguments.get("ssl_cert_reqs", "required"))
        arguments.setdefault("ssl_check_hostname", mode != ssl.CERT_NONE)
    return arguments


def _verify_mode(value: object) -> ssl.VerifyMode:
    if value is None or isinstance(value, int):
        return ssl.VerifyMode(value or 0)
    name = "CERT_" + str(value).upper().removeprefix("CERT_")
    if name not in ssl.VerifyMode.__members__:
        raise ConfigurationError("ssl_cert_reqs must be 'required', 'optional' or 'none'.")
    return ssl.VerifyMode[name]


def describe(arguments: Mapping[str, Any]) -> str:
    return str(arguments.get("path") or f"{arguments['host']}:{arguments['port']}")
