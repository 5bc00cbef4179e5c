"""Never in the way: waiting without a slot, in order, and N at a time."""

import pytest
import redis
from celery.exceptions import TaskRevokedError
from kombu import Queue
from kombu.common import Broadcast

from celery_dlock import LockTimeout, TaskSkipped
from harness.marks import on_both_brokers, on_both_stores, on_pools, on_rabbitmq
from harness.processes import until
from harness.proxy import Proxy
from harness.servers import RabbitMQ


@pytest.fixture(autouse=True)
def _wait(site):
    site.options(on_contention="wait")


def line_up(site, count, **options):
    return [site.work.apply_async(["k"], {"tag": n}, **options) for n in range(count)]


def quorum_queue(name):
    return Queue(name, routing_key=name, queue_arguments={"x-queue-type": "quorum"})


def finish(site, calls):
    site.open("go")
    for call in calls:
        assert call.get(60)


def assert_others_flow(site):
    assert site.app.tasks["plain"].delay().get(30) == "plain"
    assert site.send("another key", tag="other").get(30)


@on_both_stores
@on_both_brokers
@on_pools("prefork", "threads", "gevent")
def test_waiters_take_no_slot_and_run_in_the_order_of_sending(site, pool):
    site.worker(pool, worker_prefetch_multiplier=1)
    site.hold()
    calls = line_up(site, 30)
    assert_others_flow(site)
    site.wait_for_waiters(30)
    assert {call.state for call in calls} == {"PENDING"}
    finish(site, calls)
    assert site.tags(key="k") == [None, *range(30)]
    assert site.most_at_once(key="k") == 1


@on_both_stores
def test_a_burst_on_a_free_key_keeps_its_order(site):
    calls = line_up(site, 60)
    site.worker(slots=4)
    finish(site, calls)
    assert site.tags() == list(range(60))


@on_both_stores
def test_tasks_on_two_workers_and_locks_share_one_wait_queue(site):
    site.worker(slots=3)
    site.worker(arguments=["-Q", "side"])
    site.hold()
    ways = [("work", None), ("work", "side"), ("work", None), ("with_lock", None), ("work", "side")]
    calls = []
    for number, (name, queue) in enumerate(ways + ways[:3]):
        calls.append(site.app.send_task(name, ["k"], {"tag": number}, queue=queue))
        site.wait_for_waiters(number + 1)
    site.open("go")
    site.wait_for("end", 9)
    assert site.tags() == [None, *range(8)]


@on_both_stores
@on_pools("prefork", "threads")
def test_the_wait_queue_moves_when_every_slot_is_blocked_in_lock_behind_its_head(site, pool):
    site.worker(pool, dlock_lease=60)
    with site.held_elsewhere():
        head = site.send(tag="head")
        site.wait_for_waiters(1)
        for _ in range(2):
            site.app.tasks["with_lock"].delay("k")
        site.wait_for_waiters(3)
    assert head.get(30)
    site.wait_for("end", 3)


@on_both_stores
@on_both_brokers
def test_a_shutdown_hands_waiters_back_before_its_last_task_ends(site):
    first = site.worker()
    site.app.tasks["plain"].delay(gate="last")
    site.wait_for("plain")
    with site.held_elsewhere():
        calls = line_up(site, 10)
        site.wait_for_waiters(10)
        site.shut_down(first)
        site.wait_for_waiters(0)
        site.worker()
        site.wait_for_waiters(10)
    finish(site, calls)
    site.open("last")
    assert first.wait() == 0
    assert site.tags() == list(range(10))


@on_both_stores
@on_rabbitmq
def test_a_killed_workers_waiters_are_not_lost_and_do_not_block_the_wait_queue(site):
    first = site.worker()
    with site.held_elsewhere():
        calls = line_up(site, 100)
        site.wait_for_waiters(100)
        site.worker()
        first.kill()
    finish(site, calls)
    assert sorted(site.tags()) == list(range(100))


def test_waiters_outlive_a_wiped_store_in_order(site, store_server):
    site.worker()
    site.hold()
    calls = line_up(site, 10)
    site.wait_for_waiters(10)
    store_server.restart()
    finish(site, calls)
    assert site.tags() == [None, *range(10)]


@on_both_stores
def test_timeout_revoke_and_expiry_end_a_wait_while_every_slot_is_taken(site):
    site.options("class_based", on_contention="wait", lock_key="{key}", lock_wait_timeout=3)
    site.worker()
    site.hold()
    impatient = site.app.tasks["class_based"].delay("k")
    revoked, expiring = site.send(), site.work.apply_async(["k"], expires=3)
    last = site.send(tag="last")
    site.wait_for_waiters(4)
    site.app.tasks["plain"].delay(gate="go")
    revoked.revoke()
    for call, error in (impatient, LockTimeout), (revoked, TaskRevokedError):
        with pytest.raises(error):
            call.get(30)
    with pytest.raises(TaskRevokedError):
        expiring.get(30)
    site.wait_for_waiters(1)
    finish(site, [last])
    assert site.tags() == [None, "last"]


