"""The app that the tests' workers and beats run. A call's keywords say what its body does."""

import ctypes
import errno
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextvars import ContextVar
from datetime import datetime, timezone
from pathlib import Path

import billiard
import pydantic
from celery import Celery, Task, chord, group
from celery.exceptions import Reject
from celery.schedules import BaseSchedule
from celery.signals import after_task_publish, beat_init
from celery.worker import strategy
from celery.worker.request import Request

from celery_dlock import Lock, LockedTask, LockLost
from harness.observer import Observer

framework_context = ContextVar("framework_context", default=None)


class Order(pydantic.BaseModel):
    number: int


class Script:
    """The verbs of `work`, carried out in the order of its keywords."""

    def __init__(self, task, observer, key):
        self.task, self.observer, self.key = task, observer, key

    def tag(self, _):
        pass

    linger = on_retry_die = tag

    def gate(self, name):
        while not self.observer.is_open(name):
            time.sleep(0.01)

    then_gate = gate

    def sleep(self, seconds):
        time.sleep(seconds)

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def compute(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pass

    def ignore_sigterm(self, _):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.observer.note("deaf")

    def carry_on(self, _):
        """Works on in its handler, which is left alone for longer than prefork waits."""
        self.carry_on_after({"_show_life": None})

    def _show_life(self, _=None):
        while True:
            time.sleep(0.01)
            self.observer.note("alive", key=self.key)

    def swallow_errors(self, _):
        try:
            for _ in range(60):
                try:
                    self.observer.note("working")
                    self.gate("never")
                except Exception:
                    self.observer.note("swallowed")
        finally:
            time.sleep(0.4)
            self.observer.note("cleaned up")

    def log(self, pause):
        """With a pause, the handler yields to other greenlets, as one that uses a socket does."""
        logger = logging.getLogger("chatter")
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(handler := logging.FileHandler(os.devnull))
            if pause:
                handler.flush = lambda: time.sleep(pause)
        self.observer.note("logging", id=self.task.request.id)
        while True:
            logging.getLogger("chatter").warning("Still here.")

    def run_program(self, name):
        """A shell with no environment starts the program, so that is a grandchild."""
        subprocess.run(["/bin/sh", "-c", '"$@"; true', "sh", *_program(name)], env={})

    def leave_program(self, name):
        subprocess.Popen(_program(name))

    def detach_program(self, name):
        subprocess.Popen(_program(name), start_new_session=True)

    def carry_on_after(self, script):
        try:
            for verb, argument in script.items():
                getattr(self, verb)(argument)
        except LockLost:
            self._show_life()

    def empty_tmpdir(self, _):
        shutil.rmtree(os.environ["TMPDIR"])

    def until_lost(self, _):
        while not self.task.lock.lost:
            time.sleep(0.01)

    def check(self, _):
        self.task.lock.check()

    def fail(self, times):
        if self.task.request.retries < times:
            raise ValueError("as told")

    def retry(self, countdowns):
        if (retries := self.task.request.retries) < len(countdowns):
            raise self.task.retry(countdown=countdowns[retries])

    def requeue(self, _):
        if not self.task.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)

    def replace(self, script):
        self.task.replace(self.task.s(self.key, **script))

    def send(self, script):
        self.observer.note("sent", id=self.task.delay(self.key, **script).id)

    def send_plain(self, _):
        self.task.app.send_task("plain")
        self.observer.note("sending")

    def send_again(self, runs):
        if len(self.observer.seen("start")) < runs:
            self.task.delay(self.key, send_again=runs)

    def send_later(self, countdown):
        sent = self.task.apply_async([self.key], self.task.request.kwargs, countdown=countdown)
        self.observer.note("sent", id=sent.id, children=len(self.task.request.children))

    def note_header(self, name):
        self.observer.note("header", value=self.task.request.get(name))

    def call(self, arguments):
        self.task(arguments[0], **arguments[1])


