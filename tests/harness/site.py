"""One test's deployment: a broker, a store, workers and beats, as pytest-celery nodes."""

import gc
import pickle
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from celery.result import AsyncResult
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from celery_dlock import Lock, key_status
from celery_dlock.config import runtime
from harness.app import create_app
from harness.observer import Observer
from harness.processes import Process, python_path, until

LEASE = 2


class CeleryProcess(Process):
    def __init__(self, name, folder, arguments, ready_text, env=None):
        env = {"SITE": folder, "PYTHONPATH": python_path(Path(__file__).parents[1]), **(env or {})}
        command = [sys.executable, "-m", "celery", "-A", "harness.app:app", *arguments]
        super().__init__(name, command, folder, {"C_FORCE_ROOT": 1, "TMPDIR": folder, **env})
        self._ready_text = ready_text

    def is_ready(self):
        return self._ready_text in self.logs()


class Site(Observer):
    """Configure it, then start workers and send calls. `work` locks on its first argument."""

    def __init__(self, folder, broker, backend, store_url):
        super().__init__(folder)
        self.folder, self.broker, self.backend = folder, broker, backend
        self.processes = []
        self.setup = None
        name = uuid.uuid4().hex[:12]
        self.conf = {
            "broker_url": broker.url,
            "result_backend": backend.url,
            "task_default_queue": name,
            "control_exchange": name,
            "worker_lost_wait": 0.1,
            "dlock_url": store_url,
            "dlock_prefix": name,
            "dlock_lease": LEASE,
            "task_annotations": {},
        }
        self.options(on_contention="skip", lock_key="{key}")

    def options(self, task="work", **options):
        self.conf["task_annotations"].setdefault(task, {}).update(options)

    def configure(self, **settings):
        self.conf.update(settings)

    @cached_property
    def app(self):
        return create_app(self.folder, self.conf)

    @property
    def work(self):
        return self.app.tasks["work"]

    @property
    def store(self):
        return runtime.runtime_of(self.app).leases.store

    def celery(self, *arguments, ready_text="", env=None, **settings):
        """Launch a celery command, perhaps with settings of its own."""
        name = f"{arguments[0]}{len(self.processes)}"
        changes = Path(self.folder, f"{name}.pickle")
        changes.write_bytes(pickle.dumps(self.conf | settings))
        arguments = [str(argument).replace("%name", name) for argument in arguments]
        env = {"SITE_CONF": changes, **(env or {})}
        process = CeleryProcess(name, self.folder, arguments, ready_text, env)
        self.processes.append(process)
        return process.launch()

    def workers(self, count, pool="prefork", slots=2, arguments=(), env=None, **settings):
        command = ["worker", "-P", pool, "-c", slots, "-n", "%name@test", "-l", "INFO"]
        command += ["--without-mingle", "--without-gossip", "--without-heartbeat", *arguments]
        started = [
            self.celery(*command, ready_text=" ready.", env=env, **settings) for _ in range(count)
        ]
        self.setup = CeleryTestSetup(
            CeleryWorkerCluster(*(CeleryTestWorker(process, self.app) for process in started)),
            CeleryBrokerCluster(CeleryTestBroker(self.broker)),
            CeleryBackendCluster(CeleryTestBackend(self.backend)),
            self.app,
        )
        assert self.setup.worker_cluster.ready()
        return started

    def worker(self, *args, **kwargs):
        return self.workers(1, *args, **kwargs)[0]

    def shut_down(self, worker):
        """Begin a warm shutdown. Celery forgets a job whose acceptance it has not read by then."""
        assert self.app.control.ping([f"{worker.name}@test"], timeout=30)
        worker.signal("SIGTERM")

    def send(self, key="k", **script):
        return self.work.delay(key, **script)

    def hold(self, key="k", gate="go", **script):
        """Send a call that runs until its gate opens, and wait until it does run."""
        result = self.send(key, gate=gate, **script)
        self.started(result)
        return result

    @contextmanager
    def held_elsewhere(self, key="k"):
        """A Lock in another thread, so that what this one sends is no successor of it."""
        lock = Lock(key, app=self.app)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lock.acquire, timeout=30).result()
            try:
                yield lock
            finally:
                thread.submit(lock.release).result()

    def wait_for(self, what, count=1, timeout=30, **fields):
        def enough():
            return notes if len(notes := self.seen(what, **fields)) >= count else None

        return until(enough, timeout, f"{count} of {what} {fields}")[count - 1]

    def started(self, result, count=1):
        return self.wait_for("start", count, id=result.id)

    def status(self, key="k"):
        return key_status(key, app=self.app)

    def wait_for_waiters(self, length, key="k"):
        until(lambda: self.status(key).waiting == length, what=f"{length} wait for {key}")

    def wait_until_free(self, key="k"):
        until(lambda: not self.status(key).holders, what=f"{key} is free")

    def tags(self, **fields):
        return [note.tag for note in self.seen("start", **fields)]

    def logs(self):
        return "\n".join(f"--- {p.name}\n{p.log.read_text()}" for p in self.processes)

    def close(self):
        for process in self.processes:
            process.teardown()
        if "app" in vars(self):
            runtime.close(self.app)
            self._detach_results()
            if consumer := getattr(self.app.backend, "result_consumer", None):
                consumer.stop()
            self.app.close()

    def _detach_results(self):
        """A result that is collected later would try to unsubscribe at a server that is gone."""
        for result in gc.get_objects():
            # `isinstance` would evaluate every lazy proxy in the process.
            if issubclass(type(result), AsyncResult) and result.app is self.app:
                result.backend = None
