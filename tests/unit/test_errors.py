"""A result backend can store each of our errors."""

import pickle

import pytest
from celery import Celery

from celery_dlock import (
    LockError,
    LockLost,
    LockTimeout,
    StoreUnavailable,
    TaskSkipped,
)


@pytest.mark.parametrize("kind", [LockError, TaskSkipped, LockTimeout, LockLost, StoreUnavailable])
def test_errors_survive_pickle_and_json(kind):
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    stored = backend.decode(backend.encode(backend.prepare_exception(kind("why"))))
    for error in backend.exception_to_python(stored), pickle.loads(pickle.dumps(kind("why"))):
        assert (type(error), error.args) == (kind, ("why",))
