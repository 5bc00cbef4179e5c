import tempfile
from pathlib import Path

import celery
import pytest
from celery.result import AsyncResult
from hypothesis import HealthCheck, settings

from harness.proxy import Proxy
from harness.servers import RabbitMQ, Redis, ZooKeeper
from harness.site import Site

if celery.VERSION < (5, 7):
    # A result that is collected inside a pub/sub call unsubscribes there, and deadlocks redis-py 5.
    # Celery 5.7 defers that. Only the tests' own process is altered, and no worker.
    del AsyncResult.__del__
pytest.register_assert_rewrite("harness.store_suite")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(item, "callspec", None)
        if parameters and parameters.params.get("broker") == "rabbitmq":
            # RabbitMQ is slow to start, so one test process has them all.
            item.add_marker(pytest.mark.xdist_group("rabbitmq"))


@pytest.fixture
def folder():
    """Unlike `tmp_path`, short enough to hold Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="dl", ignore_cleanup_errors=True) as path:
        yield Path(path)


@pytest.fixture
def redis_server(folder):
    with Redis(folder) as server:
        yield server


@pytest.fixture(scope="session")
def zookeeper_server(tmp_path_factory):
    with ZooKeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq")) as server:
        yield server


@pytest.fixture
def store_server(request):
    """The server that has the locks: Redis, unless `on_both_stores` asks for ZooKeeper."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'redis')}_server")


@pytest.fixture
def app_redis(folder):
    with Redis(folder) as server:
        yield server


@pytest.fixture
def broker(request):
    name = getattr(request, "param", "redis")
    return request.getfixturevalue("app_redis" if name == "redis" else f"{name}_server")


@pytest.fixture
def site(folder, broker, app_redis, store_server):
    site = Site(folder, broker, app_redis, store_server.url)
    yield site
    site.close()
    print(site.logs())


@pytest.fixture
def proxy(store_server):
    with Proxy(store_server.port) as proxy:
        proxy.url = proxy.route(store_server.url)
        yield proxy
