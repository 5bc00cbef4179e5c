"""Keys of tasks under a decorator that says, with `wraps`, that it has the task's signature."""

import inspect
from contextlib import contextmanager
from functools import cache, wraps

import pytest
from celery import Celery

from celery_dlock import ConfigurationError, LockedTask, TaskSkipped
from celery_dlock.keys import Keys
from harness.decorators import SESSION, prepends

CHOICES = [(["account"], None), (None, "{account}"), (None, lambda account: f"{account}")]


def with_session(session, account, item=None):
    return account


def plain(account, item=None):
    return account


def adds_a_tuple(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*(SESSION,) + args, **kwargs)  # noqa: RUF005

    return wrapper


def names_its_own(function):
    @wraps(function)
    def wrapper(account, item=None):
        return function(SESSION, account, item=item)

    return wrapper


def passes_keywords(function):
    @wraps(function)
    def wrapper(account, item=None):
        return function(item=item, account=account, session=SESSION)

    return wrapper


def consumes(function):
    @wraps(function)
    def wrapper(tenant, *args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def sometimes_prepends(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        if args and args[0] is SESSION:
            return function(*args, **kwargs)
        return function(SESSION, *args, **kwargs)

    return wrapper


def reassigns(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        args = (SESSION, *args)
        return function(*args, **kwargs)

    return wrapper


def logs(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        print("calling", function, *args)
        return function(*args, **kwargs)

    return wrapper


def converts(function):
    @wraps(function)
    def wrapper(number, *args, **kwargs):
        return function(int(number), *args, **kwargs)

    return wrapper


def converts_to_a_keyword(function):
    @wraps(function)
    def wrapper(number, *args, **kwargs):
        return function(*args, account=int(number), **kwargs)

    return wrapper


def unpacks(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        first, *args = args
        return function(first, *args, **kwargs)

    return wrapper


def slices(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(args[0], *args[1:], **kwargs)

    return wrapper


@contextmanager
def transaction():
    yield


def key(function, choice, *args, **kwargs):
    return Keys("t", function, *choice, True).key(args, kwargs)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(
    "decorate",
    [prepends, adds_a_tuple, names_its_own, passes_keywords, lambda f: logs(prepends(cache(f)))],
)
def test_a_supplied_argument_does_not_shift_the_key(decorate, choice):
    function, right = decorate(with_session), key(plain, choice, 7)
    assert function(7, "a") == 7
    assert key(function, choice, 7, "a") == key(function, choice, 7) == right
    assert key(function, choice, account=7, item="b") == right


@pytest.mark.parametrize("choice", CHOICES)
def test_nor_does_one_that_the_decorator_keeps(choice):
    assert key(consumes(plain), choice, "acme", 7) == key(plain, choice, 7)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("decorate", [sometimes_prepends, reassigns])
def test_where_the_shift_is_in_doubt_the_argument_must_be_named(decorate, choice):
    function = decorate(with_session)
    with pytest.raises(ConfigurationError):
        key(function, choice, 7, "a")
    assert key(function, choice, account=7) == key(plain, choice, 7)


@pytest.mark.parametrize("choice", [*CHOICES, (None, None), (["item"], None), (None, "{1}")])
@pytest.mark.parametrize(
    "decorate", [logs, converts, converts_to_a_keyword, unpacks, slices, cache, transaction()]
)
def test_a_decorator_that_moves_no_argument_changes_no_key(decorate, choice):
    for args in [7], [7, "a"]:
        assert key(decorate(plain), choice, *args) == key(plain, choice, *args)


def test_a_key_of_all_arguments_is_what_it_was():
    assert key(prepends(with_session), (None, None), 7, 8) == key(with_session, (None, None), 7, 8)


def test_a_decorator_that_declares_its_signature_is_believed():
    function = reassigns(with_session)
    function.__signature__ = inspect.signature(plain)
    assert key(function, CHOICES[0], 7, "a") == key(plain, CHOICES[0], 7)


def test_a_bound_task_that_retries(dlock):
    app = Celery(set_as_current=False)
    options = {"lock_key": "{account}", "on_contention": "skip", "autoretry_for": (KeyError,)}

    @app.task(base=LockedTask, bind=True, shared=False, **options)
    @prepends
    def sync(session, self, account, item=None):
        return self.lock.key

    assert sync(7, "a") == "7"
    with dlock.held("7"), pytest.raises(TaskSkipped):
        sync(7, "b")
