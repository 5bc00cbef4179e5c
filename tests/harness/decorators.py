"""A decorator that both tests and workers import."""

from functools import wraps

SESSION = object()


def prepends(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(SESSION, *args, **kwargs)

    return wrapper