def _program(name):
    """A command that notes its start, and then idles for a minute."""
    code = "import sys, time, observer; observer.Observer(sys.argv[1]).note(sys.argv[2])"
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); {code}; time.sleep(60)"
    return [sys.executable, "-S", "-c", code, os.environ["SITE"], name]


def _note(what, **fields):
    Observer(os.environ["SITE"]).note(what, **fields)


def wrapping_strategy(task, app, consumer, **options):
    default = strategy.default(task, app, consumer, **options)

    def handle(message, *args, **kwargs):
        _note("strategy", id=message.headers["id"])
        return default(message, *args, **kwargs)

    return handle


def direct_strategy(task, app, consumer, **_):
    """Hands requests to the pool by itself, so admission never sees them."""

    def handle(message, body, ack, reject, callbacks, **_):
        _note("strategy", id=message.headers["id"])
        request = Request(message, ack, consumer.hostname, app=app, task=task, on_reject=reject)
        request.execute_using_pool(consumer.pool)

    return handle


class ObservedRequest(Request):
    def on_accepted(self, pid, time_accepted):
        super().on_accepted(pid, time_accepted)
        _note("request", callback="on_accepted", id=self.id)

    def on_timeout(self, soft, timeout):
        super().on_timeout(soft, timeout)
        _note("request", callback="on_timeout", id=self.id)

    def on_retry(self, exc_info):
        super().on_retry(exc_info)
        _note("request", callback="on_retry", id=self.id)

    def on_failure(self, exc_info, *args, **kwargs):
        super().on_failure(exc_info, *args, **kwargs)
        _note("request", callback="on_failure", id=self.id)


def create_app(folder, conf):
    observer = Observer(folder)
    app = Celery("site", set_as_current=False)
    app.conf.update(conf)

    class Observed(LockedTask):
        def on_success(self, retval, task_id, args, kwargs):
            observer.note("on_success", id=task_id)
            if "linger" in kwargs:
                Script(self, observer, None).gate(kwargs["linger"])

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            observer.note("on_failure", id=task_id, error=type(exc).__name__)
            if "linger" in kwargs:
                Script(self, observer, None).gate(kwargs["linger"])

        def on_retry(self, exc, task_id, args, kwargs, einfo):
            if kwargs.get("on_retry_die") and not observer.seen("dying"):
                observer.note("dying")
                os.killpg(0, signal.SIGKILL)

    def perform(task, key, script):
        request = task.request
        who = {"key": str(key), "id": request.id, "tag": script.get("tag")}
        how = {"retries": request.retries, "worker": request.hostname}
        observer.note("start", token=task.lock.token, lock=task.lock.key, **who, **how)
        try:
            for verb, argument in script.items():
                getattr(Script(task, observer, key), verb)(argument)
        except LockLost:
            observer.note("lost", **who)
            raise
        finally:
            observer.note("end", **who)
        return task.lock.token

    def task(name, **options):
        return app.task(name=name, shared=False, **options)

    @task("work", base=Observed, bind=True)
    def work(self, key, **script):
        return perform(self, key, script)

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            framework_context.set("pushed")
            return self.run(*args, **kwargs)

    class Forgetful:
        def before_start(self, task_id, args, kwargs):
            pass

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            pass

    for name, bases in {
        "context_first": (InContext, LockedTask),
        "context_last": (LockedTask, InContext),
        "forgetful": (Forgetful, InContext, LockedTask),
    }.items():

        @task(name, base=type(name, bases, {}), bind=True)
        def mixed(self, key, **script):
            perform(self, key, script)
            return framework_context.get()

    @task("typed", base=LockedTask, bind=True, pydantic=True, autoretry_for=(Exception,))
    def typed(self, order: Order, region: str = "eu"):
        return perform(self, order.number, {"gate": "typed"})

    class ClassBased(LockedTask):
        name = "class_based"

        def run(self, key, **script):
            return perform(self, key, script)

    app.register_task(ClassBased())

    @task("plain")
    def plain(*previous, **script):
        observer.note("plain", tag=script.get("tag"), previous=previous)
        for verb, argument in script.items():
            getattr(Script(plain, observer, None), verb)(argument)
        return "plain"

    @task("with_lock")
    def with_lock(key, before=None, **script):
        observer.note("asking", key=key)
        if before:
            Script(with_lock, observer, key).gate(before)
        with Lock(key, app=app) as lock:
            observer.note("start", key=key, token=lock.token, tag=script.get("tag"), id=None)
            for verb, argument in script.items():
                getattr(Script(with_lock, observer, key), verb)(argument)
            observer.note("end", key=key)

    @task("under_lock")
    def under_lock(key):
        with Lock(key, app=app):
            return work(key)

    @task("start_chord")
    def start_chord(members):
        after = group(plain.si() for _ in range(members)) if members > 1 else plain.si()
        chord([work.si("k") | after], plain.si().on_error(chord_failed.s())).delay()

    @task("chord_failed")
    def chord_failed(request, exc, traceback):
        observer.note("chord_failed", error=repr(exc))

    @task("errback")
    def errback(request, exc, traceback):
        observer.note("errback", id=request.id, error=type(exc).__name__)

    return app


