"""Apps that Celery keeps apart on one Redis share no lock, claim or wake-up."""

from contextlib import ExitStack, closing

import pytest
from celery import Celery

from celery_dlock.settings import read_settings
from celery_dlock.stores.base import Claim, Place
from harness.store_suite import hear, is_refused, take


def by_database(url, number):
    return {"broker_url": url.replace("/0", f"/{number}")}


def by_key_prefix(url, number):
    return {"broker_url": url, "broker_transport_options": {"global_keyprefix": f"app{number}:"}}


def by_virtual_host(url, number):
    # The broker is only named: nothing connects to it.
    return {"broker_url": f"amqp://127.0.0.1:1/app{number}", "result_backend": url}


def by_backends_key_prefix(url, number):
    options = {"result_backend_transport_options": {"global_keyprefix": f"app{number}:"}}
    return by_virtual_host(url, 0) | options


@pytest.mark.parametrize(
    "apart", [by_database, by_key_prefix, by_virtual_host, by_backends_key_prefix]
)
def test_two_apps_on_one_redis_do_not_meet(redis_server, apart):
    with ExitStack() as stack:

        def store_of(number):
            app = stack.enter_context(Celery(set_as_current=False))
            app.conf.update(apart(redis_server.url, number))
            return stack.enter_context(closing(read_settings(app).open_store()))

        ours, colleagues, theirs = store_of(1), store_of(1), store_of(2)
        owner, _ = take(ours, claims=[Claim("tick", "v", 30)])
        assert is_refused(colleagues)
        assert not list(theirs.survey())
        other, _ = take(theirs, barriers=["tick"])

        # Channels span databases, but each process's inbox has a random name.
        for store, name in (ours, "ours"), (theirs, "theirs"):
            store.listen(name, 0)
            store.stand(Place("k", name, inbox=name))
        theirs.release("k", other)
        assert hear(theirs, "theirs") == "theirs"
        assert not ours.listen("ours", 0.1)
        assert ours.renew([("k", owner)]) == {owner: True}
