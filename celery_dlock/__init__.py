"""The lock that Celery lacks."""

from celery_dlock.errors import (
    ConfigurationError,
    LockError,
    LockLost,
    LockTimeout,
    StoreUnavailable,
    TaskSkipped,
)
from celery_dlock.lock import Lock
from celery_dlock.status import KeyStatus, key_status
from celery_dlock.task import LockedTask

__all__ = [
    "ConfigurationError",
    "KeyStatus",
    "Lock",
    "LockError",
    "LockLost",
    "LockTimeout",
    "LockedTask",
    "StoreUnavailable",
    "TaskSkipped",
    "key_status",
]
