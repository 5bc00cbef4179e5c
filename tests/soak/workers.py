"""A soak's worker, with links of its own to the store that can be cut."""

import json
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from harness.processes import Process
from harness.proxy import Proxy

SLOTS = 4


class Worker(Process):
    def __init__(self, name, pool, folder, history, conf, group, broken):
        self.pool = pool
        self._stack = ExitStack()
        links = {m.port: self._stack.enter_context(Proxy(m.port)) for m in group.members}
        self.links = list(links.values())
        proxies = {port: link.port for port, link in links.items()}
        if group.url.startswith("zookeeper"):
            url = "zookeeper://" + ",".join(f"127.0.0.1:{port}" for port in proxies.values())
            conf, proxies = conf | {"dlock_url": url}, {}
        setup = {"name": name, "history": str(history), "conf": conf, "proxies": proxies}
        (folder / f"{name}.json").write_text(json.dumps(setup | {"broken": broken}))
        command = [sys.executable, "-m", "celery", "-A", "soak.app:app", "worker", "-n", name]
        command += ["-P", pool, "-c", SLOTS, "--without-mingle", "--without-gossip"]
        command += ["--without-heartbeat"]
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [*map(os.path.abspath, filter(None, given)), str(Path(__file__).parents[1])]
        env = {"SOAK": folder / f"{name}.json", "PYTHONPATH": os.pathsep.join(paths)}
        self._first_descriptors = {}
        super().__init__(name, command, folder, {"C_FORCE_ROOT": 1, "TMPDIR": folder, **env})

    def is_ready(self):
        return "soak: ready" in self.logs()

    def children(self):
        return psutil.Process(self.pid).children()

    def usage(self):
        """Memory in MiB, threads and descriptors: of the main process, and the most of a child."""
        children = []
        for child in self.children():
            with suppress(psutil.Error):
                memory, threads, descriptors = _usage(child)
                # A child that replaces a killed one inherits all that the main process has open.
                inherited = self._first_descriptors.setdefault(child.pid, descriptors)
                children.append([memory, threads, descriptors - inherited])
        usage = {f"{self.name} main": _usage(psutil.Process(self.pid))}
        if children:
            usage[f"{self.name} child"] = [max(column) for column in zip(*children, strict=True)]
        return usage

    def close(self):
        self.teardown()
        self._stack.close()


def _usage(process):
    return [process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()]
