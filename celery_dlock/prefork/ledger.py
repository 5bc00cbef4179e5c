"""A file without a name, in which a prefork child shows its holds to the main process.

The child writes through a memory map, so a hold costs it no write. It also keeps the file
locked, and the kernel's release of that lock is the proof of its death.
"""

import ctypes
import fcntl
import mmap
import os
import struct
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from celery_dlock.compat import threads
from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.hold import Hold, Witness
from celery_dlock.prefork.subprocesses import Marker
from celery_dlock.stores import descriptors
from celery_dlock.stores.descriptors import Entrance

# The first slot is the header. In each of the others the child writes a record, and the main
# process writes a voucher.
_SLOT_SIZE = 512
_HEADER = struct.Struct("=qq")  # pid, session
_STATE = struct.Struct("=d???")  # deadline, is in use, is interruptible, is lost
_RECORD = struct.Struct(_STATE.format + "Q32s256p")  # the state, mark, owner, key
_VOUCHER = struct.Struct("=d32s")  # deadline, owner
_VOUCHER_OFFSET = _SLOT_SIZE - _VOUCHER.size
_FREE = bytes(_STATE.size)
_MFD_CLOEXEC = 1

_Slot = tuple[mmap.mmap, int]


class Entry(NamedTuple):
    offset: int
    key: str
    owner: str
    deadline: float
    """0 until the hold is granted, and once its release is on its way."""
    is_interruptible: bool
    is_lost: bool
    mark: int
    """Processes that were started during the hold have this mark, or a later one."""


class LedgerWriter(Witness):
    def __init__(self, supervisor: Entrance) -> None:
        self._supervisor = supervisor
        self._descriptor: int | None = None
        self._size = 0
        self._free: list[_Slot] = []
        self._slots: dict[Hold, _Slot] = {}
        self._marker = Marker()
        self._mutex = threads.mutex()

    def announce(self, hold: Hold) -> None:
        with self._mutex:
            if not self._free:
                self._make_room()
            pages, offset = self._slots[hold] = self._free.pop()
            names = hold.owner.encode(), hold.key.encode()
            _RECORD.pack_into(pages, offset, 0, True, False, False, self._marker.renew(), *names)

    def note(self, hold: Hold) -> None:
        with self._mutex:
            if slot := self._slots.get(hold):
                # Not `pack_into`, which clears the place first: the slot would look free.
                state = _STATE.pack(hold.deadline, True, hold.interrupt, hold.loss)
                slot[0][slot[1] : slot[1] + _STATE.size] = state

    def forget(self, hold: Hold) -> None:
        with self._mutex:
            if slot := self._slots.pop(hold, None):
                slot[0][slot[1] : slot[1] + _STATE.size] = _FREE
                self._free.append(slot)

    def vouches_until(self, hold: Hold) -> float:
        if not (slot := self._slots.get(hold)):
            return 0
        deadline, owner = _VOUCHER.unpack_from(slot[0], slot[1] + _VOUCHER_OFFSET)
        return float(deadline) if owner == hold.owner.encode() else 0

    def mark_of(self, hold: Hold) -> int:
        slot = self._slots.get(hold)
        return _entry(*slot).mark if slot else 0

    def _make_room(self) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            more = self._size or mmap.ALLOCATIONGRANULARITY
            start = self._size or _SLOT_SIZE
            os.pwrite(self._descriptor, bytes(self._size + more - start), start)
            # Earlier maps stay open: closing any descriptor of the file would drop its lock.
            pages = mmap.mmap(self._descriptor, more, offset=self._size)
        except OSError as error:
            raise StoreUnavailable(f"This child cannot be supervised: {error}.") from error
        self._free += [(pages, offset) for offset in range(start - self._size, more, _SLOT_SIZE)]
        self._size += more

    def _open(self) -> int:
        descriptor = _anonymous_file()
        with ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor)
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, _HEADER.pack(os.getpid(), os.getsid(0)))
            descriptors.send(self._supervisor, descriptor)
            on_failure.pop_all()
        return descriptor


class LedgerReader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.pid, self.session = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))

    def is_dead(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def entries(self) -> list[Entry]:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        offsets = range(_SLOT_SIZE, len(data) - _SLOT_SIZE + 1, _SLOT_SIZE)
        return [_entry(data, offset) for offset in offsets if not data.startswith(_FREE, offset)]

    def vouch(self, entry: Entry, deadline: float) -> None:
        """Tell the child, for when it can run Python again, how long we have kept its hold."""
        voucher = _VOUCHER.pack(deadline, entry.owner.encode())
        os.pwrite(self._descriptor, voucher, entry.offset + _VOUCHER_OFFSET)

    def close(self) -> None:
        os.close(self._descriptor)


def _entry(data: bytes | mmap.mmap, offset: int) -> Entry:
    deadline, _, is_interruptible, is_lost, mark, owner, key = _RECORD.unpack_from(data, offset)
    names = key.decode(errors="replace"), owner.decode(errors="replace")
    return Entry(offset, *names, deadline, is_interruptible, is_lost, mark)


def _anonymous_file() -> int:
    """In memory where the system allows it. Otherwise on disk, and deleted at once."""
    # From libc, because conda's builds of Python lack `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := int(create(b"dlock-ledger", _MFD_CLOEXEC))) >= 0:
        return descriptor
    folder = tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else "/tmp") as file:
        return os.dup(file.fileno())
