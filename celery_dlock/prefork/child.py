"""Sets up a new prefork child, so that the supervisor in the main process can see its holds."""

import os
import sys
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any, NamedTuple

from billiard import reduction
from celery.app import app_or_default

from celery_dlock.compat.worker import inherited_by_children, was_told_to_exit
from celery_dlock.config import runtime
from celery_dlock.config.settings import read_settings
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.interrupt import accept_signals
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.prefork import starts, subprocesses
from celery_dlock.prefork.ledger import LedgerWriter
from celery_dlock.stores.base import Claim, Store
from celery_dlock.stores.descriptors import Sender
from celery_dlock.stores.proxy import ProxyClient

KILL_TIMEOUT = 1.0
"""How many seconds we wait for killed processes to be gone."""
SETUP = __name__
"""The name under which a child inherits its `Setup`."""


class Inherited(NamedTuple):
    """A file descriptor that reaches a child whether it is forked or spawned."""

    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.number),)


def _adopt(duplicate: Any) -> Inherited:
    number = duplicate.detach()
    os.set_inheritable(number, False)
    return Inherited(number)


class Setup(NamedTuple):
    """What the main process passes on to each child."""

    main_pid: int
    pipe: str
    pipe_writer: Inherited
    supervisor: Inherited
    proxy: Inherited | None
    address: str


def join() -> None:
    """In a new child: install a lease manager that writes a ledger."""
    setup: Setup | None = inherited_by_children().get(SETUP)
    # The solo pool sends `worker_process_init` in the main process too.
    if not setup or setup.main_pid == os.getpid():
        return
    del inherited_by_children()[SETUP]
    starts.writers[setup.pipe] = setup.pipe_writer.number
    app = app_or_default()
    settings = read_settings(app)
    store: Store
    if setup.proxy:
        store = ProxyClient(Sender(fileno=setup.proxy.number), setup.address, settings.lease)
    else:
        store = settings.open_store()
    leases = ChildLeaseManager(store, LedgerWriter(Sender(fileno=setup.supervisor.number)))
    runtime.install(app, runtime.Runtime(settings, leases))
    accept_signals()


class ChildLeaseManager(LeaseManager):
    """Kills the subprocesses of an interrupted body, before its key can pass to someone else."""

    _ledger: LedgerWriter

    def _end(self, hold: Hold, claims: Sequence[Claim], may_post: bool) -> None:
        # A body may have caught the SystemExit that SIGTERM raised in it, so we ask billiard too.
        if hold.was_interrupted or was_told_to_exit() or isinstance(sys.exc_info()[1], SystemExit):
            has_ended = _end_processes(self._ledger.mark_of(hold))
            if not has_ended and not hold.lost:
                # The supervisor frees the key, once this child and those processes are gone.
                return
        super()._end(hold, claims, may_post)


def _end_processes(mark: int) -> bool:
    give_up = monotonic() + KILL_TIMEOUT
    while not subprocesses.end_since(mark, os.getsid(0)):
        if monotonic() > give_up:
            return False
        sleep(0.005)
    return True
