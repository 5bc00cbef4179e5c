"""Celery has no signals for a revoke or a purge, so these wrap the functions that do them.

Each imports what it wraps, because senders need few of them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from celery import Celery
from celery.utils.functional import maybe_list

OnRevoke = Callable[[Celery, list[str]], None]


def before_revoke_is_sent(callback: OnRevoke) -> None:
    from celery.app.control import Control

    Control.revoke = _observed_revoke(Control.revoke, callback)


def before_revoke_is_handled(callback: OnRevoke) -> None:
    """In a worker, whose `task_revoked` signal comes only when the message is about to run."""
    from celery.worker.control import Panel

    Panel.data["revoke"] = _observed_revoke(Panel.data["revoke"], callback)


def _observed_revoke(revoke: Callable[..., Any], callback: OnRevoke) -> Callable[..., Any]:
    @wraps(revoke)
    def observed(caller: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        callback(caller.app, list(maybe_list(task_id) or ()))
        return revoke(caller, task_id, *args, **kwargs)

    return observed


def after_purge(callback: Callable[[Celery], None]) -> None:
    """`control.purge()`, which `celery worker --purge` uses too."""
    from celery.app.control import Control

    purge = Control.purge

    @wraps(purge)
    def observed(control: Control, *args: Any, **kwargs: Any) -> Any:
        count = purge(control, *args, **kwargs)
        callback(control.app)
        return count

    Control.purge = Control.discard_all = observed


def after_purge_command(callback: Callable[[], None]) -> None:
    """`celery purge`, which goes straight to the broker."""
    from celery.bin.purge import purge as command

    purge = command.callback

    @wraps(purge)
    def observed(*args: Any, **kwargs: Any) -> None:
        purge(*args, **kwargs)
        callback()

    command.callback = observed
