"""LockLost reaches every body, and leaves its process as sound as it found it."""

import gc
import importlib
import logging
import os
import queue
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from select import select
from types import SimpleNamespace

import pytest
from celery import Celery, Task

from celery_dlock import Lock, LockedTask, LockLost
from celery_dlock.config import runtime
from celery_dlock.leases import interrupt, safe_points
from celery_dlock.leases.hold import Hold
from harness.marks import on_pools
from harness.processes import until


def remove_hold(store, key):
    (holder,) = store.read(key).holders
    store.release(key, holder.owner)


@pytest.mark.parametrize(
    ("pool", "keys", "pause"),
    [
        ("threads", "abcd", 0),
        ("prefork", "abcd", 0),
        ("solo", "a", 0),
        ("gevent", "a", 0),
        ("gevent", "abcd", 0.001),
    ],
)
def test_bodies_that_log_in_a_loop_all_get_lock_lost(site, pool, keys, pause):
    worker = site.worker(pool, slots=4, dlock_lease=8)
    for _ in range(2):
        calls = [site.hold(key, log=pause) for key in keys]
        site.open("go")
        for key, call in zip(keys, calls, strict=True):
            site.wait_for("logging", id=call.id)
            remove_hold(site.store, key)
        for call in calls:
            with pytest.raises(LockLost, match="no longer in the store"):
                call.get(20)
        (site.folder / "gate-go").unlink()
    assert "Logging error" not in worker.logs()
    site.shut_down(worker)
    assert worker.wait() == 0


@on_pools("threads", "gevent", "solo", "prefork")
def test_a_body_that_swallows_lock_lost_gets_it_again_and_may_clean_up(site, pool):
    site.worker(pool, dlock_lease=16)
    call = site.send(swallow_errors=True)
    site.wait_for("working")
    remove_hold(site.store, "k")
    with pytest.raises(LockLost):
        call.get(20)
    assert 1 <= len(site.seen("swallowed")) < 10
    assert site.seen("cleaned up")


@contextmanager
def losing(when=lambda: True):
    """Interrupts as the watchdog does, but more often. Yields a function that runs a body."""
    hold = Hold("k", "owner")
    hold.deadline = float("inf")
    started, done = threading.Event(), threading.Event()

    def watch():
        started.wait()
        while not done.wait(0.02 if hold.loss else 0.002):
            if (stop := hold.interrupt) and (hold.loss or when()):
                hold.loss = "as told"
                stop()

    def run(body):
        return interrupt.run_interruptibly(hold, lambda: started.set() or body(), (), {})

    watchdog = threading.Thread(target=watch)
    watchdog.start()
    try:
        yield run
    finally:
        done.set()
        started.set()
        watchdog.join()


def in_thread(function):
    """A daemon, so that a body that hangs fails its test and no more."""
    future = Future()

    def target():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    return future


def assert_interrupted(body, when=lambda: True):
    with losing(when) as run:
        assert isinstance(in_thread(lambda: run(body)).exception(20), LockLost)


