"""One file of JSON lines that all processes append to, timed by the machine's monotonic clock."""

import json
import os
import time


class History:
    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, what, at=None, **fields):
        note = {"what": what, "at": at or time.monotonic(), "pid": os.getpid(), **fields}
        # One write, so that neither a kill nor another process can split the line.
        os.write(self._descriptor, json.dumps(note).encode() + b"\n")

    def close(self):
        os.close(self._descriptor)


def read(path):
    with open(path) as lines:
        yield from map(json.loads, lines)
