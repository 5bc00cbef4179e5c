"""`base=LockedTask` replaces the app's own task class. This puts it back among the bases."""

from contextlib import suppress

from celery import Celery, Task
from celery.app.autoretry import add_autoretry_behaviour

from celery_dlock.compat.tasks import registered_tasks
from celery_dlock.errors import ConfigurationError

_DECLARED = "__declared_bases__"
# These lock at the send, and would never release for a call that we skip.
_OTHER_LOCKS = {"celery_once", "celery_singleton", "celery_heimdall"}


def add_app_class(cls: type, app: Celery, locked: type) -> None:
    """Give a task's class the order: its own bases, the app's class, then `locked`."""
    if not _needs(cls, app.Task):
        return
    # A class-based task can move from one app to another, and then drops the first one's class.
    declared = vars(cls).get(_DECLARED, cls.__bases__)
    setattr(cls, _DECLARED, declared)
    both = app.Task
    if not issubclass(both, locked):
        both = type(both.__name__, (both, locked), {"__module__": both.__module__})
    in_place = dict.fromkeys(both if issubclass(both, base) else base for base in declared)
    # The second order is for a class that has itself put the app's class after `locked`.
    for bases in tuple(in_place | {both: None}), (*declared, app.Task):
        with suppress(TypeError):
            cls.__bases__ = bases
            return
    raise ConfigurationError(
        f"The bases of {cls.__name__} conflict with those of the app's task class. "
        "List the classes that they share in the same order."
    )


def add_app_class_late(cls: type, app: Celery, locked: type) -> bool:
    """For a class-based task, which exists before it meets its app. False if nothing changed."""
    if not _needs(cls, app.Task):
        return False
    tasks = [task for task in list(registered_tasks(app).values()) if type(task) is cls]
    if not tasks:
        return False
    add_app_class(cls, app, locked)
    for task in tasks:
        own = dict(vars(task))
        app.Task.__init__(task)
        vars(task).update(own)
        add_autoretry_behaviour(task)
    return True


def without_lock(cls: type, locked: type) -> type:
    """The same task, on those of its bases that do not derive from `locked`."""
    bases = tuple(base for base in cls.__mro__ if not issubclass(base, locked))
    return type(cls.__name__, bases, dict(vars(cls)))


def _needs(cls: type, app_class: type[Task]) -> bool:
    # An abstract base class caches `issubclass`, and would not see that bases have changed.
    if app_class in cls.__mro__ or cls in app_class.__mro__:
        return False
    return _OTHER_LOCKS.isdisjoint(base.__module__.partition(".")[0] for base in app_class.__mro__)
