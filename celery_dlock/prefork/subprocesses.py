"""Finds and kills the processes that a body started during a hold. This works on Linux only.

Before each hold, a child sets its RLIMIT_LOCKS to a new number, the *mark*. Linux has not enforced
that limit since 2.4, but passes it on through fork and exec. So the mark outlives the parent and
survives a cleared environment. A process group for each child would be simpler, but would cut
the child off from signals that are sent to the worker's group.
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
    """Gives out rising marks. Each child starts at a random number, far from the others."""

    def __init__(self) -> None:
        self._marks = count(secrets.randbelow(sys.maxsize // 2) + _MARKS_PER_CHILD)

    def renew(self) -> int:
        """Set a new mark for the processes that we start from now on. 0 if that is impossible."""
        if not _IS_LINUX:
            return 0
        mark = next(self._marks)
        try:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        except (OSError, ValueError):
            return 0
        return mark


def end_since(mark: int, session: int) -> bool:
    """Kill the processes in `session` that have this mark or a later one. True if none was left."""
    # Twice, because one scan misses a process whose parent forks and exits during it.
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
