"""Gives a prefork child a keeper that its main process can look after."""

import os
import sys
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any, NamedTuple

from billiard import common, current_process, reduction
from celery.app import app_or_default

from celery_dlock.config import runtime
from celery_dlock.config.settings import read_settings
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.interrupt import accept_signals
from celery_dlock.leases.manager import LeaseManager
from celery_dlock.prefork import starts, subprocesses
from celery_dlock.prefork.ledger import LedgerWriter
from celery_dlock.stores.base import Claim, Store
from celery_dlock.stores.descriptors import Entrance
from celery_dlock.stores.proxy import RelayedStore

ENDING_TAKES_AT_MOST = 1.0


class Inherited(NamedTuple):
    """A descriptor that reaches a child whether it is forked or spawned."""

    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.number),)


def _adopt(duplicate: Any) -> Inherited:
    number = duplicate.detach()
    os.set_inheritable(number, False)
    return Inherited(number)


class Invitation(NamedTuple):
    main_pid: int
    pipe: str
    pipe_writer: Inherited
    supervisor: Inherited
    relay: Inherited | None
    address: str


def _inheritance() -> dict[str, Any]:
    """billiard copies this into each process that it starts, and pickles it for a spawned one."""
    config: dict[str, Any] = current_process()._config
    return config


def invite(invitation: Invitation) -> None:
    """In the main process, before it starts its children."""
    _inheritance()[__name__] = invitation


def stop_inviting() -> None:
    _inheritance().pop(__name__, None)


def join() -> None:
    invitation: Invitation | None = _inheritance().get(__name__)
    # The solo pool announces its main process as a child.
    if not invitation or invitation.main_pid == os.getpid():
        return
    stop_inviting()
    starts.writers[invitation.pipe] = invitation.pipe_writer.number
    app = app_or_default()
    settings = read_settings(app)
    if invitation.relay:
        store: Store = RelayedStore(_entrance(invitation.relay), invitation.address, settings.lease)
    else:
        store = settings.open_store()
    leases = ChildLeaseManager(store, LedgerWriter(_entrance(invitation.supervisor)))
    runtime.install(app, runtime.Runtime(settings, leases))
    accept_signals()


def _entrance(inherited: Inherited) -> Entrance:
    return Entrance(fileno=inherited.number)


class ChildLeaseManager(LeaseManager):
    """A body that is cut short may leave processes at work, so they end before its hold does."""

    def __init__(self, store: Store, ledger: LedgerWriter) -> None:
        super().__init__(store, ledger)
        self._ledger = ledger

    def _end(self, hold: Hold, claims: Sequence[Claim], may_post: bool) -> None:
        if hold.was_interrupted or _is_exiting():
            has_ended = _end_processes(self._ledger.mark_of(hold))
            if not has_ended and not hold.lost:
                # The supervisor frees the key, once this child and those processes are gone.
                return
        super()._end(hold, claims, may_post)


def _is_exiting() -> bool:
    """A hard time limit or a terminate begins with SIGTERM, which a body may even catch."""
    return common._should_have_exited[0] or isinstance(sys.exc_info()[1], SystemExit)


def _end_processes(mark: int) -> bool:
    give_up = monotonic() + ENDING_TAKES_AT_MOST
    while not subprocesses.end_since(mark, os.getsid(0)):
        if monotonic() > give_up:
            return False
        sleep(0.005)
    return True
