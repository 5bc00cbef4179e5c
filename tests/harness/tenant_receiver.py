"""An app's way to carry a tenant: a publish receiver that reads a context variable."""

import os
from contextlib import contextmanager
from contextvars import ContextVar

from celery.signals import before_task_publish

tenant = ContextVar("tenant", default=None)


def add_tenant(headers, **_):
    headers["org"] = tenant.get()


@contextmanager
def sending_for(name):
    token = tenant.set(name)
    before_task_publish.connect(add_tenant)
    try:
        yield
    finally:
        before_task_publish.disconnect(add_tenant)
        tenant.reset(token)


if "SITE_CONF" in os.environ:
    before_task_publish.connect(add_tenant)
