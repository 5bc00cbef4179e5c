"""Never stuck and never two at once, through crashes, outages and lost leases."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from celery_dlock import Lock, LockLost, StoreUnavailable, TaskSkipped
from celery_dlock.stores import open_store
from harness.faults import LONG_LEASE, is_dead, remove_hold
from harness.marks import on_both_stores, on_pools, on_rabbitmq, on_zookeeper
from harness.processes import until
from harness.proxy import Proxy
from harness.site import LEASE
from harness.store_suite import take


def outlast(seconds):
    """Let time itself pass, where that is the fault."""
    time.sleep(seconds)


def ledgers_of(worker):
    """A child sends its ledger just before its first acquire request."""
    links = Path(f"/proc/{worker.pid}/fd").iterdir()
    return [link for link in links if "dlock-ledger" in os.path.realpath(link)]


@on_both_stores
class TestAChildDies:
    @pytest.fixture(autouse=True)
    def _worker(self, site):
        site.configure(dlock_lease=LONG_LEASE)
        site.options(on_contention="wait")
        site.worker()

    def test_killed(self, site):
        holder = site.hold()
        waiter = site.send()
        site.wait_for_waiters(1)
        os.kill(site.started(holder).pid, signal.SIGKILL)
        assert waiter.get(20)
        with pytest.raises(WorkerLostError):
            holder.get(30)

    def test_at_its_hard_time_limit_while_it_ignores_sigterm(self, site):
        script = {"ignore_sigterm": True, "carry_on": True}
        holder = site.work.apply_async(["k"], script, time_limit=1)
        pid = site.started(holder).pid
        next_start = site.started(site.send())
        assert is_dead(pid)
        assert site.seen("alive")[-1].at < next_start.at
        with pytest.raises(TimeLimitExceeded):
            holder.get(30)

    def test_terminated(self, site):
        holder = site.hold()
        waiter = site.send()
        holder.revoke(terminate=True)
        assert waiter.get(20)
        assert site.seen("end", id=holder.id) or is_dead(site.started(holder).pid)

    def test_but_not_of_a_terminate_that_it_ignores(self, site):
        holder = site.send(ignore_sigterm=True, gate="go")
        site.wait_for("deaf")
        holder.revoke(terminate=True)
        until(lambda: holder.state == "REVOKED")
        assert not Lock("k", app=site.app).acquire(timeout=1)
        os.kill(site.started(holder).pid, signal.SIGKILL)
        assert site.send().get(20)

    def test_holding_a_lock_of_its_own(self, site):
        site.app.tasks["with_lock"].delay("k", gate="never")
        os.kill(site.wait_for("start").pid, signal.SIGKILL)
        assert site.send().get(20)


@on_both_stores
@on_rabbitmq
def test_the_copy_of_a_killed_workers_task_waits_out_the_lease_and_runs(site):
    site.options(acks_late=True)
    first = site.worker()
    holder = site.hold()
    site.worker()
    first.kill()
    again = site.started(holder, 2)
    assert again.token > site.started(holder).token
    site.open("go")
    assert holder.get(30) == again.token


@on_rabbitmq
def test_a_task_that_is_acknowledged_early_does_not_run_again_after_a_crash(site):
    first = site.worker()
    site.hold()
    until(lambda: any(site.app.control.inspect(timeout=0.3).active().values()))
    first.kill()
    site.worker()
    site.wait_until_free()
    assert site.send(tag="next").get(30)
    assert site.tags() == [None, "next"]


@on_both_stores
@on_pools("prefork", "threads")
def test_a_warm_shutdown_keeps_the_hold_until_the_body_ends(site, pool):
    worker = site.worker(pool)
    holder = site.hold()
    site.shut_down(worker)
    assert not Lock("k", app=site.app).acquire(timeout=LEASE * 1.5)
    site.open("go")
    assert holder.get(30)
    assert worker.wait() == 0
    assert not site.status().holders


@on_both_stores
@on_pools("prefork", "gevent")
def test_a_cold_shutdown_leaves_nothing_behind(site, pool, store_server):
    site.configure(dlock_lease=LONG_LEASE)
    site.options(on_contention="wait")
    worker = site.worker(pool)
    site.hold()
    site.send()
    site.wait_for_waiters(1)
    worker.signal("SIGQUIT")
    worker.wait()
    assert not any(site.store.read("k"))


@on_zookeeper
def test_recycled_children_leave_no_session_thread_or_file(site, store_server):
    site.configure(worker_pool_restarts=True, dlock_lease=LONG_LEASE)
    worker = site.worker(arguments=["--max-tasks-per-child", 1])
    main = psutil.Process(worker.pid)
    holder = site.hold()
    assert site.send("first").get(30)
    threads = main.num_threads()
    for number in range(3):
        assert site.send(str(number)).get(60)
    site.app.control.pool_restart(reply=True, limit=1, timeout=10)
    assert [h.id for h in site.status().holders] == [holder.id]
    site.open("go")
    assert holder.get(30)
    until(lambda: main.num_threads() <= threads)
    until(lambda: len(ledgers_of(worker)) <= 2)
    links = set()
    for process in main, *main.children():
        with suppress(psutil.NoSuchProcess):
            links |= {s.laddr for s in process.net_connections() if store_server.port in s.raddr}
    assert len(links) == 1


@on_both_stores
def test_a_lost_broker_connection_drops_no_hold_and_no_waiter(site):
    site.options(on_contention="wait")
    with Proxy(site.broker.port) as link:
        worker = site.worker(broker_url=link.route(site.broker.url))
        holder = site.hold()
        waiters = [site.send(tag=number) for number in range(3)]
        site.wait_for_waiters(3)
        link.cut()
        until(lambda: "Connection to broker lost" in worker.logs())
        assert not Lock("k", app=site.app).acquire(timeout=LEASE)
        link.heal()
        site.wait_for_waiters(3)
        site.open("go")
        for result in holder, *waiters:
            assert result.get(60)
    assert site.tags() == [None, 0, 1, 2]


@on_both_stores
@pytest.mark.parametrize(("pool", "verb"), [("prefork", "hold_gil"), ("gevent", "compute")])
def test_a_body_that_never_yields_keeps_its_lock(site, pool, verb):
    site.worker(pool)
    busy = site.send(**{verb: LEASE * 3}, sleep=0.3, check=True)
    site.started(busy)
    with Lock("k", app=site.app):
        assert site.seen("end")
    assert busy.get(30)


@on_both_stores
@pytest.mark.parametrize("fault", ["stall", "cut"])
def test_nothing_notices_an_outage_of_under_half_a_lease(site, proxy, fault):
    site.worker(dlock_url=proxy.url, dlock_lease=4)
    holder = site.hold()
    getattr(proxy, fault)()
    arrival = site.send("other")
    outlast(1.6)
    proxy.heal()
    assert arrival.get(30)
    assert not Lock("k", app=site.app).acquire(timeout=3)
    site.open("go")
    assert holder.get(30)


@on_both_stores
@on_pools("prefork", "threads", "gevent", "solo")
def test_a_holder_that_is_cut_off_stops_before_the_next_starts(site, proxy, pool):
    site.worker(pool, dlock_url=proxy.url)
    holder = site.hold()
    proxy.stall()
    with Lock("k", app=site.app) as successor:
        assert [note.what for note in site.seen(id=holder.id)][:3] == ["start", "lost", "end"]
        proxy.heal()
        with pytest.raises(LockLost, match="could not be renewed"):
            holder.get(30)
        assert site.send("other").get(30)
        assert [holder.token for holder in site.status().holders] == [successor.token]


@on_both_stores
@pytest.mark.parametrize("script", [{"carry_on": True}, {"hold_gil": 60}])
def test_prefork_kills_a_body_that_carries_on(site, proxy, script):
    site.worker(dlock_url=proxy.url, dlock_lease=4)
    pid = site.started(site.send(**script)).pid
    proxy.stall()
    with Lock("k", app=site.app):
        assert is_dead(pid)


def test_a_child_whose_main_process_is_frozen_renews_or_stops_by_itself(site, proxy):
    worker = site.worker(dlock_url=proxy.url)
    site.started(site.send(sleep=60))
    worker.signal("SIGSTOP")
    assert not Lock("k", app=site.app).acquire(timeout=LEASE * 1.5)
    proxy.stall()
    with Lock("k", app=site.app):
        assert site.seen("lost")


@on_both_stores
def test_a_removed_hold_interrupts_even_a_system_call_and_can_be_retried(site):
    site.options(autoretry_for=(LockLost,), default_retry_delay=0)
    site.worker()
    holder = site.send(sleep=600)
    site.started(holder)
    remove_hold(site)
    assert site.started(holder, 2).retries == 1
    assert len(site.seen("lost")) == 1


@on_both_stores
def test_with_continue_the_body_is_told_and_goes_on(site):
    site.options(on_lock_lost="continue")
    site.worker()
    carries_on = site.send("a", until_lost=True, sleep=LEASE)
    checks = site.send("b", until_lost=True, check=True)
    site.wait_for("start", 2)
    remove_hold(site, "a")
    remove_hold(site, "b")
    assert carries_on.get(30)
    with pytest.raises(LockLost, match="no longer in the store"):
        checks.get(30)


@on_both_stores
def test_a_finished_body_keeps_its_outcome_and_its_child(site):
    site.worker()
    holder = site.send(linger="go")
    site.wait_for("on_success")
    remove_hold(site)
    outlast(LEASE)
    assert not is_dead(site.started(holder).pid)
    site.open("go")
    assert holder.get(30)


@on_both_stores
def test_calls_that_arrive_in_an_outage_are_deferred_without_a_slot(site, proxy):
    site.options(max_retries=0)
    worker = site.worker(slots=1, dlock_url=proxy.url)
    proxy.cut()
    calls = [site.send(str(number)) for number in range(10)]
    assert site.app.tasks["plain"].delay().get(30)
    outlast(1)
    assert not site.seen("start")
    proxy.heal()
    for result in calls:
        assert result.get(30)
    assert {note.retries for note in site.seen("start")} == {0}
    assert worker.logs().count("lock store is unavailable") == 1


def test_a_call_outlives_an_outage_of_the_redis_that_is_broker_and_store(site):
    with Proxy(site.broker.port) as link:
        site.configure(dlock_url=None)
        site.worker(broker_url=link.route(site.broker.url))
        link.lose_reply_to(b"lock:k", then_cut=True)
        call = site.send()
        until(lambda: link.replies_lost)
        outlast(1)
        assert not site.seen("start")
        link.heal()
        assert call.get(60)
    assert len(site.seen("start")) == 1


@on_both_stores
@pytest.mark.parametrize("limit", ["time_limit", "soft_time_limit"])
def test_a_time_limit_that_the_store_used_up_fails_no_call_and_leaves_no_orphan(site, proxy, limit):
    worker = site.worker(dlock_url=proxy.url, dlock_lease=10)
    proxy.stall()
    call = site.work.apply_async(["k"], **{limit: 1})
    until(lambda: "lock store is unavailable" in worker.logs())
    outlast(1)
    proxy.heal()
    assert call.get(60)


@on_both_stores
def test_local_calls_raise_in_an_outage_and_never_block_for_ever(site, proxy):
    site.configure(dlock_url=proxy.url)
    assert site.work("k")
    proxy.stall()
    for call in lambda: site.work("k"), Lock("k", app=site.app).acquire:
        with pytest.raises(StoreUnavailable):
            call()
    with pytest.raises(StoreUnavailable):
        site.work.apply(["k"]).get()
    assert len(site.seen("start")) == 1


@on_both_stores
def test_a_thread_that_waits_when_an_outage_begins_does_not_block_for_ever(site, proxy):
    holder = open_store(site.conf["dlock_url"], {}, site.conf["dlock_prefix"], 600)
    site.configure(dlock_url=proxy.url)
    with closing(holder), ThreadPoolExecutor(3) as threads:
        waiting = []
        for key in "abc":
            take(holder, key)
            waiting.append(threads.submit(Lock(key, app=site.app).acquire, timeout=30))
            site.wait_for_waiters(1, key)
        proxy.cut()
        assert [type(each.exception()) for each in waiting] == [StoreUnavailable] * 3


@on_both_stores
@pytest.mark.parametrize("then_cut", [False, True])
@pytest.mark.parametrize("step", ["acquire", "release"])
def test_a_lost_reply_leaves_no_orphan_and_keeps_the_result(site, proxy, step, then_cut):
    site.configure(dlock_lease=LONG_LEASE)
    site.worker(dlock_url=proxy.url)
    assert site.send("warm-up").get(30)
    site.wait_until_free("warm-up")
    if step == "acquire":
        proxy.lose_reply_to(b'"attempt"', then_cut)
    call = site.send("the-key", linger="go")
    if step == "release":
        site.wait_for("on_success", id=call.id)
        proxy.lose_reply_to(b"the-key", then_cut)
    site.open("go")
    until(lambda: proxy.replies_lost)
    outlast(0.3)
    proxy.heal()
    assert call.get(20)
    until(lambda: not site.status("the-key").holders, 20)
    assert len(site.seen("start", id=call.id)) == 1


def test_a_release_in_an_outage_is_made_up_for(site, proxy):
    worker = site.worker(dlock_url=proxy.url, dlock_lease=LONG_LEASE)
    call = site.hold()
    proxy.cut()
    site.open("go")
    assert call.get(30)
    outlast(0.3)
    proxy.heal()
    until(lambda: not site.status().holders, 20)
    assert "Traceback" not in worker.logs()


def test_a_call_that_a_reconnect_flushed_from_the_pools_queue_comes_back(site):
    with Proxy(site.broker.port) as link:
        worker = site.worker(slots=1, broker_url=link.route(site.broker.url))
        site.app.tasks["plain"].delay(gate="go")
        site.wait_for("plain")
        call = site.send()
        until(lambda: call.id in worker.logs() and site.broker.client.hlen("unacked") == 1)
        link.cut()
        until(lambda: "Cannot connect" in worker.logs())
        link.heal()
        site.open("go")
        assert call.get(60)
    assert len(site.seen("start")) == 1


def test_a_holder_that_is_cut_off_from_broker_and_store_at_once_runs_again(site):
    site.options(acks_late=True, autoretry_for=(LockLost,), default_retry_delay=0)
    site.configure(dlock_url=None, task_publish_retry=False)
    options = {"visibility_timeout": 1, "max_retries": 0}
    site.configure(broker_transport_options=options)
    with Proxy(site.broker.port) as link, site.app.connection_for_read() as connection:
        worker = site.worker(broker_url=link.route(site.broker.url))
        call = site.hold()
        link.cut()
        until(lambda: "reject requeue" in worker.logs())
        site.open("go")
        link.heal()
        until(lambda: connection.default_channel.qos.restore_visible(interval=1) or call.ready())
    assert call.get()


@on_rabbitmq
@on_pools("threads", "gevent", "solo")
def test_an_interrupt_waits_for_a_publish_to_end(site, pool):
    site.configure(broker_transport_options={"confirm_publish": True})
    with Proxy(site.broker.port) as link:
        worker = site.worker(pool, broker_write_url=link.route(site.broker.url))
        holder = site.send(send_plain=True, gate="go", send={}, until_lost=True, check=True)
        site.wait_for("sending")
        link.stall()
        site.open("go")
        until(lambda: link.is_holding_data)
        remove_hold(site)
        until(lambda: "lost, key" in worker.logs())
        outlast(0.3)
        link.heal()
        with pytest.raises(LockLost):
            holder.get(30)


def test_a_full_store_is_probed_and_not_hammered(site, store_server):
    worker = site.worker()
    store_server.client.config_set("maxmemory", 1)
    calls = [site.send(str(number)) for number in range(100)]
    until(lambda: worker.logs().count("received") == 100)
    store_server.client.config_resetstat()
    outlast(1)
    assert store_server.client.info("errorstats")["errorstat_OOM"]["count"] < 100
    store_server.client.config_set("maxmemory", 0)
    assert all(call.get(30) for call in calls)


def test_a_call_that_is_skipped_during_a_shutdown_stays_skipped(site, proxy):
    worker = site.worker(dlock_url=proxy.url, dlock_lease=LONG_LEASE)
    with site.held_elsewhere():
        proxy.stall()
        call = site.send()
        until(lambda: ledgers_of(worker))
        site.shut_down(worker)
        until(lambda: not site.app.control.ping(timeout=0.3))
        proxy.heal()
        worker.wait()
    assert call.state == "REVOKED"
    assert not site.broker.client.llen(site.conf["task_default_queue"])


@on_both_stores
def test_a_lost_reply_to_a_renewal_costs_nothing(site, proxy):
    site.configure(dlock_url=proxy.url, dlock_lease=4)
    with site.held_elsewhere() as lock:
        proxy.lose_reply_to(site.conf["dlock_prefix"].encode())
        until(lambda: proxy.replies_lost)
        assert not Lock("k", app=site.app).acquire(timeout=4)
        assert not lock.lost


def test_eviction_spares_held_locks_and_a_full_server_still_renews(site, store_server):
    client = store_server.client
    locks = [Lock(str(number), app=site.app) for number in range(50)]
    assert all(lock.acquire() for lock in locks)
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 500_000)
    for number in range(2000):
        client.set(f"cache:{number}", "x" * 1000, ex=600)
    assert client.info("stats")["evicted_keys"] > 1000
    client.config_set("maxmemory", 1)
    outlast(LEASE * 1.5)
    assert len(dict(site.store.scan())) == 50
    for lock in locks:
        lock.release()
    assert not list(site.store.scan())


def test_a_policy_that_evicts_locks_is_reported_at_start(site, store_server):
    store_server.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "allkeys-lru, which can evict a held lock" in site.worker().logs()


def test_tokens_rise_when_the_clock_of_redis_is_behind_them(site, store_server):
    ahead = site.work("k") + 3_600_000_000
    store_server.client.set(f"{site.conf['dlock_prefix']}:token", ahead)
    assert site.work("k") == ahead + 1


@on_both_stores
def test_wall_clocks_that_disagree_and_jump_change_nothing(site):
    site.options("class_based", on_contention="wait", lock_key="{key}")
    site.worker(env={"CLOCK_JUMPS_BY": 86400})
    holder = site.hold()
    site.worker(env={"CLOCK_JUMPS_BY": -86400}, arguments=["-Q", "side"])
    with pytest.raises(TaskSkipped):
        site.work.apply_async(["k"], queue="side").get(30)
    waiters = []
    for number, queue in enumerate([None, "side", None, "side"]):
        waiters.append(site.app.send_task("class_based", ["k"], {"tag": number}, queue=queue))
        site.wait_for_waiters(number + 1)
    outlast(LEASE * 1.5)
    site.open("go")
    for result in holder, *waiters:
        assert result.get(30)
    assert (site.tags(), site.most_at_once()) == ([None, 0, 1, 2, 3], 1)


@on_both_stores
def test_a_new_worker_clears_no_live_lock(site):
    site.worker()
    holder = site.hold()
    site.worker()
    assert [held.id for held in site.status().holders] == [holder.id]
