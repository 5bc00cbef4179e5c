"""Runs commands as a user would: in a folder of their own, with none of the tests' set-up."""

import json
import shlex
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from harness.processes import Process, python_path, until

ROOT = Path(__file__).parents[2]


class Terminal(ExitStack):
    """Ends whatever it has started when it is left."""

    def __init__(self, folder, python=sys.executable, **env):
        super().__init__()
        self.folder, self.python = folder, python
        self.env = {"C_FORCE_ROOT": 1, "TMPDIR": folder, "PYTHONUTF8": 1, **env}
        self.env |= {"PYTHONUNBUFFERED": 1, "PYTEST_ADDOPTS": ""}
        if python == sys.executable:
            self.env["PYTHONPATH"] = python_path(env.get("PYTHONPATH"))
        self._numbers = count()

    def launch(self, line):
        program, *arguments = shlex.split(line)
        start = [self.python] if program == "python" else [self.python, "-m", program]
        name = f"{program}{next(self._numbers)}"
        process = Process(name, [*start, *arguments], self.folder, self.env).launch()
        self.callback(lambda: print(f"$ {line}\n{process.logs()}"))
        self.callback(process.teardown)
        return process

    def run(self, line):
        process = self.launch(line)
        assert process.wait(150) == 0, process.logs()
        return process.logs()

    def workers(self, app, number=1, slots=2):
        line = f"celery -A {app} worker -c {slots} -l INFO --without-mingle --without-gossip"
        started = [self.launch(f"{line} -n w{index}@test") for index in range(number)]
        for worker in started:
            wait_for_log(worker, " ready.")
        return started


def wait_for_log(process, text, times=1):
    def is_there():
        has_ended, logs = process.status != "running", process.logs()
        assert not has_ended or logs.count(text) >= times, logs
        return logs.count(text) >= times

    until(is_there, 90, f"{process.name} says {text!r}")


def fetch(port, path, method="GET"):
    """The status and the JSON that a loopback server answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method)
    try:
        response = opener.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        is_json = "json" in response.headers.get("Content-Type", "")
        return response.status, json.load(response) if is_json else None