def test_a_call_does_not_time_out_on_a_key_that_is_free(site):
    site.options(lock_wait_timeout=0.2, lock_limit=3)
    site.worker(slots=1)
    site.app.tasks["plain"].delay(sleep=1.5)
    finish(site, line_up(site, 3))


def test_a_hook_that_blocks_after_a_timeout_holds_up_no_other(site):
    site.options(lock_wait_timeout=0.2)
    site.worker()
    site.hold()
    for call in site.send(linger="go"), site.send():
        with pytest.raises(LockTimeout):
            call.get(30)


def test_the_autoscaler_grows_for_waiters(site):
    site.options(lock_limit=3)
    site.worker(slots=1, arguments=["--autoscale=3,1"])
    calls = [site.send(gate="go") for _ in range(3)]
    site.wait_for("start", 3, timeout=25)
    finish(site, calls)


def test_a_burst_keeps_its_order_through_an_outage(site, proxy):
    worker = site.worker(dlock_url=proxy.url)
    proxy.stall()
    calls = line_up(site, 5)
    until(lambda: "lock store is unavailable" in worker.logs())
    proxy.cut()
    proxy.heal()
    finish(site, calls)
    assert site.tags() == list(range(5))


def test_an_eta_holds_no_key_and_no_entry(site):
    worker = site.worker()
    late = site.work.apply_async(["k"], {"tag": "late"}, countdown=600)
    until(lambda: late.id in worker.logs())
    assert site.send(tag="now").get(30)
    assert site.tags() == ["now"]


def test_waiters_that_piled_up_keep_to_the_rate_limit(site):
    site.options(rate_limit="2/s")
    site.worker()
    with site.held_elsewhere():
        calls = line_up(site, 4)
        site.wait_for_waiters(4)
    finish(site, calls)
    starts = site.seen("start")
    assert starts[-1].at - starts[0].at > 1


@on_both_stores
def test_a_wait_longer_than_the_visibility_timeout_is_republished_with_its_rank(site):
    site.configure(broker_transport_options={"visibility_timeout": 4})
    worker = site.worker()
    with site.held_elsewhere():
        calls = line_up(site, 5)
        site.wait_for_waiters(5)
        until(lambda: worker.logs().count("received") == 10)
        site.wait_for_waiters(5)
        assert [waiter.id for waiter in site.status().waiters] == [call.id for call in calls]
    finish(site, calls)
    assert sorted(site.tags()) == list(range(5))


def test_a_message_that_is_republished_keeps_its_rank_before_later_ones(site):
    site.worker(dlock_requeue_after=0.5)
    patient = site.worker(arguments=["-Q", "side"])
    with site.held_elsewhere():
        first = site.send(tag="first")
        site.wait_for_waiters(1)
        site.work.apply_async(["k"], {"tag": "second"}, queue="side")
        until(lambda: "received" in patient.logs() and site.logs().count("received") > 5)
        until(lambda: [waiter.id for waiter in site.status().waiters][:1] == [first.id])
        site.wait_for_waiters(2)


def test_a_message_is_republished_in_its_own_encoding(site):
    site.configure(accept_content=["json", "pickle"])
    raw = redis.Redis.from_url(site.broker.url)
    worker = site.worker(dlock_requeue_after=0.5)
    site.hold()
    options = {"serializer": "pickle", "compression": "zlib", "argsrepr": "(***)"}
    call = site.work.apply_async(["k"], {"on_retry_die": set()}, **options)
    until(lambda: worker.logs().count(f"[{call.id}] received") > 2)
    until(lambda: b"(***)" in b"".join(raw.hvals("unacked")))
    finish(site, [call])


@on_rabbitmq
def test_a_message_is_not_acknowledged_for_one_that_never_arrived(site):
    with Proxy(site.broker.port) as link:
        worker = site.worker(broker_write_url=link.route(site.broker.url), dlock_requeue_after=0.5)
        site.hold()
        call = site.send()
        until(lambda: worker.logs().count(f"[{call.id}] received") > 1)
        link.swallow_request_with(call.id.encode())
        until(lambda: link.requests_lost)
        finish(site, [call])


def test_a_wait_outlasts_the_consumer_timeout_of_rabbitmq(site):
    config = "-rabbit consumer_timeout 3000 -rabbit channel_tick_interval 500"
    with RabbitMQ(site.folder / "rabbitmq", config) as strict:
        site.configure(broker_url=strict.url, dlock_requeue_after=1)
        worker = site.worker()
        with site.held_elsewhere():
            call = site.send()
            until(lambda: worker.logs().count("received") > 5)
        assert call.get(30)
        assert "PRECONDITION_FAILED" not in worker.logs()


