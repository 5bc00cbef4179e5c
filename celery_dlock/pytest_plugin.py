"""The `dlock` fixture, which pytest finds by itself."""

from collections.abc import Iterator

import pytest

from celery_dlock.testing import FakeLocks


@pytest.fixture
def dlock() -> Iterator[FakeLocks]:
    """A clean in-process lock store for every app, with `held`, `lose` and `outage`."""
    with FakeLocks() as locks:
        yield locks
