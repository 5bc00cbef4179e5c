"""The app's own Redis, as kombu and Celery's result backend read its settings."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.app.backends import by_url
from kombu.utils.url import url_to_parts

from celery_dlock.config import values
from celery_dlock.errors import ConfigurationError
from celery_dlock.stores import REDIS_SCHEMES, scheme_of

Address = tuple[str, dict[str, Any]]
"""A store's URL and its options."""


def borrow(app: Celery) -> Address:
    """The broker if it is Redis, or else the result backend."""
    setting, url, transport = _source(app)
    if scheme_of(url) == "memory":
        return "memory://", {}
    if not url:
        raise ConfigurationError(
            "Locks need a store, and neither the broker nor the result backend is Redis. "
            "Set dlock_url, for example to 'redis://host:6379/0' or 'zookeeper://host:2181'."
        )
    try:
        url, options = (_read_broker if setting == "broker_url" else _read_backend)(app, url)
    except (ValueError, TypeError, KeyError, ImportError, AttributeError) as error:
        # Its message may quote a password.
        raise ConfigurationError(
            f"Celery cannot use {setting} ({type(error).__name__}). Check its port, database "
            "number, query and TLS settings, and percent-encode the password."
        ) from None
    shared = ["master_name", "sentinel_kwargs"] if scheme_of(url) == "sentinel" else []
    options |= {name: transport.get(name) for name in shared}
    if not options["credential_provider"]:
        options["credential_provider"] = transport.get("credential_provider")
    return url, {name: value for name, value in options.items() if value is not None}


def borrowed_prefix(app: Celery, prefix: str) -> str:
    """Apps that Celery keeps apart on one Redis get different prefixes."""
    setting, _, transport = _source(app)
    prefix = (transport.get("global_keyprefix") or "") + prefix
    if setting == "result_backend":
        with app.connection_for_write() as connection:
            if connection.virtual_host not in (None, "", "/"):
                prefix += f"@{connection.virtual_host}"
    return prefix


def _source(app: Celery) -> tuple[str, str, Mapping[str, Any]]:
    """The setting that is borrowed, its URL and its transport options. Empty if there is none."""
    conf = app.conf
    if scheme_of(url := values.urls("broker_url", conf.broker_write_url)) == "memory":
        return "broker_url", url, {}
    if scheme_of(url) in REDIS_SCHEMES:
        return "broker_url", url, conf.broker_transport_options or {}
    url = values.urls("result_backend", app.backend_cls or conf.result_backend)
    if scheme_of(url) in REDIS_SCHEMES:
        return "result_backend", url, conf.get("result_backend_transport_options") or {}
    return "", "", {}


def _read_broker(app: Celery, url: str) -> Address:
    scheme = scheme_of(url)
    # Given no TLS settings, kombu would turn verification off.
    tls = app.conf.broker_use_ssl or ({"ssl": True} if scheme.startswith("rediss") else None)
    with app.connection_for_write(_without_cluster(url), ssl=tls) as broker:
        if scheme == "redis+socket":
            parts = url_to_parts(broker.hostname)
            login: dict[str, Any] = {"username": parts.username, "password": parts.password}
            login["credential_provider"] = parts.query.get("credential_provider")
            database = parts.query.get("virtual_host", broker.virtual_host)
            return _socket_url(f"/{parts.path}", _number(database)), login
        options = {"username": broker.userid, "password": broker.password}
        options["credential_provider"] = getattr(broker, "credential_provider", None)
        if isinstance(broker.ssl, Mapping) and broker.ssl:
            options |= {"ssl": True, **broker.ssl}
        default_port = broker.get_transport_cls().default_port
        nodes = [(broker.hostname or "127.0.0.1", broker.port or default_port)]
        # Other brokers are left out: workers on different servers would not exclude each other.
        if scheme == "sentinel" and broker.alt:
            others = map(url_to_parts, filter(None, broker.alt))
            nodes = [(node.hostname, node.port or default_port) for node in others]
        return _tcp_url(url, nodes, _number(broker.virtual_host)), options


def _read_backend(app: Celery, url: str) -> Address:
    # Not `app.backend`, which would keep these settings for good. This one never connects.
    kind, rest = by_url(_without_cluster(url), app.loader)
    found = kind(app=app, url=rest).connparams
    nodes = found.get("hosts", [found])
    options = {
        name: value
        for name, value in (found | nodes[0]).items()
        if name in ("username", "password") or name.startswith("ssl_")
    }
    # By its name: the backend's instance would make two equal apps' settings differ.
    options["credential_provider"] = url_to_parts(url).query.get(
        "credential_provider", app.conf.get("redis_backend_credential_provider")
    )
    if "path" in found:
        return _socket_url(found["path"], found["db"]), options
    if "connection_class" in found:
        options["ssl"] = True
    return _tcp_url(url, [(node["host"], node["port"]) for node in nodes], found["db"]), options


def _without_cluster(url: str) -> str:
    """That scheme is ours alone, and the rest of its URL reads as that of one server."""
    return url.replace("+cluster://", "://")


def _number(database: object) -> int:
    return int(str(database or "").removeprefix("/") or 0)


def _tcp_url(given: str, nodes: Iterable[tuple[Any, Any]], database: int) -> str:
    # A database that is not named is left to dlock_options.
    is_named = database or url_to_parts(given.partition(";sentinel:")[0]).path
    path = f"/{database}" if is_named else ""
    hosts = ((f"[{host}]" if ":" in host else host, port) for host, port in nodes)
    return ";".join(f"{scheme_of(given)}://{host}:{port}{path}" for host, port in hosts)


def _socket_url(path: str, database: int) -> str:
    return f"redis+socket://{quote(path)}" + (f"?db={database}" if database else "")
