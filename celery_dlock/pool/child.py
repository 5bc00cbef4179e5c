"""Gives a prefork child a keeper that its main process can look after."""

import json
import os
from pathlib import Path

from celery.app import app_or_default

from celery_dlock import runtime
from celery_dlock.locking.interrupt import accept_signals
from celery_dlock.locking.keeper import Keeper
from celery_dlock.pool.ledger import LedgerWriter
from celery_dlock.settings import read_settings
from celery_dlock.stores.relay import RelayedStore

# The environment reaches children whether they are forked or spawned.
VARIABLE = "CELERY_DLOCK_SUPERVISOR"
RELAY = "store"


def invite(folder: Path, relayed_address: str | None) -> None:
    """In the main process, before it starts its children."""
    os.environ[VARIABLE] = json.dumps([os.getpid(), str(folder), relayed_address])


def join() -> None:
    pid, path, address = json.loads(os.environ.get(VARIABLE, "[0, null, null]"))
    if pid == os.getppid():
        app, folder = app_or_default(), Path(path)
        settings = read_settings(app)
        relayed = RelayedStore(folder / RELAY, address, settings.lease) if address else None
        keeper = Keeper(relayed or settings.open_store(), LedgerWriter(folder))
        runtime.install(app, runtime.Runtime(settings, keeper))
        accept_signals()
