"""An app's `dlock_*` settings, and the store that they default to."""

import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from celery import Celery

from celery_dlock import values
from celery_dlock.errors import ConfigurationError
from celery_dlock.stores import REDIS_SCHEMES, open_store, scheme_of
from celery_dlock.stores.base import Store

DEFAULT_VISIBILITY_TIMEOUT = 3600
# Below the shortest consumer timeout that RabbitMQ recommends.
DEFAULT_REQUEUE_AFTER = 240
DEFAULT_MAX_WAITING = 20_000
RECORD_MARGIN = 300
NAMES = (
    "dlock_url",
    "dlock_options",
    "dlock_lease",
    "dlock_prefix",
    "dlock_requeue_after",
    "dlock_max_waiting",
    "dlock_key_headers",
    "dlock_ignore_headers",
)


@dataclass(frozen=True)
class Settings:
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    prefix: str
    lease: float
    requeue_after: float
    max_waiting: int
    visibility_timeout: float

    @property
    def record_lifetime(self) -> float:
        """How long after an attempt a copy of its message may still turn up."""
        return 2 * self.visibility_timeout + RECORD_MARGIN

    def open_store(self) -> Store:
        return open_store(self.url, self.options, self.prefix, self.lease)


def read_settings(app: Celery, url: str = "") -> Settings:
    conf = app.conf
    _refuse_misspellings(conf)

    def get(name: str, default: Any) -> Any:
        value = conf.get(name)
        return default if value is None or value == "" else value

    prefix, options = get("dlock_prefix", "dlock"), _mapping(get("dlock_options", {}))
    if not isinstance(prefix, str) or not prefix.isprintable() or len(prefix) > 100:
        raise values.refuse("dlock_prefix", "printable text of up to 100 characters", prefix)
    url = url or _joined(get("dlock_url", ""))
    if not url:
        url, borrowed, before, after = _borrow(app)
        options, prefix = {**borrowed, **options}, before + prefix + after
    visibility = conf.broker_transport_options.get("visibility_timeout")
    visibility = values.seconds("visibility_timeout", visibility or DEFAULT_VISIBILITY_TIMEOUT)
    requeue_after = get("dlock_requeue_after", max(min(visibility / 2, DEFAULT_REQUEUE_AFTER), 0.5))
    return Settings(
        url,
        options,
        prefix,
        values.seconds("dlock_lease", get("dlock_lease", 30), least=1),
        values.seconds("dlock_requeue_after", requeue_after, least=0.5),
        values.count("dlock_max_waiting", get("dlock_max_waiting", DEFAULT_MAX_WAITING)),
        visibility,
    )


def _refuse_misspellings(conf: Any) -> None:
    """With a misspelt `dlock_url`, this app would lock on another server than its peers."""
    known = [name.removeprefix("dlock_") for name in NAMES]
    for given in conf:
        ours = re.fullmatch("(?:celery_)?dlock_(.*)", str(given).lower())
        close = ours and difflib.get_close_matches(ours[1], known, n=1, cutoff=0.65)
        if close and conf.get(f"dlock_{close[0]}") is None and conf.get(given) not in (None, ""):
            raise ConfigurationError(
                f"Celery does not read the setting {given}. Did you mean dlock_{close[0]}? "
                f"It is CELERY_DLOCK_{close[0].upper()} only if the app has namespace='CELERY'."
            )


def _mapping(options: object) -> dict[str, Any]:
    if isinstance(options, str):
        with suppress(ValueError):
            options = json.loads(options)
    if not isinstance(options, Mapping):
        raise ConfigurationError("dlock_options must be a dict, or a JSON object as text.")
    return dict(options)


def _joined(url: object) -> str:
    return (";".join(url) if isinstance(url, list | tuple) else str(url or "")).strip()


def _borrow(app: Celery) -> tuple[str, dict[str, Any], str, str]:
    """The app's own Redis: URL, options, and what goes before and after the prefix."""
    conf = app.conf
    broker, backend = (
        _joined(conf.broker_write_url),
        _joined(app.backend_cls or conf.result_backend),
    )
    if scheme_of(broker) == "memory":
        return "memory://", {}, "", ""
    if scheme_of(broker) in REDIS_SCHEMES:
        url, transport, tls, after = broker, conf.broker_transport_options, conf.broker_use_ssl, ""
        options = {"username": conf.broker_user, "password": conf.broker_password}
    elif scheme_of(backend) in REDIS_SCHEMES:
        url, transport = backend, conf.get("result_backend_transport_options") or {}
        tls = conf.get("redis_backend_use_ssl")
        names = ("host", "port", "db", "username", "password")
        options = {name: conf.get(f"redis_{name}") for name in names}
        options["credential_provider"] = conf.get("redis_backend_credential_provider")
        with app.connection_for_write() as connection:
            vhost = connection.virtual_host
        after = f"@{vhost}" if vhost and vhost != "/" else ""
    else:
        raise ConfigurationError(
            "Locks need a store, and neither the broker nor the result backend is Redis. "
            "Set dlock_url, for example to 'redis://host:6379/0' or 'zookeeper://host:2181'."
        )
    shared = ["credential_provider"]
    if scheme_of(url) == "sentinel":
        shared += ["master_name", "sentinel_kwargs"]
    else:
        # Workers that failed over to different servers would not exclude each other.
        url = url.partition(";")[0]
    options |= {name: transport[name] for name in shared if name in transport}
    if isinstance(tls, Mapping) and tls:
        options |= {"ssl": True, **tls}
    options = {name: value for name, value in options.items() if value is not None}
    return url, options, transport.get("global_keyprefix") or "", after
