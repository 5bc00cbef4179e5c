"""An append-only file of what bodies did, by the machine's monotonic clock. It uses no lock."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace


class Observer:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._path = self._folder / "observed.jsonl"

    def note(self, what, **fields):
        line = json.dumps({"what": what, "at": time.monotonic(), "pid": os.getpid(), **fields})
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)

    def seen(self, what=None, **fields):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        wanted = ({"what": what} if what else {}) | fields
        notes = (json.loads(line) for line in lines)
        return [SimpleNamespace(**note) for note in notes if wanted.items() <= note.items()]

    def most_at_once(self, **fields):
        running = most = 0
        for note in self.seen(**fields):
            running += {"start": 1, "end": -1}.get(note.what, 0)
            most = max(most, running)
        return most

    def open(self, gate):
        (self._folder / f"gate-{gate}").touch()

    def is_open(self, gate):
        return (self._folder / f"gate-{gate}").exists()