@on_both_stores
def test_more_waiters_than_a_worker_should_hold_are_republished(site):
    site.worker(dlock_max_waiting=5)
    site.hold()
    calls = line_up(site, 40)
    assert_others_flow(site)
    until(lambda: [w.id for w in site.status().waiters[:5]] == [call.id for call in calls[:5]])
    assert site.status().waiting <= 5 + 8
    finish(site, calls)
    assert site.tags(key="k")[1:6] == list(range(5))
    assert sorted(site.tags(key="k")[1:]) == list(range(40))


@on_rabbitmq
@pytest.mark.parametrize(("pool", "multiplier"), [("prefork", 1), ("prefork", 4), ("gevent", 1)])
def test_other_tasks_flow_on_quorum_queues(site, pool, multiplier):
    name = site.conf["task_default_queue"]
    site.configure(task_queues=[quorum_queue(name)])
    site.configure(broker_transport_options={"confirm_publish": True})
    worker = site.worker(pool, worker_prefetch_multiplier=multiplier)
    assert "Global QoS is disabled" in worker.logs()
    site.hold()
    calls = line_up(site, 40)
    assert_others_flow(site)
    finish(site, calls)
    assert site.tags(key="k") == [None, *range(40)]


@on_rabbitmq
def test_waiters_cost_a_worker_none_of_its_auto_delete_queues(site):
    name = site.conf["task_default_queue"]
    site.configure(task_queues=[quorum_queue(name), Broadcast(f"{name}-all")])
    worker = site.worker(worker_prefetch_multiplier=1)
    site.hold()
    calls = line_up(site, 10)
    site.wait_for_waiters(10)
    finish(site, calls)
    assert "NOT_FOUND" not in worker.logs()


@on_rabbitmq
def test_a_full_gevent_pool_goes_on_while_waiters_come_from_another_queue(site):
    name = site.conf["task_default_queue"]
    site.configure(task_queues=[quorum_queue(name), quorum_queue(f"{name}-busy")])
    site.worker("gevent", slots=2)
    with site.held_elsewhere():
        for number in range(60):
            site.work.apply_async([number], {"sleep": 0.05}, queue=f"{name}-busy")
        calls = line_up(site, 30)
        site.wait_for("end", 60, timeout=20)
    finish(site, calls)


def test_other_tasks_flow_with_prefetch_disabled(site):
    site.worker(worker_disable_prefetch=True)
    site.hold()
    calls = line_up(site, 20)
    assert_others_flow(site)
    finish(site, calls)
    assert site.tags(key="k") == [None, *range(20)]


def test_a_stalled_store_does_not_block_the_consumer(site, proxy):
    site.worker(dlock_url=proxy.url, dlock_lease=60)
    site.hold()
    calls = line_up(site, 1)
    site.wait_for_waiters(1)
    proxy.stall()
    calls += line_up(site, 20)
    assert site.app.tasks["plain"].delay().get(20)
    proxy.heal()
    finish(site, calls)


def test_an_idle_wait_queue_costs_the_store_the_same_however_long_it_is(site, store_server):
    site.worker(dlock_lease=3)

    def scripts_in_a_lease():
        def calls():
            return store_server.client.info("commandstats")["cmdstat_evalsha"]["calls"]

        before = calls()
        site.app.tasks["plain"].delay(sleep=3).get(30)
        return calls() - before

    site.hold()
    line_up(site, 5)
    site.wait_for_waiters(5)
    short = scripts_in_a_lease()
    line_up(site, 500, ignore_result=True)
    site.wait_for_waiters(505)
    assert scripts_in_a_lease() < short * 2


@on_both_stores
@pytest.mark.parametrize("policy", ["skip", "retry", "wait"])
def test_a_limit_admits_that_many_and_any_release_admits_the_next(site, policy):
    site.options(on_contention=policy, lock_limit=3, lock_retry_delay=0.05)
    site.options(lock_retry_delay_max=0.1)
    worker = site.worker(slots=4)
    holders = [site.hold(gate=gate) for gate in ("go", "middle", "go")]
    extra = site.send(gate="go")
    if policy == "skip":
        with pytest.raises(TaskSkipped, match="and 2 more"):
            extra.get(30)
    elif policy == "retry":
        until(lambda: worker.logs().count(f"[{extra.id}] received") > 1)
    else:
        site.wait_for_waiters(1)
    site.open("middle")
    if policy == "skip":
        holders[1].get(30)
        extra = site.send(gate="go")
    site.started(extra)
    finish(site, [*holders, extra])
    assert site.most_at_once() == 3


@on_both_stores
def test_a_backlog_fills_a_limit_across_workers(site):
    site.options(lock_limit=3)
    site.workers(2, slots=3)
    calls = [site.send(gate="go", sleep=0.01) for _ in range(30)]
    site.wait_for_waiters(27)
    finish(site, calls)
    assert site.most_at_once() == 3
