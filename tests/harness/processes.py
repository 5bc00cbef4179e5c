"""Local processes, with enough of a container's interface to back pytest-celery's nodes."""

import fcntl
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_reservations = []


def until(condition, timeout=30, what=None):
    """Wait for a true value and return it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {timeout} s, still not: {what or condition}"
        time.sleep(0.01)
    return value


def python_path(*first):
    """For a process that must import the same celery_dlock as this one: a checkout, or a wheel."""
    source = Path(find_spec("celery_dlock").origin).parents[1]
    checkout = source if (source / "pyproject.toml").exists() else None
    paths = [*first, checkout, os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(path) for path in paths if path)


def free_port(offsets=(0,)):
    """A port below the ephemeral range, which no other test process will be given.

    Nor will it be given those at these offsets from it.
    """
    if not _reservations:
        path = Path(tempfile.gettempdir(), f"celery-dlock-ports-{os.getuid()}")
        _reservations.extend([os.open(path, os.O_RDWR | os.O_CREAT), set()])
    descriptor, ours = _reservations
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000 - max(offsets))
        ports = {port + offset for offset in offsets}
        with suppress(OSError):
            for each in ports:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, each)
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", each))
            if not ports & ours:
                ours |= ports
                return port


def ask(port, question=b""):
    """What a loopback server answers, or None if it does not."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as connection:
        connection.sendall(question)
        return connection.recv(65536) if question else b"open"
    return None


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, name, command, folder, env=None):
        self.id = self.name = name
        self.command = [str(part) for part in command]
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {**os.environ, **{k: str(v) for k, v in (env or {}).items()}}
        self.log = self.folder / f"{name}.log"
        self.popen = None

    def launch(self):
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.popen = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return self

    def start(self):
        self.launch().ready()
        return self

    def ready(self):
        def is_up():
            assert self.status == "running", f"{self.name} ended:\n{self.logs()}"
            return self.is_ready()

        return until(is_up, 90, f"{self.name} is ready")

    def is_ready(self):
        return True

    @property
    def pid(self):
        return self.popen.pid

    @property
    def status(self):
        return "running" if self.popen and self.popen.poll() is None else "exited"

    def logs(self):
        """The output since the latest launch."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def kill(self, signal="SIGKILL"):
        """Signal the process and all its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, _number(signal))
        if signal == "SIGKILL":
            self.popen.wait()

    def signal(self, name):
        """Signal the main process alone."""
        self.popen.send_signal(_number(name))

    def wait(self, timeout=30):
        return self.popen.wait(timeout)

    def reload(self):
        self.popen.poll()

    def restart(self, timeout=None):
        self.teardown()
        self.start()

    def teardown(self):
        if self.popen and self.popen.returncode is None:
            self.kill()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.teardown()
            raise

    def __exit__(self, *_):
        self.teardown()


def _number(name):
    return signal.Signals[name]
