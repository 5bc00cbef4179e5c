"""Celery-style signals. Each sends `event`, a LockEvent, with the task's name as `sender`."""

from celery_dlock.leases.events import SIGNALS, LockEvent

__all__ = [
    "LockEvent",
    "lock_acquired",
    "lock_contended",
    "lock_lost",
    "lock_released",
    "lock_skipped",
]

lock_acquired = SIGNALS["acquired"]
lock_contended = SIGNALS["contended"]
lock_skipped = SIGNALS["skipped"]
lock_released = SIGNALS["released"]
lock_lost = SIGNALS["lost"]
