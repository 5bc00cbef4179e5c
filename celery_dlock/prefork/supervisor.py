"""Runs in a prefork worker's main process, and reads the ledgers of its children."""

import os
import signal
import socket
from contextlib import suppress
from time import monotonic, sleep

from celery import Celery

from celery_dlock.compat import threads
from celery_dlock.compat.worker import inherited_by_children
from celery_dlock.config import runtime
from celery_dlock.leases.events import logger
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.manager import CHECK_EVERY, KILL_AFTER, RENEW_EVERY
from celery_dlock.prefork import starts, subprocesses
from celery_dlock.prefork.child import KILL_TIMEOUT, SETUP, Inherited, Setup
from celery_dlock.prefork.ledger import LedgerReader, Row
from celery_dlock.stores import descriptors
from celery_dlock.stores.proxy import ProxyServer

# If the supervisor stops reading a ledger, renewals end after this fraction of the lease.
RENEW_UNSEEN_FOR = 2 * RENEW_EVERY


class ChildHold(Hold):
    """A child's hold, which the main process renews for as long as the ledger shows it."""

    needed_until = 0.0
    kill_at = 0.0

    @property
    def wants_renewal(self) -> bool:
        return not self.loss and monotonic() < self.needed_until


class Supervisor:
    """Renews children's holds, releases a dead child's, and kills a child that ignores a loss."""

    def __init__(self, app: Celery, pipe: str) -> None:
        self._leases = runtime.runtime_of(app).leases
        self._children: dict[LedgerReader, dict[str, ChildHold]] = {}
        self._sender, receiver = descriptors.channel()
        self._receiver = socket.socket(fileno=receiver)
        self._receiver.setblocking(False)
        store = self._leases.store
        self._proxy = ProxyServer(lambda: store) if store.tied_to_process else None
        proxy = Inherited(self._proxy.sender.fileno()) if self._proxy else None
        writer, sender = Inherited(starts.writers[pipe]), Inherited(self._sender.fileno())
        setup = Setup(os.getpid(), pipe, writer, sender, proxy, store.address)
        inherited_by_children()[SETUP] = setup
        self._job = threads.Job(
            "supervisor", self.check_children, lambda: min(store.lease * CHECK_EVERY, 0.1)
        )
        self._job.start()

    def close(self) -> None:
        """Once the pool has stopped: kill children that still hold a key, as renewals will end."""
        inherited_by_children().pop(SETUP, None)
        self._job.stop(wait=True)
        give_up = monotonic() + KILL_TIMEOUT
        with suppress(OSError):
            while self.check_children() and monotonic() < give_up:
                for ledger, holds in self._children.items():
                    if holds:
                        _kill(ledger)
                sleep(0.005)
        for ledger in self._children:
            ledger.close()
        self._sender.close()
        self._receiver.close()
        if self._proxy:
            self._proxy.close()

    def check_children(self) -> bool:
        """One round. True if a child, or a subprocess of a dead one, still keeps a key held."""
        self._receive_ledgers()
        for ledger, holds in list(self._children.items()):
            # In this order, because a child could write more rows between the read and its death.
            is_dead, rows = ledger.is_dead(), ledger.rows()
            first_mark = min((row.mark for row in rows if row.deadline), default=0)
            # A dead child's holds end once no process that it started during them is left.
            if is_dead and subprocesses.end_since(first_mark, ledger.session):
                for row in rows:
                    self._leases.release_later(ChildHold(row.key, row.owner))
                del self._children[ledger]
                ledger.close()
            else:
                self._children[ledger] = {
                    row.owner: self._check_hold(ledger, row, holds.get(row.owner))
                    for row in rows
                    if row.deadline
                }
        children = self._children.values()
        self._leases.child_holds = {h.owner: h for holds in children for h in holds.values()}
        return bool(self._leases.child_holds)

    def _receive_ledgers(self) -> None:
        with suppress(BlockingIOError):
            while True:
                if (descriptor := descriptors.receive(self._receiver)) is None:
                    logger.error("Too many open files: if a child dies, its holds must expire.")
                else:
                    self._children[LedgerReader(descriptor)] = {}

    def _check_hold(self, ledger: LedgerReader, row: Row, hold: ChildHold | None) -> ChildHold:
        # A row that we read while the child rewrote it can pair an owner with the wrong key.
        hold = hold if hold and hold.key == row.key else ChildHold(row.key, row.owner)
        now, lease = monotonic(), self._leases.store.lease
        if hold.deadline:
            ledger.write_renewal(row, hold.deadline)
        is_lost = row.is_lost or now > max(row.deadline, hold.deadline)
        hold.needed_until = 0 if is_lost else now + lease * RENEW_UNSEEN_FOR
        if not is_lost or not row.is_interruptible:
            hold.kill_at = 0
        elif not hold.kill_at:
            hold.kill_at = now + lease * KILL_AFTER
        elif now >= hold.kill_at and _kill(ledger):
            logger.error("Killing child %d: it lost %r and runs on.", ledger.pid, row.key)
            subprocesses.end_since(row.mark, ledger.session)
        return hold


def _kill(ledger: LedgerReader) -> bool:
    # A dead child's pid may belong to another process by now.
    if is_alive := not ledger.is_dead():
        with suppress(ProcessLookupError):
            os.kill(ledger.pid, signal.SIGKILL)
    return is_alive
