"""When a call that is being sent is due, and for how long a claim may say that it is coming."""

from collections.abc import Mapping
from datetime import datetime
from time import time
from typing import Any

from celery import Task
from celery.utils.time import maybe_iso8601, maybe_make_aware


def due_of(task: Task, options: Mapping[str, Any]) -> float:
    """As a timestamp, or 0 for at once, which no sender's clock can get wrong."""
    due = _timestamp(task, options.get("countdown") or options.get("eta"))
    return due if due and due > time() else 0


def expiry_of(task: Task, options: Mapping[str, Any]) -> float:
    """As a timestamp, or 0 for never."""
    return _timestamp(task, options.get("expires", task.expires)) or 0


def lifetime_of(task: Task, options: Mapping[str, Any], due: float) -> float:
    lifetime: float = max(due - time(), 0) + task.lock_options.unique_for
    expiry = expiry_of(task, options)
    return max(min(lifetime, expiry - time()), 0.001) if expiry else lifetime


def _timestamp(task: Task, when: float | str | datetime | None) -> float | None:
    if when is None:
        return None
    if isinstance(when, str | datetime):
        return float(maybe_make_aware(maybe_iso8601(when), task.app.timezone).timestamp())
    return time() + float(when)
