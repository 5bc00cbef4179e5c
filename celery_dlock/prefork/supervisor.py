"""In a prefork worker's main process: looks after the holds of its children."""

import os
import signal
import socket
import threading
from contextlib import suppress
from time import monotonic, sleep

from celery import Celery

from celery_dlock.config import runtime
from celery_dlock.leases.events import logger
from celery_dlock.leases.hold import Hold, Witness
from celery_dlock.leases.manager import KILL_AFTER, LOOK_EVERY, RENEW_EVERY
from celery_dlock.prefork import child, starts, subprocesses
from celery_dlock.prefork.child import Inherited, Invitation
from celery_dlock.prefork.ledger import Entry, LedgerReader
from celery_dlock.stores import descriptors
from celery_dlock.stores.proxy import Relay

# A share of the lease.
RENEW_UNSEEN_FOR = 2 * RENEW_EVERY


class Ward(Hold):
    """A child's hold. It is renewed only while the supervisor keeps seeing that it is needed."""

    needed_until = 0.0
    kill_at = 0.0

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.key, entry.owner, "", "", Witness())

    @property
    def wants_renewal(self) -> bool:
        return not self.loss and monotonic() < self.needed_until


class Supervisor:
    """Renews what a child cannot, frees what a dead child held, and kills one that has lost."""

    def __init__(self, app: Celery, pipe: str) -> None:
        self._leases = runtime.runtime_of(app).leases
        self._children: dict[LedgerReader, dict[str, Ward]] = {}
        self._closed = threading.Event()
        self._entrance, receiver = descriptors.channel()
        self._arrivals = socket.socket(fileno=receiver)
        self._arrivals.setblocking(False)
        store = self._leases.store
        self._relay = Relay(lambda: store) if store.tied_to_process else None
        relay = Inherited(self._relay.entrance.fileno()) if self._relay else None
        writer, entrance = Inherited(starts.writers[pipe]), Inherited(self._entrance.fileno())
        child.invite(Invitation(os.getpid(), pipe, writer, entrance, relay, store.address))
        self._thread = threading.Thread(target=self._watch, name="dlock-supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After the pool has stopped. A child that is left would run on with nobody renewing."""
        child.stop_inviting()
        self._closed.set()
        self._thread.join()
        give_up = monotonic() + child.ENDING_TAKES_AT_MOST
        with suppress(OSError):
            while self._inspect() and monotonic() < give_up:
                for ledger, wards in self._children.items():
                    if wards:
                        _kill(ledger)
                sleep(0.005)
        for ledger in self._children:
            ledger.close()
        self._entrance.close()
        self._arrivals.close()
        if self._relay:
            self._relay.close()

    def _watch(self) -> None:
        was_failing = False
        while not self._closed.wait(min(self._leases.store.lease * LOOK_EVERY, 0.1)):
            try:
                self._inspect()
                was_failing = False
            except Exception:
                if not was_failing:
                    logger.exception("The lock supervisor failed, and carries on.")
                was_failing = True

    def _inspect(self) -> bool:
        """True if a child, or a process that it has left, still holds anything."""
        self._receive_ledgers()
        for ledger, wards in list(self._children.items()):
            # In this order, so that a dead child's entries are its last.
            is_dead, entries = ledger.is_dead(), ledger.entries()
            if is_dead and _end_processes(ledger, entries):
                for entry in entries:
                    self._leases.release_later(Ward(entry))
                del self._children[ledger]
                ledger.close()
            else:
                self._children[ledger] = {
                    entry.owner: self._look_after(ledger, entry, wards.get(entry.owner))
                    for entry in entries
                    if entry.deadline
                }
        everyone = self._children.values()
        self._leases.wards = {owner: ward for wards in everyone for owner, ward in wards.items()}
        return bool(self._leases.wards)

    def _receive_ledgers(self) -> None:
        with suppress(BlockingIOError):
            while True:
                if (descriptor := descriptors.receive(self._arrivals)) is None:
                    logger.error("Too many open files: a child's holds will only lapse.")
                else:
                    self._children[LedgerReader(descriptor)] = {}

    def _look_after(self, ledger: LedgerReader, entry: Entry, ward: Ward | None) -> Ward:
        # A slot that is read while it is rewritten can pair an owner with another key.
        ward = ward if ward and ward.key == entry.key else Ward(entry)
        now, lease = monotonic(), self._leases.store.lease
        if ward.deadline:
            ledger.vouch(entry, ward.deadline)
        is_lost = entry.is_lost or now > max(entry.deadline, ward.deadline)
        ward.needed_until = 0 if is_lost else now + lease * RENEW_UNSEEN_FOR
        if not is_lost or not entry.is_interruptible:
            ward.kill_at = 0
        elif not ward.kill_at:
            ward.kill_at = now + lease * KILL_AFTER
        elif now >= ward.kill_at and _kill(ledger):
            logger.error("Killing child %d: it lost %r and runs on.", ledger.pid, entry.key)
            subprocesses.end_since(entry.mark, ledger.session)
        return ward


def _end_processes(ledger: LedgerReader, entries: list[Entry]) -> bool:
    """True once none is left of the processes that a dead child started during its holds."""
    first_mark = min((entry.mark for entry in entries if entry.deadline), default=0)
    return subprocesses.end_since(first_mark, ledger.session)


def _kill(ledger: LedgerReader) -> bool:
    # The id of a dead child may be another process's by now.
    if is_alive := not ledger.is_dead():
        with suppress(ProcessLookupError):
            os.kill(ledger.pid, signal.SIGKILL)
    return is_alive
