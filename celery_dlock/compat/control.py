"""Celery has no signals for a revoke or a purge, so these wrap the functions that do them.

Each imports what it wraps, because senders need few of them.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from celery import Celery
from celery.utils.functional import maybe_list

OnRevoke = Callable[[Celery, list[str]], None]


def before_revoke_is_sent(callback: OnRevoke) -> None:
    from celery.app.control import Control

    Control.revoke = _observed_revoke(Control.revoke, callback)


@cache
def before_revoke_is_handled(callback: OnRevoke) -> None:
    """In a worker, which sends `task_revoked` only when the message is due."""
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

    Control.purge = Control.discard_all = _then(Control.purge, lambda it, *_: callback(it.app))


def after_purge_command(callback: Callable[[], None]) -> None:
    """`celery purge`, which goes straight to the broker."""
    from celery.bin.purge import purge

    purge.callback = _then(purge.callback, lambda *_: callback())


def _then(function: Callable[..., Any], callback: Callable[..., None]) -> Callable[..., Any]:
    @wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        callback(*args)
        return result

    return observed
