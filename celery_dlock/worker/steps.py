"""The bootsteps that start and stop all this with the worker."""

from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery, bootsteps

from celery_dlock.compat.brokers import survive_lost_redis
from celery_dlock.compat.check import check_private_names
from celery_dlock.compat.worker import forks
from celery_dlock.config.runtime import check_tasks, runtime_of
from celery_dlock.errors import AccessDenied, ConfigurationError, StoreUnavailable
from celery_dlock.execution.feature import FEATURES
from celery_dlock.leases.events import logger
from celery_dlock.leases.interrupt import accept_signals
from celery_dlock.prefork.supervisor import Supervisor
from celery_dlock.worker.driver import Driver

_drivers: WeakKeyDictionary[Celery, Driver] = WeakKeyDictionary()


class Locks(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks the set-up, and runs the driver and the supervisor."""

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        _refuse_eventlet(worker.pool_cls)
        check_tasks(worker.app)
        self._settings, self._leases = runtime_of(worker.app)
        check_private_names()
        self._supervisor: Supervisor | None = None
        try:
            self._weaknesses = self._leases.store.weaknesses()
        except AccessDenied:
            raise
        except StoreUnavailable as error:
            self._weaknesses = [f"The lock store could not be checked. {error}"]

    def include(self, worker: Any) -> bool:
        # First to start and last to stop, so that it outlasts the pool.
        worker.steps.insert(0, self)
        return True

    def start(self, worker: Any) -> None:
        store, prefix = self._leases.store, self._settings.prefix
        logger.info("Locks are in %s, prefix %r, lease %g s.", store.address, prefix, store.lease)
        for weakness in self._weaknesses:
            logger.warning("%s", weakness)
        self._leases.start()
        accept_signals()
        self._driver = _drivers[worker.app] = Driver(worker.consumer)
        if forks(worker.pool_cls):
            self._supervisor = Supervisor(worker.app, self._driver.pipe)
        worker.consumer.on_task_request = self._driver.on_request

    def stop(self, worker: Any) -> None:
        self._driver.close()
        _drivers.pop(worker.app, None)
        if self._supervisor:
            self._supervisor.close()

    terminate = stop


class LockedCalls(bootsteps.StartStopStep):  # type: ignore[misc]
    """Tells the driver and the features when the connection to the broker comes and goes."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _on_stop = ExitStack()

    def start(self, consumer: Any) -> None:
        survive_lost_redis(consumer)
        _drivers[consumer.app].connect()
        self._on_stop = ExitStack()
        for feature in FEATURES:
            feature.on_consumer_start(consumer, self._on_stop)

    def stop(self, consumer: Any) -> None:
        self._on_stop.close()
        if driver := _drivers.get(consumer.app):
            driver.disconnect(for_good=consumer.blueprint.state != bootsteps.RUN)

    shutdown = stop


def _refuse_eventlet(pool: type) -> None:
    # By name, because importing that pool needs eventlet.
    if any(base.__module__ == "celery.concurrency.eventlet" for base in pool.__mro__):
        raise ConfigurationError(
            "Locked tasks cannot run on the eventlet pool, where a body that has lost its lock "
            "cannot be stopped. Start the worker with --pool=gevent, threads or prefork."
        )
