"""What happens to a lock, as events. Signals, log lines and metrics are all made from these."""

import logging
from dataclasses import dataclass
from typing import Any, Literal, get_args

from celery.utils.dispatch import Signal

Kind = Literal["acquired", "contended", "skipped", "released", "lost"]

logger = logging.getLogger("celery_dlock")


@dataclass(frozen=True)
class LockEvent:
    kind: Kind
    key: str
    task: str | None = None
    task_id: str | None = None
    token: int | None = None
    waited: float | None = None
    """Seconds from the call's first try, on `acquired`."""
    held: float | None = None
    """Seconds since the grant, on `released` and `lost`."""
    reason: str | None = None
    """What was in the way, on `contended` and `skipped`; what happened, on `lost`."""


SIGNALS: dict[Kind, Any] = {
    kind: Signal(name=f"lock_{kind}", providing_args=["event"]) for kind in get_args(Kind)
}
_LEVELS = {"skipped": logging.INFO, "lost": logging.ERROR}


def emit(kind: Kind, key: str, task: str, task_id: str, **details: Any) -> None:
    signal, level = SIGNALS[kind], _LEVELS.get(kind, logging.DEBUG)
    if not signal.receivers and not logger.isEnabledFor(level):
        return
    event = LockEvent(kind, key, task or None, task_id or None, **details)
    subject = f"{task}[{task_id}]" if task_id else task or "Lock"
    reason = f": {event.reason}" if event.reason else ""
    logger.log(level, "%s %s, key %r%s", subject, kind, key, reason, extra={"dlock": event})
    signal.send(sender=event.task, event=event)
