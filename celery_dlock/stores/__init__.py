"""The stores, and the choice of one by its URL. Nothing here knows of Celery."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery_dlock.compat import threads
from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.base import Store

REDIS_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel", "redis+cluster", "rediss+cluster")
SCHEMES = (*REDIS_SCHEMES, "redlock+redis", "redlock+rediss", "zookeeper", "memory")


def scheme_of(url: str) -> str:
    scheme, separator, _ = url.strip().partition("://")
    return scheme.lower() if separator else ""


def open_store(url: str, options: Mapping[str, Any], prefix: str, lease: float) -> Store:
    """The store at `url`. It connects when it is first used."""
    create = partial(_create, url.strip(), options, prefix, lease)
    store = create()
    if store.has_threads and threads.is_green():
        from celery_dlock.stores.proxy import ShelteredStore

        return ShelteredStore(store, create)
    return store


def _create(url: str, options: Mapping[str, Any], prefix: str, lease: float) -> Store:
    scheme = scheme_of(url)
    if scheme not in SCHEMES:
        allowed = ", ".join(f"{known}://" for known in SCHEMES)
        raise ConfigurationError(f"dlock_url must start with one of {allowed}.")
    if scheme == "memory":
        from celery_dlock.stores.memory import MemoryStore

        return MemoryStore(lease)
    if scheme == "zookeeper":
        try:
            from celery_dlock.stores.zookeeper.store import ZooKeeperStore
        except ImportError as error:
            remedy = "ZooKeeper needs kazoo: pip install 'celery-dlock[zookeeper]'."
            raise ConfigurationError(remedy) from error
        return ZooKeeperStore(url, options, prefix, lease)

    if scheme in REDIS_SCHEMES:
        from celery_dlock.stores.redis.store import RedisStore

        return RedisStore(url, options, prefix, lease)
    from celery_dlock.stores.redlock.store import RedlockStore

    return RedlockStore(url, options, prefix, lease)
