"""Every error carries one message and nothing else, so it survives pickle and JSON."""

from traceback import extract_tb


class LockError(Exception):
    """The base of every error that this package raises."""


class TaskSkipped(LockError):
    """The call did not run, because its key was taken."""


class LockTimeout(LockError):
    """The call did not run, because its key stayed taken for `lock_wait_timeout`."""


class LockLost(LockError):
    """The hold is gone or can no longer be confirmed, so another may be granted the key."""


class StoreUnavailable(LockError):
    """The store did not answer, or could not do what was asked."""


class AccessDenied(StoreUnavailable):
    """The store refused our credentials, or we refused its certificate."""


class ConfigurationError(LockError, ValueError):
    """An option, a setting or an argument cannot be used."""


def fit_for_a_log(error: Exception) -> str:
    """The text of an error that is not ours may quote an argument, so it is left out."""
    if isinstance(error, LockError):
        return str(error)
    where = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {where.name} ({where.filename}:{where.lineno})."
