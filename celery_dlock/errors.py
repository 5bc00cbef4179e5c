"""Every error carries one message and nothing else, so it survives pickle and JSON."""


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
