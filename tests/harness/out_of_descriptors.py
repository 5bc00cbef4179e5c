"""Makes each acquire fail with an error that no store expects, until a gate opens."""

import errno
import os

from celery_dlock.stores.redis.store import RedisStore
from harness.observer import Observer

_acquire = RedisStore.acquire


def acquire(store, request):
    if not Observer(os.environ["SITE"]).is_open("descriptors"):
        raise OSError(errno.EMFILE, "Too many open files")
    return _acquire(store, request)


RedisStore.acquire = acquire