@pytest.fixture
def eager_switches():
    """A thread is then found at any instruction, not only where it waits."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def with_block(lock):
    while True:
        with lock:
            abs(1)


def try_finally(lock):
    while True:
        lock.acquire()
        try:
            abs(1)
        finally:
            abs(1)
            lock.release()


def empty_loop(lock):
    with lock:
        while True:
            pass


def early_exits(lock):
    for number in range(10**12):
        with lock:
            try:
                if number % 2:
                    continue
                [1 / number for number in range(2)]
            except ZeroDivisionError:
                pass


def swallowing(lock):
    with lock:
        while True:
            try:  # noqa: SIM105
                abs(1)
            except Exception:
                pass


def suppressing(lock):
    with lock:
        while True:
            with suppress(Exception):
                abs(1)


@pytest.mark.parametrize(
    "shape", [with_block, try_finally, empty_loop, early_exits, swallowing, suppressing]
)
def test_a_loop_ends_and_leaves_its_mutex_free(shape, eager_switches):
    lock = threading.Lock()
    for _ in range(25):
        assert_interrupted(lambda: shape(lock))
        assert not lock.locked()


def test_logging_queues_and_events_stay_usable(eager_switches):
    items, event, logger = queue.Queue(), threading.Event(), logging.Logger("busy")

    def use_all():
        logger.warning("a line")
        logging.getLogger("busy")
        items.put(1)
        items.get()
        event.set()
        return event.wait()

    def body():
        while True:
            use_all()

    with open(os.devnull, "w") as nowhere:
        logger.addHandler(logging.StreamHandler(nowhere))
        for _ in range(100):
            assert_interrupted(body)
            assert in_thread(use_all).result(20)


def test_an_import_is_finished_first(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.5)\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)

    def body():
        importlib.import_module("slow_to_import")
        until(lambda: False)

    assert_interrupted(body, when=lambda: "slow_to_import" in sys.modules)
    assert sys.modules.pop("slow_to_import").WHOLE


def test_code_after_a_handler_is_interrupted_and_the_handler_is_not():
    steps = []

    def body():
        try:
            steps.append("try")
            while True:
                time.sleep(0.001)
        except LockLost:
            for number in range(5):
                time.sleep(0.1)
                steps.append(number)
        until(lambda: False, 5)

    assert_interrupted(body, when=lambda: steps)
    assert steps == ["try", 0, 1, 2, 3, 4]


@pytest.mark.parametrize("error", [KeyError, LockLost])
def test_a_handler_that_never_ends_is_interrupted_after_its_grace(error, monkeypatch):
    monkeypatch.setattr(safe_points, "CLEANUP_GRACE_AFTER_LOCK_LOST", 0.3)
    reached = []

    def body():
        try:
            reached.append(LockLost)
            until(lambda: error is KeyError)
            raise KeyError
        except error:
            reached.append(KeyError)
            until(lambda: False)

    assert_interrupted(body, when=lambda: error in reached)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: time.sleep(30),
        lambda: threading.Event().wait(30),
        lambda: queue.Queue().get(timeout=30),
        lambda: Future().result(30),
        lambda: threading.Semaphore(0).acquire(timeout=30),
    ],
    ids=["sleep", "event", "queue", "future", "semaphore"],
)
def test_a_wait_in_the_main_thread_is_ended(wait):
    interrupt.accept_signals()
    with losing() as run, pytest.raises(LockLost):
        run(wait)


def test_a_log_handler_that_hangs_is_interrupted_and_stays_usable():
    interrupt.accept_signals()
    logger, (ours, unread) = logging.Logger("stuck"), socket.socketpair()
    logger.addHandler(handler := logging.StreamHandler(SimpleNamespace(write=ours.sendall)))
    handler.format, handler.terminator = lambda record: bytes(10**7), b""
    ours.settimeout(20)
    errors = []
    handler.handleError = lambda record: errors.append(sys.exc_info()[0])

    def body():
        logger.warning("more than the socket takes")
        until(lambda: False)

    def has_written():
        return select([unread], [], [], 0)[0]

    with ours, unread, losing(has_written) as run, pytest.raises(LockLost):
        run(body)
    assert errors == [LockLost]
    assert in_thread(handler.flush).result(20) is None


def test_the_tracer_of_a_debugger_is_put_back():
    def tracer(frame, event, argument):
        return None

    def traced(run):
        sys.settrace(tracer)
        with pytest.raises(LockLost):
            run(lambda: until(lambda: False))
        return sys.gettrace(), sys.getprofile()

    with losing() as run:
        assert in_thread(lambda: traced(run)).result(20) == (tracer, None)


@pytest.fixture
def app(redis_server):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(dlock_url=redis_server.url, dlock_lease=2)
    with closing(app):
        yield app
        runtime.close(app)


def test_a_nested_lock_is_never_left_taken(app, eager_switches):
    def body():
        while True:
            with Lock("inner", app=app):
                abs(1)

    leases = runtime.runtime_of(app).leases
    for _ in range(100):
        assert_interrupted(body)
        assert not leases.store.read("inner").holders


@pytest.mark.parametrize("base", [Task, LockedTask])
def test_a_send_leaves_the_pool_of_producers_whole(app, base, redis_server, eager_switches):
    app.conf.update(broker_url=redis_server.url, broker_pool_limit=1)

    @app.task(base=base, shared=False)
    def task():
        pass

    def body():
        while True:
            task.delay()

    for _ in range(50):
        assert_interrupted(body)
        assert in_thread(task.delay).result(20)


def test_a_wait_for_a_nested_lock_is_ended_and_leaves_the_queue(app):
    interrupt.accept_signals()
    store = runtime.runtime_of(app).leases.store
    assert in_thread(Lock("inner", app=app).acquire).result(20)
    with losing(lambda: store.read("inner").queue) as run, pytest.raises(LockLost):
        run(lambda: Lock("inner", app=app).acquire(timeout=20))
    until(lambda: not store.read("inner").queue)


@pytest.mark.parametrize("on_lock_lost", ["interrupt", "continue"])
def test_a_nested_task_is_interrupted_for_its_caller_and_frees_its_key(app, on_lock_lost):
    @app.task(base=LockedTask, on_lock_lost=on_lock_lost, shared=False)
    def inner():
        keys.append(inner.lock.key)
        until(lambda: False)

    keys = []
    assert_interrupted(inner, when=lambda: keys)
    assert not runtime.runtime_of(app).leases.store.read(keys[0]).holders


@contextmanager
def transaction(steps):
    yield
    steps.append("committed")


def ends_with_a_call(wait, steps):
    with transaction(steps), suppress(KeyError):
        wait()


def ends_with_an_assignment(wait, steps):
    with transaction(steps):
        if wait:
            answer = wait()
        else:
            return None
    return answer


def ends_with_a_return(wait, steps):
    with transaction(steps):
        return wait()


def is_decorated(wait, steps):
    @transaction(steps)
    def work():
        wait()

    work()


@pytest.mark.parametrize(
    "shape", [ends_with_a_call, ends_with_an_assignment, ends_with_a_return, is_decorated]
)
def test_a_transaction_whose_last_statement_outlasts_the_lock_is_not_committed(shape):
    steps = []
    assert_interrupted(lambda: shape(lambda: wait_past_the_loss(steps), steps), lambda: steps)
    assert steps == ["waiting"]


def wait_past_the_loss(steps):
    """On one line, so that the watchdog finds no next line here."""
    return steps.append("waiting") or time.sleep(1)


def test_an_app_that_is_installed_like_a_library_is_stopped_at_its_next_line(monkeypatch):
    monkeypatch.setattr(safe_points, "_library_folders", lambda: (os.path.dirname(__file__),))
    steps = []

    def body():
        wait_past_the_loss(steps)
        steps.append("charged")

    assert_interrupted(body, when=lambda: steps)
    assert steps == ["waiting"]


def test_no_garbage_is_collected_while_the_stacks_of_threads_are_read(monkeypatch):
    """Python 3.11 before 3.11.10 deadlocks if it collects a `threading.local` then."""
    read, could_collect = sys._current_frames, []
    monkeypatch.setattr(
        sys, "_current_frames", lambda: could_collect.append(gc.isenabled()) or read()
    )
    assert_interrupted(lambda: until(lambda: False))
    assert set(could_collect) == {False}
    assert gc.isenabled()
