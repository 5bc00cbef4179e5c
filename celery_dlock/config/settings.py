"""An app's `dlock_*` settings, and the store that they default to."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from celery import Celery

from celery_dlock.config import values
from celery_dlock.config.borrowing import borrow, borrowed_prefix
from celery_dlock.errors import ConfigurationError
from celery_dlock.messages.context import HeaderRules
from celery_dlock.stores import REDIS_SCHEMES, open_store, scheme_of
from celery_dlock.stores.base import Store
from celery_dlock.stores.redis import BORROWED_PREFIX


@dataclass(frozen=True)
class Settings:
    """Each field that is annotated with a check is the app's setting `dlock_<field>`."""

    url: Annotated[str, values.urls] = field(default="", repr=False)
    options: Annotated[Mapping[str, Any], values.mapping] = field(default_factory=dict, repr=False)
    prefix: Annotated[str, values.short_text] = "dlock"
    lease: Annotated[float, values.at_least(1)] = 30
    # The default is below the shortest consumer timeout that RabbitMQ recommends.
    requeue_after: Annotated[float, values.at_least(0.5)] = 240
    max_waiting: Annotated[int, values.count] = 20_000
    key_headers: Annotated[Iterable[str], values.names] = field(default=(), compare=False)
    ignore_headers: Annotated[Iterable[str], values.names] = field(default=(), compare=False)
    visibility_timeout: float = 3600
    """The broker's own setting."""

    def open_store(self) -> Store:
        return open_store(self.url, self.options, self.prefix, self.lease)


CHECKS = values.checks_of(Settings)


def read_settings(app: Celery, url: str = "") -> Settings:
    _refuse_misspellings(app.conf)
    given = _given(app.conf, CHECKS)
    url = url or given.get("url", "")
    options, prefix = given.get("options", {}), given.get("prefix", Settings.prefix)
    if not url:
        url, borrowed = borrow(app)
        options, prefix = borrowed | options, borrowed_prefix(app, prefix)
    elif scheme_of(url) in REDIS_SCHEMES and (other := borrowed_prefix(app, prefix)) != prefix:
        # This may be the very Redis that the app borrowed until now.
        options[BORROWED_PREFIX] = other
    visibility = app.conf.broker_transport_options.get("visibility_timeout")
    visibility = values.seconds("visibility_timeout", visibility or Settings.visibility_timeout)
    given.setdefault("requeue_after", max(min(visibility / 2, Settings.requeue_after), 0.5))
    given.update(url=url, options=options, prefix=prefix)
    return Settings(**given, visibility_timeout=visibility)


def read_header_rules(conf: Mapping[str, Any]) -> HeaderRules:
    """Apart from the other settings, so that a key can be worked out without a store."""
    settings = Settings(**_given(conf, ["key_headers", "ignore_headers"]))
    return HeaderRules(settings.key_headers, settings.ignore_headers)


def _given(conf: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    found = ((name, conf.get(f"dlock_{name}")) for name in names)
    return {n: CHECKS[n](f"dlock_{n}", value) for n, value in found if value not in (None, "")}


def _refuse_misspellings(conf: Any) -> None:
    """With a misspelt `dlock_url`, this app would lock on another server than its peers."""
    for given in conf:
        ours = re.fullmatch("(?:celery_)?dlock_(.*)", str(given).lower())
        close = ours and difflib.get_close_matches(ours[1], CHECKS, n=1, cutoff=0.65)
        if close and conf.get(f"dlock_{close[0]}") is None and conf.get(given) not in (None, ""):
            raise ConfigurationError(
                f"Celery does not read the setting {given}. Did you mean dlock_{close[0]}? "
                f"It is CELERY_DLOCK_{close[0].upper()} only if the app has namespace='CELERY'."
            )
