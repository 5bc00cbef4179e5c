"""An app's `dlock_*` settings, and the store that they default to."""

import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from celery import Celery

from celery_dlock.config import values
from celery_dlock.config.borrowing import borrow, borrowed_prefix
from celery_dlock.errors import ConfigurationError
from celery_dlock.stores import REDIS_SCHEMES, open_store, scheme_of
from celery_dlock.stores.base import Store
from celery_dlock.stores.redis import BORROWED_PREFIX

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
    url = url or values.urls(get("dlock_url", ""))
    if not url:
        url, borrowed = borrow(app)
        options, prefix = borrowed | options, borrowed_prefix(app, prefix)
    elif scheme_of(url) in REDIS_SCHEMES and (other := borrowed_prefix(app, prefix)) != prefix:
        # This may be the very Redis that the app borrowed until now.
        options[BORROWED_PREFIX] = other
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
