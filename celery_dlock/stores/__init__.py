"""The stores, and the choice of one by its URL. Nothing here knows of Celery."""

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.base import Store

REDIS_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel", "redis+cluster", "rediss+cluster")
REGISTRY = {
    **dict.fromkeys(REDIS_SCHEMES, "celery_dlock.stores.redis.store:RedisStore"),
    "redlock+redis": "celery_dlock.stores.redlock.store:RedlockStore",
    "redlock+rediss": "celery_dlock.stores.redlock.store:RedlockStore",
    "zookeeper": "celery_dlock.stores.zookeeper.store:ZooKeeperStore",
    "memory": "celery_dlock.stores.memory:from_url",
}
"""For each scheme, what to import and call with `(url, options, prefix, lease)`."""
_IF_MISSING = {"zookeeper": "ZooKeeper needs kazoo: pip install 'celery-dlock[zookeeper]'."}


def scheme_of(url: str) -> str:
    scheme, separator, _ = url.strip().partition("://")
    return scheme.lower() if separator else ""


def open_store(url: str, options: Mapping[str, Any], prefix: str, lease: float) -> Store:
    """The store at `url`. It connects when it is first used."""
    if (scheme := scheme_of(url)) not in REGISTRY:
        allowed = ", ".join(f"{known}://" for known in REGISTRY)
        raise ConfigurationError(f"dlock_url must start with one of {allowed}.")
    try:
        create = partial(resolve_name(REGISTRY[scheme]), url.strip(), options, prefix, lease)
    except ImportError as error:
        remedy = _IF_MISSING.get(scheme, f"The store for {scheme}:// cannot be imported: {error}")
        raise ConfigurationError(remedy) from error
    store: Store = create()
    if store.has_threads and threads.is_green():
        from celery_dlock.stores.proxy import NativeThreadStore

        return NativeThreadStore(store, create)
    return store
