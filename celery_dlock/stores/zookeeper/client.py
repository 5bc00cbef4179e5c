"""Makes a kazoo client from `dlock_url` and `dlock_options`."""

import logging
import select
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from kazoo import exceptions
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol.paths import normpath
from kazoo.security import make_digest_acl

from celery_dlock.compat.kazoo import AroundHandshake, Client
from celery_dlock.errors import ConfigurationError

# kazoo logs each attempt to reconnect, and at its lowest levels the credentials.
_kazoo_logger = logging.getLogger("celery_dlock.kazoo")
_kazoo_logger.setLevel(logging.ERROR)


def create_client(
    url: str, options: Mapping[str, Any], lease: float, around: AroundHandshake
) -> tuple[Any, str, str]:
    """The client, not started, and the URL's hosts and chroot."""
    # Not urlsplit, which takes one IPv6 address at most and quotes a password in its errors.
    location, slash, path = url.partition("://")[2].partition("/")
    credentials, _, hosts = location.rpartition("@")
    if "?" in hosts + path:
        # As a part of the chroot, it would separate apps that must exclude each other.
        raise ConfigurationError("A ZooKeeper URL takes no query: use dlock_options.")
    try:
        if "@" in path:
            raise ValueError  # A / in the password: its start would be taken for a port.
        normpath(path)
        client = Client(around, **_client_arguments(hosts, credentials, options, lease))
    except (TypeError, ValueError, exceptions.ConfigurationError) as error:
        raise ConfigurationError(
            "ZooKeeper needs dlock_url = 'zookeeper://host:port,host:port/chroot', and "
            f"dlock_options that KazooClient takes ({type(error).__name__})."
        ) from None
    return client, hosts, (slash + path).rstrip("/")


def _client_arguments(
    hosts: str, credentials: str, options: Mapping[str, Any], lease: float
) -> dict[str, Any]:
    arguments = {"check_hostname": bool(options.get("verify_certs", True)), **options}
    arguments.setdefault("handler", _Handler())
    logins = {tuple(login) for login in options.get("auth_data", ())}
    if credentials:
        logins.add(("digest", unquote(credentials)))
    if digests := [login.split(":", 1) for scheme, login in logins if scheme == "digest"]:
        acl = [make_digest_acl(user, password, all=True) for user, password in digests]
        arguments.setdefault("default_acl", acl)
    # By default kazoo's pause between attempts to reconnect grows to an hour.
    reconnect = {"max_tries": -1, "delay": 0.05, "max_delay": min(lease / 20, 1)}
    ours = {"hosts": hosts, "timeout": lease, "auth_data": logins, "connection_retry": reconnect}
    return arguments | ours | {"logger": _kazoo_logger}


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    def select(self, readers: Any, writers: Any, errors: Any, timeout: float | None = None) -> Any:
        """kazoo selects five times for each request, and would open a new epoll each time."""
        poll = select.poll()
        for sockets, events in (readers, select.POLLIN), (writers, select.POLLOUT):
            for each in sockets:
                poll.register(each, events)
        ready = dict(poll.poll(None if timeout is None else timeout * 1000))
        return [[each for each in given if each.fileno() in ready] for given in (readers, writers)]
