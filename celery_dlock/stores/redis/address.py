"""From URLs, as Celery's users write them, to the arguments of a redis-py connection."""

import os
import socket
import ssl
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

import redis
from redis import connection

from celery_dlock.errors import ConfigurationError

_OURS: dict[str, Any] = {"protocol": 2, "decode_responses": True, "encoding_errors": "replace"}
# We pool and retry by ourselves: a client's own retries would overrun the lease.
_IGNORED = ("max_connections", "retry", "retry_on_timeout", "retry_on_error", "timeout")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# Load balancers drop a connection that carries nothing for a minute or more.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30} if hasattr(socket, "TCP_KEEPIDLE") else {}
_OFF = ("", "0", "false", "no", "off", "none")


def connection_arguments(url: str, options: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """`connection_class`, and what to call it with."""
    scheme, separator, rest = url.strip().partition("://")
    if not separator:
        raise ConfigurationError("Each server needs its scheme, as in 'sentinel://a;sentinel://b'.")
    words = scheme.lower().split("+")
    plain = "unix" if "socket" in words else "rediss" if "rediss" in words else "redis"
    try:
        parsed = connection.parse_url(f"{plain}://{rest}")  # type: ignore[no-untyped-call]
        arguments = {**options, **parsed}
        if plain != "unix":
            if "@" in "".join(urlsplit(url)[2::2]):
                raise ValueError  # A / or # in the password: the rest would be taken for the host.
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
        try:
            arguments[name] = min(float(arguments.get(name) or timeout), timeout)
        except (TypeError, ValueError):
            raise ConfigurationError(f"{name} must be a number of seconds.") from None
    for name in (*_TLS_FILES, "ssl_ca_path", "ssl_ca_data", "ssl_password"):
        # As from an unset variable of the environment, which must not turn TLS on.
        if not arguments.get(name):
            arguments.pop(name, None)
    if provider := arguments.get("credential_provider"):
        # As in kombu, a provider replaces any user and password in the URL.
        arguments.pop("username", None)
        arguments.pop("password", None)
        if not isinstance(provider, _Credentials):
            arguments["credential_provider"] = _Credentials(provider)
    # From a URL's query, it is text.
    wants_tls = str(arguments.pop("ssl", None) or "").lower() not in _OFF
    if wants_tls or any(name.startswith("ssl_") for name in arguments):
        arguments["connection_class"] = connection.SSLConnection
    kind = arguments.setdefault("connection_class", connection.Connection)
    if issubclass(kind, connection.Connection):
        arguments.setdefault("socket_keepalive", True)
        arguments.setdefault("socket_keepalive_options", _KEEPALIVE)
    if issubclass(kind, connection.SSLConnection):
        mode = arguments["ssl_cert_reqs"] = _verify_mode(arguments.get("ssl_cert_reqs", "required"))
        arguments.setdefault("ssl_check_hostname", mode != ssl.CERT_NONE)
        for name in _TLS_FILES:
            if name in arguments and not os.access(arguments[name], os.R_OK):
                raise ConfigurationError(f"{name}: cannot read {arguments[name]}.")
    return arguments


class _Credentials(redis.CredentialProvider):
    """A user's provider, whose failure is an outage like any other."""

    def __init__(self, provider: Any) -> None:
        try:
            self._provider = resolve_name(provider)() if isinstance(provider, str) else provider
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigurationError(f"credential_provider cannot be imported: {error}") from None

    def get_credentials(self) -> Any:
        try:
            return self._provider.get_credentials()
        except Exception as error:
            # Its message may quote a secret.
            problem = f"the credential provider raised {type(error).__name__}"
            raise redis.ConnectionError(problem) from None


def _verify_mode(value: object) -> ssl.VerifyMode:
    if value is None or isinstance(value, int):
        return ssl.VerifyMode(value or 0)
    name = "CERT_" + str(value).upper().removeprefix("CERT_")
    if name not in ssl.VerifyMode.__members__:
        raise ConfigurationError("ssl_cert_reqs must be 'required', 'optional' or 'none'.")
    return ssl.VerifyMode[name]


def describe(arguments: Mapping[str, Any]) -> str:
    return str(arguments.get("path") or f"{arguments['host']}:{arguments['port']}")
