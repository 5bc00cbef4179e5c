"""In a prefork worker's main process: looks after the holds of its children."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

from celery import Celery

from celery_dlock import runtime
from celery_dlock.locking.events import logger
from celery_dlock.locking.hold import Hold, Witness
from celery_dlock.locking.keeper import KILL_AFTER, LOOK_EVERY
from celery_dlock.pool import child
from celery_dlock.pool.ledger import SUFFIX, Entry, LedgerReader
from celery_dlock.stores.relay import Relay


class Supervisor:
    """Renews what a child cannot, frees what a dead child held, and kills one that has lost."""

    def __init__(self, app: Celery, folder: Path) -> None:
        self._keeper = runtime.runtime_of(app).keeper
        self._folder = folder
        self._ledgers: dict[str, LedgerReader] = {}
        self._kill_at: dict[str, float] = {}
        self._closed = threading.Event()
        store = self._keeper.store
        self._relay = Relay(folder / child.RELAY, lambda: store) if store.tied_to_process else None
        child.invite(folder, store.address if self._relay else None)
        self._thread = threading.Thread(target=self._watch, name="dlock-supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After the pool has stopped. A child that is left would run on with nobody renewing."""
        self._closed.set()
        self._thread.join()
        give_up = monotonic() + 1
        while self._inspect() and monotonic() < give_up:
            for ledger in self._ledgers.values():
                if ledger.entries():
                    _kill(ledger)
        os.environ.pop(child.VARIABLE, None)
        if self._relay:
            self._relay.close()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._keeper.store.lease * LOOK_EVERY, 0.1)):
            try:
                self._inspect()
            except Exception:
                logger.exception("The lock supervisor failed, and carries on.")

    def _inspect(self) -> bool:
        """True if a living child holds anything."""
        for name in os.listdir(self._folder):
            if name.endswith(SUFFIX) and name not in self._ledgers:
                self._ledgers[name] = LedgerReader(self._folder / name)
        wards: dict[str, Hold] = {}
        kill_at: dict[str, float] = {}
        for name, ledger in list(self._ledgers.items()):
            if ledger.is_dead():
                for entry in ledger.entries():
                    self._keeper.release_later(_hold(entry))
                self._ledgers.pop(name).remove()
            else:
                self._look_after(ledger, wards, kill_at)
        self._keeper.wards, self._kill_at = wards, kill_at
        return bool(wards)

    def _look_after(
        self, ledger: LedgerReader, wards: dict[str, Hold], kill_at: dict[str, float]
    ) -> None:
        vouched = {}
        for entry in ledger.entries():
            if not entry.deadline:
                continue
            ward = self._keeper.wards.get(entry.owner)
            # A slot that is read while it is rewritten can pair an owner with another key.
            wards[entry.owner] = ward = ward if ward and ward.key == entry.key else _hold(entry)
            if ward.deadline:
                vouched[entry.owner] = ward.deadline
            now = monotonic()
            if entry.is_interruptible and now > max(entry.deadline, ward.deadline):
                grace = self._keeper.store.lease * KILL_AFTER
                kill_at[entry.owner] = self._kill_at.get(entry.owner, now + grace)
                if now >= kill_at[entry.owner]:
                    logger.error("Killing child %d: it lost %r and runs on.", ledger.pid, entry.key)
                    _kill(ledger)
        ledger.vouch(vouched)


class _ChildHold(Hold):
    @property
    def wants_renewal(self) -> bool:
        return not self.loss


def _hold(entry: Entry) -> Hold:
    return _ChildHold(entry.key, entry.owner, "", "", Witness())


def _kill(ledger: LedgerReader) -> None:
    with suppress(ProcessLookupError):
        os.kill(ledger.pid, signal.SIGKILL)
