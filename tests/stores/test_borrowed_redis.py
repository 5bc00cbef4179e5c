"""Locks go where Celery's own connection goes, and apps that it keeps apart share none."""

from contextlib import ExitStack, closing, contextmanager

import pytest
import redis
from celery import Celery

from celery_dlock import ConfigurationError, Lock, TaskSkipped
from celery_dlock.config.settings import read_settings
from celery_dlock.stores.base import ABSENT, Claim, QueueEntry
from harness.clusters import SentinelGroup
from harness.processes import free_port
from harness.servers import Redis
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
        assert not list(theirs.scan())
        other, _ = take(theirs, conditions={"tick": ABSENT})

        # Channels span databases, but each process's inbox has a random name.
        for store, name in (ours, "ours"), (theirs, "theirs"):
            store.listen(name, 0)
            store.enqueue(QueueEntry("k", name, inbox=name))
        theirs.release("k", other)
        assert hear(theirs, "theirs") == "theirs"
        assert not ours.listen("ours", 0.1)
        assert ours.renew([("k", owner)]) == {owner: True}


@contextmanager
def store_and_app(**conf):
    with Celery(set_as_current=False) as app:
        app.conf.update(conf)
        with closing(read_settings(app).open_store()) as store:
            yield store, app


def celerys_own_client(app):
    if app.conf.result_backend:
        return app.backend.client
    return app.connection_for_write().default_channel.client


HOST, PASSWORD = "127.0.0.1", "a;b"
LOGIN = ":a%3Bb@"
SPELLINGS = {
    "broker_port": {"broker_url": f"redis://{LOGIN}{HOST}/1", "broker_port": "{port}"},
    "broker_vhost": {"broker_url": "redis://{at}", "broker_vhost": "3"},
    "broker_password": {"broker_url": f"redis://{HOST}:{{port}}", "broker_password": PASSWORD},
    "heartbeat": {"broker_url": "redis://{at}/2?heartbeat=5"},
    "broker_use_ssl": {"broker_url": "redis://{at}/2", "broker_use_ssl": True},
    "failover": {"broker_url": f"redis://{{at}}/2;redis://{HOST}:1/3"},
    "socket": {"broker_url": f"redis+socket://{LOGIN}{{socket}}", "broker_vhost": "4"},
    "socket_query": {"broker_url": f"redis+socket://{LOGIN}{{socket}}?virtual_host=5"},
    "semicolon": {"result_backend": f"redis://:{PASSWORD}@{HOST}:{{port}}/2"},
    "redis_db": {"result_backend": "redis://{at}", "redis_db": 3},
    "backend_query": {"result_backend": "redis://{at}/1?db=2"},
    "backend_socket": {"result_backend": f"redis+socket://{LOGIN}{{socket}}?virtual_host=5"},
    "redis_host": {
        "result_backend": "redis:///6",
        "redis_host": HOST,
        "redis_port": "{port}",
        "redis_password": PASSWORD,
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_locks_go_to_the_server_and_database_that_celery_uses(folder, spelling):
    socket = folder / "redis.sock"
    with Redis(folder, "--requirepass", PASSWORD, "--unixsocket", socket) as server:
        parts = {"at": f"{LOGIN}{HOST}:{server.port}", "port": server.port, "socket": socket}
        conf = {
            name: value.format(**parts) if isinstance(value, str) else value
            for name, value in SPELLINGS[spelling].items()
        }
        with store_and_app(**conf) as (store, app):
            assert f":{server.port}/" in store.address or str(socket) in store.address
            take(store)
            assert celerys_own_client(app).exists("dlock:lock:k")


@pytest.mark.parametrize("setting", ["broker_url", "result_backend", "dlock_url"])
def test_ssl_false_does_not_turn_tls_on(redis_server, setting):
    with store_and_app(**{setting: f"{redis_server.url}?ssl=false"}) as (store, _):
        assert store.ticket()


def test_a_sentinel_is_borrowed_with_its_database(folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        urls = [f"sentinel://{HOST}:{free_port()}", group.url]
        for conf in (
            {"broker_url": urls, "broker_vhost": "2", "broker_transport_options": group.options},
            {
                "result_backend": "/2;".join(urls),
                "result_backend_transport_options": group.options,
            },
        ):
            with (
                store_and_app(**conf) as (store, _),
                redis.Redis(HOST, group.primary.port, 2) as db,
            ):
                take(store)
                assert db.delete("dlock:lock:k")


def test_dlock_options_choose_a_database_only_if_the_broker_names_none():
    for path, database in ("", 3), ("/0", 0):
        conf = {"broker_url": f"redis://{HOST}:1{path}", "dlock_options": {"db": 3}}
        with store_and_app(**conf) as (store, _):
            assert store.address == f"redis://{HOST}:1/{database}"


@pytest.mark.parametrize("apart", [by_key_prefix, by_virtual_host, by_backends_key_prefix])
@pytest.mark.parametrize("prefix", [None, "shop"])
def test_naming_the_borrowed_redis_is_refused_until_the_prefix_is_kept(redis_server, apart, prefix):
    conf = apart(redis_server.url, 1) | {"dlock_prefix": prefix}
    with store_and_app(**conf) as (before, app):
        take(before)
        kept = read_settings(app).prefix
    conf["dlock_url"] = redis_server.url.replace(HOST, "localhost")
    with store_and_app(**conf) as (after, _):
        for use in after.weaknesses, lambda: take(after):
            with pytest.raises(ConfigurationError, match=f"Set dlock_prefix = '{kept}'"):
                use()
    with store_and_app(**conf | {"dlock_prefix": kept}) as (after, _):
        assert is_refused(after)


@pytest.mark.parametrize("apart", [by_key_prefix, by_virtual_host])
def test_an_app_that_has_always_named_its_redis_keeps_the_bare_prefix(redis_server, apart):
    redis_server.client.acl_setuser(
        "only", enabled=True, nopass=True, keys=["dlock:*"], commands=["+@all"]
    )
    for key, url in enumerate([redis_server.url, redis_server.url.replace("//", "//only:x@")]):
        with store_and_app(**apart(redis_server.url, 1), dlock_url=url) as (store, _):
            take(store, str(key))
        assert redis_server.client.exists(f"dlock:lock:{key}")


def test_an_app_that_left_the_borrowed_prefix_long_ago_is_not_refused(redis_server):
    conf = by_key_prefix(redis_server.url, 1)
    with store_and_app(**conf) as (before, _):
        token = take(before)[1]
    redis_server.client.set("dlock:token", token + 86400 * 10**6)
    with store_and_app(**conf, dlock_url=redis_server.url) as (after, _):
        take(after)


def test_a_worker_that_would_leave_the_borrowed_prefix_does_not_start(site):
    site.configure(dlock_url=None, broker_transport_options={"global_keyprefix": "shop:"})
    kept, named = f"shop:{site.conf['dlock_prefix']}", {"dlock_url": site.broker.url}
    with Lock("k", app=site.app):
        refused = site.celery("worker", "-P", "solo", **named)
        assert refused.wait(30)
        assert f"Set dlock_prefix = '{kept}'" in refused.logs()
    site.worker(**named, dlock_prefix=kept)
    with site.held_elsewhere(), pytest.raises(TaskSkipped):
        site.send().get(30)
