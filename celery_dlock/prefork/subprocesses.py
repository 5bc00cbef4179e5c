"""Finds and ends the processes that were started during a hold. Does so on Linux only.

Linux still keeps RLIMIT_LOCKS for each process, and passes it on through fork and exec, but has
not enforced it since 2.4. So it can carry a mark that outlives the parent and survives a cleared
environment. A process group for each child would cut it off from signals to the worker's group.
"""

import math
import os
import re
import resource
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

_IS_LINUX = sys.platform == "linux"
_RLIMIT_LOCKS = 10
_MARKS_PER_CHILD = math.isqrt(sys.maxsize)
_MARK = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)


class Marker:
    """Marks rise, from a start that is far from that of any other child."""

    def __init__(self) -> None:
        self._marks = count(secrets.randbelow(sys.maxsize // 2) + _MARKS_PER_CHILD)

    def renew(self) -> int:
        """A new mark for the processes that this one starts from now on, or 0 if there is none."""
        if not _IS_LINUX:
            return 0
        mark = next(self._marks)
        try:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        except (OSError, ValueError):
            return 0
        return mark


def end_since(mark: int, session: int) -> bool:
    """Kill those with this mark or a later one that are still in `session`. True if none was."""
    # Twice, because one look misses a process whose parent forks and exits during it.
    for _ in range(2 if mark else 0):
        if pids := list(_find(mark, session)):
            for pid in pids:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            return False
    return True


def _find(mark: int, session: int) -> Iterator[int]:
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    for pid in map(int, filter(str.isdigit, names)):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if pid != os.getpid() and os.getsid(pid) == session:
                found = _MARK.search(Path(f"/proc/{pid}/limits").read_bytes())
                if found and 0 <= int(found[1]) - mark < _MARKS_PER_CHILD and _runs(pid):
                    yield pid


def _runs(pid: int) -> bool:
    status = Path(f"/proc/{pid}/status").read_bytes()
    # A process is shown as a zombie as soon as its first thread has ended.
    return b"\nState:\tZ" not in status or b"\nThreads:\t1\n" not in status
