"""Pins what celery_dlock/compat/ assumes of Celery and kombu, where that needs no broker."""

from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
from celery import Celery
from celery.bootsteps import CLOSE, RUN
from celery.concurrency import get_implementation
from celery.worker.loops import synloop
from kombu import Queue
from kombu.common import QoS

from celery_dlock import ConfigurationError
from celery_dlock.compat import brokers, check, tasks, worker


@pytest.mark.parametrize(
    ("kind", "product", "is_per_consumer", "is_static"),
    [
        ("classic", "RabbitMQ", False, False),
        ("quorum", "RabbitMQ", False, True),
        ("classic", "RabbitMQ", True, True),
        ("classic", "another", True, False),
    ],
)
def test_where_the_prefetch_count_is_static(kind, product, is_per_consumer, is_static):
    app = Celery(set_as_current=False)
    app.conf.task_queues = [Queue("q", queue_arguments={"x-queue-type": kind})]
    connection = SimpleNamespace(
        transport=app.connection_for_read("amqp://").transport,
        connection=SimpleNamespace(server_properties={"product": product}),
        qos_semantics_matches_spec=is_per_consumer,
    )
    assert brokers.has_static_prefetch(SimpleNamespace(app=app, connection=connection)) == is_static


def test_the_prefetch_count_can_be_widened_apart_from_celerys_own():
    counts = []
    qos = QoS(lambda prefetch_count: counts.append(prefetch_count), 4)
    qos.update()
    prefetch = brokers.Prefetch(qos, most=10)
    for call in range(11):
        prefetch.add(call)
    assert qos.prev != qos.value
    qos.update()
    qos.set(2)
    assert counts == [4, 14, 12]


def test_a_consumer_without_an_event_loop_sleeps_in_drain_events():
    timeouts = []
    connection = SimpleNamespace(drain_events=lambda timeout: timeouts.append(timeout))
    worker.wake_often(connection, lambda: not timeouts)
    consumer = mock.Mock(connection=connection, amqheartbeat=0, pool=None)
    blueprint = mock.Mock()
    type(blueprint).state = mock.PropertyMock(side_effect=[RUN, RUN, CLOSE])
    synloop(consumer, connection, mock.Mock(), blueprint, None, mock.Mock(), 0, None)
    assert timeouts == [0.05, 2]


def test_pools_are_told_apart():
    pools = {name: get_implementation(name) for name in ("prefork", "threads", "solo")}
    assert [name for name, pool in pools.items() if worker.forks(pool)] == ["prefork"]
    assert [name for name, pool in pools.items() if worker.is_solo(pool)] == ["solo"]


@pytest.mark.parametrize(
    ("need", "library"),
    [
        ("celery.app.base:Celery _tasks _gone", "celery"),
        ("celery.app.base:Gone _tasks", "celery"),
        ("kombu.gone anything", "kombu"),
    ],
)
def test_a_missing_private_name_is_blamed_on_its_library(monkeypatch, need, library):
    check.check_private_names()
    monkeypatch.setattr(tasks, "NEEDS", (need,))
    with pytest.raises(
        ConfigurationError, match=f"with {library} {version(library)}, which has no"
    ):
        check.check_private_names()
