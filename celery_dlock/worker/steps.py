"""The bootsteps that start and stop all this with the worker."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery, bootsteps, signals

from celery_dlock import internals
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import AccessDenied, ConfigurationError, StoreUnavailable
from celery_dlock.features import revocation as promises
from celery_dlock.features.unique.custody import Custody
from celery_dlock.leases.events import logger
from celery_dlock.leases.interrupt import accept_signals
from celery_dlock.prefork.supervisor import Supervisor
from celery_dlock.task import LockedTask, check_tasks
from celery_dlock.worker.admission import Gate

_gates: WeakKeyDictionary[Celery, Gate] = WeakKeyDictionary()


class Locks(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks the set-up, and runs the gate and the supervisor."""

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        _refuse_eventlet(worker.pool_cls)
        check_tasks(worker.app)
        self._settings, self._leases = runtime_of(worker.app)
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
        self._gate = _gates[worker.app] = Gate(worker.consumer)
        if internals.forks(worker.pool_cls):
            self._supervisor = Supervisor(worker.app, self._gate.pipe)
        worker.consumer.on_task_request = self._gate.admit
        _observe_discards()

    def stop(self, worker: Any) -> None:
        self._gate.close()
        _gates.pop(worker.app, None)
        if self._supervisor:
            self._supervisor.close()

    terminate = stop


class Admission(bootsteps.StartStopStep):  # type: ignore[misc]
    """Tells the gate when the broker's connection comes and goes."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _custody: Custody | None = None

    def start(self, consumer: Any) -> None:
        internals.survive_lost_redis(consumer)
        _gates[consumer.app].connect()
        self._custody = Custody(runtime_of(consumer.app).leases.store)
        signals.task_received.connect(self._custody.receive, sender=consumer, weak=False)

    def stop(self, consumer: Any) -> None:
        if self._custody:
            signals.task_received.disconnect(self._custody.receive, sender=consumer)
            self._custody.close()
        if gate := _gates.get(consumer.app):
            gate.disconnect(for_good=consumer.blueprint.state != bootsteps.RUN)

    shutdown = stop


def _refuse_eventlet(pool: type) -> None:
    # By name, because importing that pool needs eventlet.
    if any(base.__module__ == "celery.concurrency.eventlet" for base in pool.__mro__):
        raise ConfigurationError(
            "Locked tasks cannot run on the eventlet pool, where a body that has lost its lock "
            "cannot be stopped. Start the worker with --pool=gevent, threads or prefork."
        )


@cache
def _observe_discards() -> None:
    internals.on_revoke_command(partial(_off_the_loop, promises.revoke))
    signals.task_revoked.connect(_on_revoked, weak=False)
    signals.task_unknown.connect(_on_unknown, weak=False)


def _on_revoked(sender: Any, request: Any, **_: object) -> None:
    if isinstance(sender, LockedTask):
        _off_the_loop(promises.free, sender.app, [request.id])


def _on_unknown(sender: Any, id: str, **_: object) -> None:
    """In a deploy, a worker that does not have a new task yet discards its message."""
    _off_the_loop(promises.free, sender.app, [id])


def _off_the_loop(end_claims: Callable[..., None], app: Celery, task_ids: list[str]) -> None:
    if gate := _gates.get(app):
        gate.errands.submit(end_claims, app, task_ids)