def __getattr__(name):
    if name != "app":
        raise AttributeError(name)
    conf = pickle.loads(Path(os.environ["SITE_CONF"]).read_bytes())
    globals()["app"] = app = create_app(os.environ["SITE"], conf)
    app.set_current()
    observer = Observer(os.environ["SITE"])
    after_task_publish.connect(lambda **_: observer.note("published"), weak=False)
    _bend_time(app)
    _break_plumbing(observer)
    beat_init.connect(lambda **_: observer.note("beat_init"), weak=False)
    return app


def _break_plumbing(observer):
    """BREAK names a function of `os`, which fails for our code while a gate is open."""
    if name := os.environ.get("BREAK"):
        working = getattr(os, name)

        def broken(*args):
            if "celery_dlock" in sys._getframe(1).f_globals["__name__"] and is_broken():
                observer.note("failed")
                raise OSError(errno.ENOMEM, "as told")
            return working(*args)

        def is_broken():
            in_main = billiard.current_process().name == "MainProcess"
            return observer.is_open("broken-in-main" if in_main else "broken-in-children")

        setattr(os, name, broken)


def _bend_time(app):
    if leap := os.environ.get("CLOCK_JUMPS_BY"):
        # Every other second, the wall clock is off by this much.
        true_time = time.time
        time.time = lambda: (now := true_time()) + int(leap) * (1 + int(now) % 2)
        time.time_ns = lambda: int(time.time() * 1e9)
    if path := os.environ.get("CLOCK_FILE"):
        # The schedulers' clock stands still, and leaps with the file's time.
        readings = [Path(path).stat().st_mtime]

        def now(_=None):
            return datetime.fromtimestamp(readings[-1], timezone.utc)

        def bend_entries(sender, **_):
            scheduler, tick = sender.scheduler, sender.scheduler.tick
            scheduler.Entry._default_now = scheduler.Entry.default_now = now
            # Read once a tick: a leap within one would put an entry in a future that never comes.
            scheduler.tick = lambda: readings.append(Path(path).stat().st_mtime) or tick()

        app.now = BaseSchedule.now = now
        beat_init.connect(bend_entries, weak=False)


if os.environ.get("SPAWN_CHILDREN"):
    # A spawned child only imports this module, and must find the tasks as it does in a real app.
    if "worker_pool_start_method" in (_conf := __getattr__("app").conf):
        _conf.worker_pool_start_method = "spawn"
    else:
        # Before Celery had that setting, this was the way.
        billiard.set_start_method("spawn", force=True)
        os.environ["FORKED_BY_MULTIPROCESSING"] = "1"
