"""Redis behind a load balancer, and at its limit of connections."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from celery_dlock import Lock, StoreUnavailable
from celery_dlock.stores import idle, open_store
from harness.certificates import Certificates
from harness.clusters import SentinelGroup
from harness.processes import until
from harness.proxy import Proxy
from harness.servers import Redis
from harness.store_suite import take

LEASE = 6


def deadline_of(server, key="k"):
    (name,) = server.client.keys(f"*:lock:{key}")
    (hold,) = (value for field, value in server.client.hgetall(name).items() if field[0] == "h")
    return int(hold.split()[0])


def wait_for_renewals(server, count=1):
    for _ in range(count):
        before = deadline_of(server)
        until(lambda before=before: deadline_of(server) > before, LEASE, "the hold is renewed")


def outlast(seconds):
    threading.Event().wait(seconds)


def test_a_hold_outlasts_refusals_that_end_in_silence(site, proxy, redis_server):
    site.worker("threads", dlock_url=proxy.url, dlock_lease=LEASE)
    holder = site.hold(check=True)
    wait_for_renewals(redis_server)
    proxy.cut()
    outlast(LEASE / 3)
    proxy.mute_new()
    arrival = site.send("other")
    outlast(LEASE / 10)
    proxy.heal()
    assert arrival.get(30)
    wait_for_renewals(redis_server, 2)
    site.open("go")
    assert holder.get(30)


def test_nothing_fails_when_idle_connections_are_dropped_in_silence(site, proxy, redis_server):
    site.configure(dlock_url=proxy.url, dlock_lease=LEASE)
    with Lock("k", app=site.app):
        proxy.mute()
        with Lock("other", app=site.app):
            wait_for_renewals(redis_server)


def test_connections_ask_for_keepalive_probes(redis_server):
    with closing(open_store(redis_server.url, {}, "p", LEASE)) as store:
        connection = store._client.on(store._space(""), lambda server: server.subscribe("c"))
        assert connection._sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        connection.disconnect()


@contextmanager
def no_more_clients(server):
    """As if other programs took each connection that is given up."""
    server.client.config_set("maxclients", 1)
    yield
    assert server.client.info("stats")["rejected_connections"]


@contextmanager
def plain(folder):
    with Redis(folder) as server:
        yield server, server.url, {}


@contextmanager
def tls(folder):
    certificates = Certificates(folder)
    with certificates.redis(folder) as server:
        yield server, f"rediss://127.0.0.1:{server.tls_port}", {"ssl_ca_certs": certificates.ca}


@contextmanager
def sentinel(folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        yield group.primary, group.url, group.options


@pytest.mark.parametrize("deployment", [plain, tls, sentinel])
def test_at_maxclients_busy_threads_share_the_connection_with_a_holder(site, folder, deployment):
    done = threading.Event()

    def lock_often(key):
        while True:
            with Lock(key, app=site.app):
                if done.is_set():
                    return

    with deployment(folder) as (server, url, options), ThreadPoolExecutor(8) as threads:
        site.configure(dlock_url=url, dlock_options=options, dlock_lease=LEASE)
        with Lock("k", app=site.app), no_more_clients(server):
            others = [threads.submit(lock_often, f"other{number}") for number in range(8)]
            try:
                wait_for_renewals(server, 3)
            finally:
                done.set()
            for other in others:
                other.result()


def test_at_maxclients_a_waiter_does_not_take_the_holders_connection(site, redis_server):
    site.configure(dlock_lease=LEASE)

    def wait_for_key():
        with Lock("k", app=site.app):
            pass

    with ThreadPoolExecutor(1) as thread:
        with Lock("k", app=site.app):
            redis_server.client.config_set("maxclients", 1)
            waiter = thread.submit(wait_for_key)
            wait_for_renewals(redis_server, 3)
        waiter.result(30)


def test_at_maxclients_a_process_without_a_connection_is_told_so(redis_server):
    store = open_store(redis_server.url, {}, "p", LEASE)
    with closing(store), no_more_clients(redis_server), pytest.raises(StoreUnavailable):
        take(store)


def connected(server):
    return server.client.info("clients")["connected_clients"] - 1


def test_idle_connections_are_closed_after_a_burst(site, redis_server, monkeypatch):
    monkeypatch.setattr(idle, "TRIM_AFTER", 0.5)

    def lock_once(key):
        with Lock(str(key), app=site.app):
            pass

    with Proxy(redis_server.port) as link, ThreadPoolExecutor(20) as threads:
        site.configure(dlock_url=link.route(redis_server.url), dlock_lease=LEASE)
        link.stall()
        burst = threads.map(lock_once, range(20))
        until(lambda: connected(redis_server) >= 20)
        link.heal()
        list(burst)
        until(lambda: connected(redis_server) == 1, 10)


GREEN_BURST = """
from gevent import monkey; monkey.patch_all()
import gevent, redis, sys
from celery_dlock.stores import idle, open_store

idle.TRIM_AFTER = 0.5
store, observer = open_store(sys.argv[1], {}, "p", 30), redis.from_url(sys.argv[1])
gevent.joinall([gevent.spawn(store.ticket) for _ in range(20)], raise_error=True)
assert observer.info()["total_connections_received"] > 20
while observer.info()["connected_clients"] > 2:
    gevent.sleep(0.05)
"""


def test_greenlets_connections_are_closed_though_no_lock_follows_the_burst(redis_server):
    subprocess.run([sys.executable, "-c", GREEN_BURST, redis_server.url], check=True, timeout=30)
