"""A file in which a prefork child shows its holds to the main process.

The child writes through a memory map, so a hold costs it no system call. It also keeps the
file locked, and the kernel's release of that lock is the proof of its death.
"""

import fcntl
import json
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

from celery_dlock import native
from celery_dlock.locking.hold import Hold, Witness
from celery_dlock.locking.ids import new_id

SUFFIX = ".holds"
FREE, HELD, INTERRUPTIBLE = range(3)
_HEAD = struct.Struct("dB")
_SLOT = struct.Struct(_HEAD.format + "32s215p")
_STATE_OFFSET = 8


class Entry(NamedTuple):
    key: str
    owner: str
    deadline: float
    """0 until the hold is granted."""
    is_interruptible: bool


class LedgerWriter(Witness):
    def __init__(self, folder: Path) -> None:
        path = folder / f"{os.getpid()}-{new_id()}"
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        # Seen before it is locked, the file would look like a dead child's.
        self._path = path.rename(path.with_suffix(SUFFIX))
        self._size = 0
        self._free: list[tuple[mmap.mmap, int]] = []
        self._slots: dict[Hold, tuple[mmap.mmap, int]] = {}
        self._mutex = native.mutex()

    def announce(self, hold: Hold) -> None:
        record = _SLOT.pack(0, HELD, hold.owner.encode(), hold.key.encode())
        with self._mutex:
            pages, offset = self._slots[hold] = self._free.pop() if self._free else self._grow()
            pages[offset : offset + _SLOT.size] = record

    def note(self, hold: Hold) -> None:
        with self._mutex:
            if slot := self._slots.get(hold):
                pages, offset = slot
                head = _HEAD.pack(hold.deadline, INTERRUPTIBLE if hold.interrupt else HELD)
                pages[offset : offset + _HEAD.size] = head

    def forget(self, hold: Hold) -> None:
        with self._mutex:
            if slot := self._slots.pop(hold, None):
                slot[0][slot[1] + _STATE_OFFSET] = FREE
                self._free.append(slot)

    def _grow(self) -> tuple[mmap.mmap, int]:
        # Earlier maps stay open: closing any descriptor of the file would drop its lock.
        more = self._size or mmap.ALLOCATIONGRANULARITY
        os.pwrite(self._descriptor, bytes(more), self._size)
        pages = mmap.mmap(self._descriptor, more, offset=self._size)
        self._size += more
        self._free += [(pages, offset) for offset in range(_SLOT.size, more, _SLOT.size)]
        return pages, 0

    def vouches_until(self, hold: Hold) -> float:
        try:
            return float(json.loads(_kept(self._path).read_text()).get(hold.owner, 0))
        except FileNotFoundError:
            return 0


class LedgerReader:
    def __init__(self, path: Path) -> None:
        self.pid = int(path.name.partition("-")[0])
        self._path = path
        self._descriptor = os.open(path, os.O_RDWR)
        self._vouched: dict[str, float] = {}

    def is_dead(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def entries(self) -> list[Entry]:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        data = data[: len(data) - len(data) % _SLOT.size]
        return [
            Entry(key.decode(errors="replace"), owner.decode(), deadline, state == INTERRUPTIBLE)
            for deadline, state, owner, key in _SLOT.iter_unpack(data)
            if state != FREE
        ]

    def vouch(self, deadlines: dict[str, float]) -> None:
        """Tell the child, for when it can run Python again, how long we have kept its holds."""
        if deadlines and deadlines != self._vouched:
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps(deadlines))
            draft.rename(_kept(self._path))
            self._vouched = deadlines

    def remove(self) -> None:
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)
        _kept(self._path).unlink(missing_ok=True)


def _kept(ledger: Path) -> Path:
    return ledger.with_suffix(".kept")
