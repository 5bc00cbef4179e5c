"""The ledger: an anonymous file in which a prefork child shows its holds to the supervisor.

The child writes through a memory map, which needs no system call. It also keeps the file locked.
The kernel drops that lock when the child dies, and that is how the supervisor learns of its death.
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
from celery_dlock.leases.hold import Hold, Ledger
from celery_dlock.prefork.subprocesses import Marker
from celery_dlock.stores import descriptors
from celery_dlock.stores.descriptors import Sender

# The first row is the header. Each other row is for one hold: the child fills in its start, and
# the supervisor writes the outcome of its own renewals at its end.
_ROW_SIZE = 512
_HEADER = struct.Struct("=qq")  # pid, session
_STATE = struct.Struct("=d???")  # deadline, is in use, is interruptible, is lost
_HOLD = struct.Struct(_STATE.format + "Q32s256p")  # the state, mark, owner, key
_RENEWAL = struct.Struct("=d32s")  # deadline, owner
_RENEWAL_OFFSET = _ROW_SIZE - _RENEWAL.size
_FREE = bytes(_STATE.size)
_MFD_CLOEXEC = 1


class Row(NamedTuple):
    offset: int
    key: str
    owner: str
    deadline: float
    """0 before the hold is granted, and after its release has been sent."""
    is_interruptible: bool
    is_lost: bool
    mark: int
    """Processes that were started during the hold have this mark, or a later one."""


class LedgerWriter(Ledger):
    def __init__(self, supervisor: Sender) -> None:
        self._supervisor = supervisor
        self._descriptor: int | None = None
        self._size = 0
        self._free: list[memoryview] = []
        self._rows: dict[Hold, memoryview] = {}
        self._marker = Marker()
        self._mutex = threads.mutex()

    def add(self, hold: Hold) -> None:
        with self._mutex:
            if not self._free:
                self._make_room()
            row = self._rows[hold] = self._free.pop()
            names = hold.owner.encode(), hold.key.encode()
            _HOLD.pack_into(row, 0, 0, True, False, False, self._marker.renew(), *names)

    def update(self, hold: Hold) -> None:
        with self._mutex:
            if row := self._rows.get(hold):
                # Not `pack_into`, which clears the bytes first, so that the row would look free.
                row[: _STATE.size] = _STATE.pack(hold.deadline, True, hold.interrupt, hold.loss)

    def remove(self, hold: Hold) -> None:
        with self._mutex:
            if row := self._rows.pop(hold, None):
                row[: _STATE.size] = _FREE
                self._free.append(row)

    def renewed_until(self, hold: Hold) -> float:
        if not (row := self._rows.get(hold)):
            return 0
        deadline, owner = _RENEWAL.unpack_from(row, _RENEWAL_OFFSET)
        return float(deadline) if owner == hold.owner.encode() else 0

    def mark_of(self, hold: Hold) -> int:
        return _read_row(row, 0).mark if (row := self._rows.get(hold)) else 0

    def _make_room(self) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            more = self._size or mmap.ALLOCATIONGRANULARITY
            start = self._size or _ROW_SIZE
            os.pwrite(self._descriptor, bytes(self._size + more - start), start)
            # Earlier maps stay open: closing any descriptor of the file would drop its lock.
            pages = memoryview(mmap.mmap(self._descriptor, more, offset=self._size))
        except OSError as error:
            raise StoreUnavailable(f"This child cannot be supervised: {error}.") from error
        self._free += [pages[at:][:_ROW_SIZE] for at in range(start - self._size, more, _ROW_SIZE)]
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

    def rows(self) -> list[Row]:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        offsets = range(_ROW_SIZE, len(data) - _ROW_SIZE + 1, _ROW_SIZE)
        return [_read_row(data, offset) for offset in offsets if not data.startswith(_FREE, offset)]

    def write_renewal(self, row: Row, deadline: float) -> None:
        """Tell the child that we have renewed a hold, in case its own threads could not run."""
        renewal = _RENEWAL.pack(deadline, row.owner.encode())
        os.pwrite(self._descriptor, renewal, row.offset + _RENEWAL_OFFSET)

    def close(self) -> None:
        os.close(self._descriptor)


def _read_row(data: bytes | memoryview, offset: int) -> Row:
    deadline, _, is_interruptible, is_lost, mark, owner, key = _HOLD.unpack_from(data, offset)
    names = key.decode(errors="replace"), owner.decode(errors="replace")
    return Row(offset, *names, deadline, is_interruptible, is_lost, mark)


def _anonymous_file() -> int:
    """In memory where the system allows it. Otherwise on disk, and deleted at once."""
    # Called through libc, because conda's builds of Python lack `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := int(create(b"dlock-ledger", _MFD_CLOEXEC))) >= 0:
        return descriptor
    folder = tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else "/tmp") as file:
        return os.dup(file.fileno())
