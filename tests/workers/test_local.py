"""`Lock`, direct calls, `apply()` and eager mode."""

import contextvars
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock import (
    Lock,
    LockedTask,
    LockError,
    LockLost,
    LockTimeout,
    TaskSkipped,
)
from celery_dlock.config import runtime
from celery_dlock.leases.waiter import Waiter
from harness.app import create_app
from harness.marks import on_both_stores
from harness.processes import until
from harness.site import LEASE


@on_both_stores
def test_ten_threads_that_share_a_lock_all_get_it_one_at_a_time(site):
    lock = Lock("k", app=site.app)

    def contend(_):
        for _ in range(5):
            with lock:
                site.note("start", token=lock.token)
                site.note("end")

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(contend, range(10)))
    tokens = [note.token for note in site.seen("start")]
    assert (len(tokens), site.most_at_once()) == (50, 1)
    assert tokens == sorted(set(tokens))
    until(lambda: not list(site.store.scan()))


@on_both_stores
def test_acquire_gives_up_as_told_and_leaves_the_wait_queue(site):
    lock = Lock("k", app=site.app)
    with site.held_elsewhere():
        assert not lock.acquire(blocking=False)
        assert not lock.acquire(timeout=0.2)
        with pytest.raises(LockError, match="has not acquired"):
            lock.release()
        site.wait_for_waiters(0)
    assert lock.acquire(timeout=30)
    lock.release()


@on_both_stores
def test_a_limit_admits_that_many_threads(site):
    inside = threading.Barrier(3)

    def contend(_):
        with Lock("k", app=site.app, limit=3):
            site.note("start")
            inside.wait(30)
            site.note("end")

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(contend, range(9)))
    assert site.most_at_once() == 3


def test_a_waiter_that_joins_twice_leaves_no_ghost(site):
    queue, turns = runtime.runtime_of(site.app).leases.wait_queue, []
    with site.held_elsewhere():
        first = Waiter("k", 1, lambda: turns.append("first"))
        queue.join(first)
        site.wait_for_waiters(1)
        queue.join(first)
        queue.leave(first)
        queue.join(Waiter("k", 1, lambda: turns.append("second")))
    assert until(lambda: turns) == ["second"]


def test_tasks_and_locks_reenter_what_their_thread_holds(site):
    with Lock("k", app=site.app) as outer:
        with Lock("k", app=site.app) as inner:
            assert site.work("k", call=["k", {}]) == inner.token == outer.token
        assert site.work.apply(["k"]).get() == outer.token
        assert len(site.status().holders) == 1
    assert not site.status().holders


def test_two_copies_of_an_app_share_their_holds(site):
    twin = create_app(site.folder, site.conf)
    with Lock("k", app=site.app) as lock:
        assert twin.tasks["work"]("k") == lock.token
    runtime.close(twin)


def try_lock(app):
    sys.exit(10 + Lock("k", app=app).acquire(blocking=False))


@on_both_stores
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_neither_a_fork_nor_a_copied_context_inherits_a_hold(site):
    def in_child():
        child = multiprocessing.get_context("fork").Process(target=try_lock, args=[site.app])
        child.start()
        child.join(30)
        return child.exitcode - 10

    with Lock("k", app=site.app), ThreadPoolExecutor(1) as thread:
        assert not in_child()
        other = Lock("k", app=site.app)
        assert not thread.submit(contextvars.copy_context().run, other.acquire, False).result()
    assert in_child()


@on_both_stores
def test_a_lock_that_was_lost_says_so(site):
    with pytest.raises(LockLost), Lock("k", app=site.app) as lock:
        site.store.release("k", site.store.read("k").holders[0].owner)
        until(lambda: lock.lost)
    with lock:
        assert not lock.lost


@on_both_stores
def test_a_thousand_holds_share_one_lease_manager(site):
    locks = [Lock(str(number), app=site.app) for number in range(1000)]
    locks[0].acquire()
    threads = set(threading.enumerate())
    assert all(lock.acquire() for lock in locks[1:])
    with site.held_elsewhere():
        until(lambda: site.status().holders[0].age > LEASE)
    assert set(threading.enumerate()) <= threads
    for lock in locks:
        lock.release()


@on_both_stores
def test_greenlets_exclude_each_other_and_leave_nothing_at_exit(site, store_server):
    program = f"""
import gevent.monkey; gevent.monkey.patch_all()
import celery, celery_dlock, time
app = celery.Celery(); app.conf.dlock_url = {store_server.url!r}
app.conf.dlock_prefix = {site.conf["dlock_prefix"]!r}
def contend():
    with celery_dlock.Lock("k"):
        print("(", end=""); time.sleep(0.01); print(")", end="")
gevent.joinall([gevent.spawn(contend) for _ in range(5)], raise_error=True)
celery_dlock.Lock("k").acquire()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("()" * 5, "")
    assert not site.status().holders


@pytest.mark.parametrize("eager", [False, True])
def test_a_local_skip_reaches_the_caller_and_no_hook(site, eager):
    site.configure(task_always_eager=eager)
    site.options(autoretry_for=(Exception,))
    with site.held_elsewhere():
        result = site.send() if eager else site.work.apply(["k"])
        assert result.state == "REVOKED"
        for call in result.get, lambda: site.work("k"), lambda: site.work.apply(["k"], throw=True):
            with pytest.raises(TaskSkipped, match="held by a Lock"):
                call()
    assert not site.seen()


@pytest.mark.parametrize("policy", ["retry", "wait"])
def test_a_local_call_blocks_until_its_turn_or_its_timeout(site, policy):
    site.options(on_contention=policy)
    site.options("class_based", on_contention=policy, lock_key="{key}", lock_wait_timeout=0.1)
    with ThreadPoolExecutor(1) as thread:
        with site.held_elsewhere():
            with pytest.raises(LockTimeout):
                site.app.tasks["class_based"].apply(["k"]).get()
            site.wait_for_waiters(0)
            call = thread.submit(site.work, "k")
            site.wait_for_waiters(1)
            assert not site.seen()
        assert call.result(30)


def test_an_eager_call_holds_through_its_hooks_and_its_retries(site):
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(site.work.apply, ["k"], {"retry": [0], "linger": "go"})
        site.wait_for("on_success")
        assert site.status().holders
        site.open("go")
        assert call.result(30).get()
    assert not list(site.store.scan())


def test_a_locked_errback_runs(site):
    @site.app.task(base=LockedTask, shared=False)
    def on_error(request, exc, traceback):
        site.note("errback", id=request.id)

    failed = site.work.apply(["k"], {"fail": 1}, link_error=on_error.s())
    assert [note.id for note in site.seen("errback")] == [failed.id]


FORK = """
import os, sys
from celery import Celery
from celery_dlock import LockedTask, key_status

app = Celery(broker=sys.argv[1])

@app.task(base=LockedTask, bind=True)
def forks(self):
    if not os.fork():
        sys.exit()
    os.wait()
    assert key_status(self.lock.key).holders

forks()
"""


def test_a_fork_that_exits_leaves_its_parents_hold(redis_server):
    subprocess.run([sys.executable, "-c", FORK, redis_server.url], check=True, timeout=60)
