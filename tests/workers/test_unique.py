"""`unique=True`: duplicates are dropped when they are sent."""

import json
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import wrapt
from celery import chain
from celery.signals import after_task_publish
from kombu import Producer
from kombu.exceptions import OperationalError

from celery_dlock import LockedTask
from celery_dlock.execution import attempt as attempts
from celery_dlock.features import revocation
from celery_dlock.features.unique import queued as queued_calls
from celery_dlock.features.unique import send as unique
from celery_dlock.messages import context
from celery_dlock.messages.delivery import Delivery
from celery_dlock.messages.header import read_header
from celery_dlock.stores.base import ABSENT, Claim
from harness.app import create_app
from harness.clusters import Independent
from harness.marks import on_both_stores, on_rabbitmq
from harness.processes import until
from harness.proxy import Proxy
from harness.store_suite import take
from harness.tenant_receiver import sending_for


@pytest.fixture(autouse=True)
def _unique(site):
    site.options(unique=True)


def queued(site):
    return site.broker.client.llen(site.conf["task_default_queue"])


@pytest.fixture(params=["as given", "with a receiver"])
def path(request):
    """With a publish receiver, the decision waits for the finished message."""
    with sending_for(None) if request.param == "with a receiver" else nullcontext():
        yield


def send_at_once(send, senders=10):
    start = threading.Barrier(senders)

    def race(_):
        start.wait()
        return send().id

    with ThreadPoolExecutor(senders) as threads:
        return set(threads.map(race, range(senders)))


def send_many(folder, conf, start):
    work, ids = create_app(folder, conf).tasks["work"], set()
    for key in range(10):
        start.wait(60)
        ids |= {work.delay(key).id for _ in range(20)}
    return ids


@on_both_stores
def test_equal_sends_from_many_processes_make_one_message(site):
    site.configure(dlock_lease=60)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(4) as senders, spawn.Manager() as manager:
        arguments = [(site.folder, site.conf, manager.Barrier(4))] * 4
        ids = set().union(*senders.starmap(send_many, arguments))
    assert len(ids) == queued(site) == 10
    site.worker(slots=1)
    assert all(site.app.AsyncResult(id).get(30) for id in ids)


@on_both_stores
@pytest.mark.parametrize("options", [{}, {"countdown": 60, "expires": 120}])
def test_equal_sends_from_many_threads_make_one_message(site, path, options):
    site.configure(dlock_lease=60, result_backend=None)
    send = site.work.apply_async
    for key in range(10):
        assert len(send_at_once(partial(send, [key], **options))) == 1
    assert queued(site) == 10


def test_equal_sends_make_one_message_on_redlock(site, folder):
    with Independent(folder) as servers:
        site.configure(dlock_url=servers.url, dlock_lease=60, result_backend=None)
        send = site.work.delay
        for key in range(10):
            assert len(send_at_once(partial(send, key))) == 1
    assert queued(site) == 10


def test_redlock_servers_that_disagree_on_a_claim_hold_up_nobody(site, folder, monkeypatch):
    monkeypatch.setattr(unique, "PUBLISH_WITHIN", 600)
    with Independent(folder) as group:
        site.configure(dlock_url=group.url, dlock_lease=60)
        first = site.send()
        message = site.broker.client.lindex(site.conf["task_default_queue"], 0)
        down, odd, _ = group.members
        until(lambda: all(server.client.keys("*queued-*") for server in group.members))
        odd.client.set(*odd.client.keys("*terms-*"), f'{{"must_run": true}} {first.id}')
        down.kill()
        header = read_header(json.loads(message)["headers"])
        assert not queued_calls.withdraw(site.store, header, first.id)
        assert site.work.apply_async(["k"], countdown=1).id != first.id


def test_a_split_vote_on_redlock_leaves_no_claim_behind(site, folder):
    with Independent(folder) as group:
        site.configure(dlock_url=group.url)
        name, (ours, *theirs) = f"{site.conf['dlock_prefix']}:claim:c:k", group.members
        for server in theirs:
            server.client.set(name, f"by the rival at {server.port}")
        assert not site.store.write("k", [Claim("c", "ours", 600)], {"c": ABSENT})
        until(lambda: not ours.client.exists(name))
        assert all(server.client.exists(name) for server in theirs)


def test_no_send_is_dropped_for_one_whose_publish_then_fails(site, monkeypatch):
    site.configure(result_backend=None)
    publish, is_publishing, has_looked = Producer.publish, threading.Event(), threading.Event()

    def fail_late(*args, **kwargs):
        monkeypatch.setattr(Producer, "publish", publish)
        is_publishing.set()
        assert has_looked.wait(30)
        raise OperationalError

    monkeypatch.setattr(Producer, "publish", fail_late)
    with ThreadPoolExecutor(1) as thread:
        failing = thread.submit(site.send)
        assert is_publishing.wait(30)
        read = site.store.read
        monkeypatch.setattr(site.store, "read", lambda *a: (read(*a), has_looked.set())[0])
        site.send()
        assert isinstance(failing.exception(), OperationalError)
    assert queued(site) == 1


def test_a_sender_that_dies_before_its_publish_costs_no_call(site):
    def die(folder, conf):
        Producer.publish = lambda *_, **__: os._exit(0)
        create_app(folder, conf).tasks["work"].delay("k")

    sender = multiprocessing.get_context("fork").Process(target=die, args=(site.folder, site.conf))
    sender.start()
    sender.join()
    assert list(site.store.scan(only="k"))
    assert site.send().id == site.send().id
    assert queued(site) == 1


@pytest.mark.parametrize("protocol", [1, 2])
def test_each_tenant_gets_its_own_result(site, caplog, protocol, monkeypatch):
    monkeypatch.setattr(context, "_warned", set())
    site.configure(task_protocol=protocol, task_send_sent_event=True)
    events = site.broker.client.pubsub(ignore_subscribe_messages=True)
    events.psubscribe("*celeryev*")
    ids = {}
    for name in "abab":
        with sending_for(name):
            ids.setdefault(name, set()).add(site.send().id)
    by_hand = site.work.apply_async(["k"], headers={"org": "b"})
    assert [len(ids["a"]), ids["b"], queued(site)] == [1, {by_hand.id}, 2]
    assert caplog.text.count("differ in the header 'org'") == 1
    assert len(list(filter(None, (events.get_message(timeout=0.1) for _ in range(5))))) == 2
    site.worker()
    assert len({site.app.AsyncResult(id).get(30) for id in ids["a"] | ids["b"]}) == 2


@pytest.mark.parametrize("wrapper", ["plain", "wrapt"])
@pytest.mark.parametrize(
    "option",
    [
        lambda name: {"queue": name},
        lambda name: {"priority": "ab".index(name) + 1},
        lambda name: {"headers": {"org": name}},
        lambda name: {"headers": {"lang": name}},
    ],
)
def test_what_an_apps_send_task_adds_tells_sends_apart(site, wrapper, option):
    def send_task(wrapped, _, args, options):
        return wrapped(*args, **options | option(name))

    plain = site.app.send_task
    site.app.send_task = {
        "plain": lambda *args, **options: send_task(plain, None, args, options),
        "wrapt": wrapt.FunctionWrapper(plain, send_task),
    }[wrapper]
    ids = []
    for name in "abab":  # noqa: B007
        ids.append(site.send().id)
    assert ids[:2] == ids[2:] != ids[:1] * 2


def test_senders_with_and_without_a_receiver_agree(site):
    site.options(priority=3, time_limit=60, expires=600)
    original = site.work.apply_async(["k"], countdown=60, soft_time_limit=5)
    with sending_for(None):
        assert site.work.apply_async(["k"], countdown=60, soft_time_limit=5).id == original.id


def test_with_unique_key_all_calls_on_one_key_are_equal(site, path):
    site.options(unique="Key")
    assert len({site.send("k", tag=number).id for number in range(20)}) == 1
    site.send("other")
    site.work.apply_async(["k"], headers={"user": 1})
    assert queued(site) == 3


@pytest.mark.parametrize(
    ("first", "second", "is_dropped"),
    [
        ({"expires": 30}, {}, False),
        ({"expires": 30}, {"expires": 60}, False),
        ({"expires": 60}, {"expires": 30}, True),
        ({}, {"expires": 30}, True),
        ({}, {"priority": 9}, False),
        ({"time_limit": 1}, {}, False),
        ({"time_limit": 1}, {"time_limit": 1, "retry": False}, True),
        ({}, {"on_contention": "wait"}, False),
        ({}, {"countdown": 200}, True),
        ({}, {"countdown": 400}, False),
        ({"countdown": 60}, {"countdown": 30}, False),
        ({"countdown": 60}, {"countdown": 3600}, False),
    ],
)
def test_a_send_is_dropped_only_for_one_that_serves_it(site, path, first, second, is_dropped):
    original, later = (site.work.apply_async(["k"], **options) for options in (first, second))
    assert (later.id == original.id) == is_dropped


def test_a_plain_send_runs_though_an_equal_one_has_expired_in_the_queue(site):
    expiring = site.work.apply_async(["k"], expires=1)
    expires_at = time.time() + 1
    plain = site.send()
    until(lambda: time.time() > expires_at)
    site.worker()
    assert plain.get(30)
    assert [note.id for note in site.seen("start")] == [plain.id] != [expiring.id]


@on_both_stores
def test_a_start_leaves_the_claim_of_a_later_equal_call(site):
    soon, late = (site.work.apply_async(["k"], countdown=delay) for delay in (0.5, 600))
    site.worker()
    assert soon.get(30)
    assert site.work.apply_async(["k"], countdown=600).id == late.id


def test_a_call_is_not_skipped_if_a_send_was_dropped_for_it_after_the_holders_end(
    site, monkeypatch
):
    original, (owner, _) = site.send(), take(site.store)
    with site.app.connection_for_read() as connection:
        headers = connection.default_channel.basic_get(site.conf["task_default_queue"]).headers
    withdraw = queued_calls.withdraw

    def withdraw_late(*args):
        site.store.release("k", owner)
        assert site.send().id == original.id
        return withdraw(*args)

    monkeypatch.setattr(queued_calls, "withdraw", withdraw_late)
    attempt = attempts.Attempt(site.work, Delivery.of_message(original.id, headers), ["k"], {})
    assert attempt.acquire() is None
    attempt.end()


def test_a_call_for_later_is_no_duplicate_of_a_running_one(site):
    site.worker()
    running = site.hold()
    later = site.work.apply_async(["k"], {"gate": "go"}, countdown=2)
    site.open("go")
    assert later.get(30) > running.get(30)


@on_both_stores
def test_a_job_that_sends_itself_stays_one_loop(site, path):
    site.options(unique_for=1)
    site.worker(imports=["harness.tenant_receiver"])
    for _ in range(6):
        site.send(send_later=600).get(30)
        site.wait_until_free()
    sent = site.seen("sent")
    assert len({note.id for note in sent}) == 1
    assert [note.children for note in sent] == [1, 0, 0, 0, 0, 0]


@on_both_stores
@pytest.mark.parametrize("policy", ["skip", "wait"])
def test_the_call_that_a_holders_send_was_dropped_for_does_not_give_up(site, policy):
    site.options(on_contention=policy, lock_wait_timeout=0)
    site.worker()
    script = {"gate": "go", "send_later": 600, "then_gate": "end"}
    running = site.send(**script)
    site.started(running)
    due_soon = site.work.apply_async(["k"], script, countdown=3)
    site.open("go")
    assert site.wait_for("sent").id == due_soon.id
    site.wait_for_waiters(1)
    site.open("end")
    assert due_soon.get(30)


@on_both_stores
@pytest.mark.parametrize("options", [{}, {"countdown": 200}])
def test_a_call_that_died_with_its_worker_stands_for_no_other(site, options):
    site.options(on_contention="wait")
    worker = site.worker()
    with site.held_elsewhere():
        waiter = site.work.apply_async(["k"], **options)
        until(lambda: "worker" in str(list(site.store.scan(only="k"))))
        assert site.work.apply_async(["k"], **options).id == waiter.id
        worker.kill()
        until(lambda: site.work.apply_async(["k"], **options).id != waiter.id)


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_on_redis_a_killed_worker_is_missed_at_once_and_a_silent_one_soon(site, how):
    site.options(on_contention="wait")
    worker = site.worker("solo")
    with site.held_elsewhere():
        waiter = site.send()
        until(lambda: "worker" in str(list(site.store.scan(only="k"))))
        worker.kill(how)
        if how == "SIGKILL":
            (key,) = [key for key, _ in site.store.scan() if key.startswith("worker:")]
            site.store.write(key, [Claim("alive", "for longer than this test", 600)])
        until(lambda: site.send().id != waiter.id)


def test_a_claim_that_a_restart_brought_back_stands_for_no_call(site, store_server):
    worker = site.worker(arguments=["-Q", "side"])
    first = site.send()
    store_server.client.save()
    site.app.control.add_consumer(site.conf["task_default_queue"], reply=True, limit=1, timeout=30)
    assert first.get(30)
    worker.teardown()
    store_server.restart()
    assert store_server.client.keys("*queued-*")
    assert site.send().id != first.id


def test_only_a_true_duplicate_is_dropped(site):
    work = site.work
    original = work.delay("k", tag=1)
    assert work.apply_async(kwargs={"tag": 1, "key": "k"}, countdown=60).id == original.id
    later = work.apply_async(["later"], countdown=60)
    assert work.apply_async(["later"], countdown=90).id == later.id
    sent = [
        original,
        later,
        work.delay("later"),
        work.delay("k", tag=2),
        work.apply_async(["k"], {"tag": 1}, queue="side"),
        work.apply_async(["k"], {"tag": 1}, task_id="fixed"),
        work.apply_async(["k"], {"tag": 1}, link=work.si("next")),
        chain(work.si("k", tag=1), work.si("next")).delay(),
    ]
    assert len({result.id for result in sent}) == 8
    assert queued(site) == 7


@on_both_stores
def test_under_skip_a_call_counts_for_as_long_as_it_runs(site):
    site.worker()
    running = site.hold(linger="end")
    assert site.send(gate="go", linger="end").id == running.id
    site.open("go")
    running.get(30)
    after = site.send(gate="go", linger="end")
    site.open("end")
    assert after.get(30) > running.get()


@on_both_stores
def test_under_wait_sends_during_a_run_give_exactly_one_more(site):
    site.options(on_contention="wait")
    site.worker()
    running = site.hold()
    requests = [site.send(gate="go") for _ in range(3)]
    assert len({running.id, *(request.id for request in requests)}) == 2
    site.wait_for_waiters(1)
    assert site.send(gate="go").id == requests[0].id
    site.open("go")
    assert requests[0].get(30)
    assert len(site.seen("start")) == 2


@pytest.mark.parametrize("options", [{"correlation_id": "request"}, {}])
def test_a_call_that_has_run_stands_for_no_other_though_the_worker_has_another_key(site, options):
    site.worker(task_annotations={"work": {"on_contention": "skip", "lock_key": "new:{key}"}})
    first = site.work.apply_async(["k"], **options)
    first.get(30)
    assert site.work.apply_async(["k"], **options).id != first.id


def test_a_task_that_sends_itself_keeps_going(site):
    site.worker()
    site.send(send_again=5)
    site.wait_for("end", 5)


@on_both_stores
def test_a_call_that_starts_before_its_sender_is_done_leaves_no_claim(site):
    site.worker()

    def let_it_finish(headers, **_):
        site.wait_for("end", id=headers["id"])
        site.wait_until_free()

    after_task_publish.connect(let_it_finish)
    try:
        first = site.send()
    finally:
        after_task_publish.disconnect(let_it_finish)
    until(lambda: not list(site.store.scan()), 10)
    assert site.send().id != first.id


@on_both_stores
def test_a_revoke_frees_the_claim_even_with_no_worker(site):
    revoked = site.send()
    revoked.revoke()
    assert site.send().id != revoked.id


@on_both_stores
def test_a_send_right_after_a_terminate_runs(site):
    site.configure(dlock_lease=60)
    site.worker()
    script = {"ignore_sigterm": True, "gate": "go"}
    running = site.send(**script)
    site.wait_for("deaf")
    running.revoke(terminate=True)
    until(lambda: not revocation.is_pending(running.id))
    again = site.send(**script)
    site.wait_for_waiters(1)
    site.open("go")
    assert again.get(30)


def test_a_run_that_has_missed_its_renewals_stands_for_no_other(site):
    site.configure(dlock_lease=8)
    worker = site.worker()
    running = site.hold()
    worker.kill()
    until(lambda: site.send(gate="go").id != running.id)
    assert site.status().holders


def test_a_call_that_a_worker_does_not_know_stands_for_no_other(site):
    @site.app.task(base=LockedTask, unique=True, shared=False)
    def new():
        pass

    discarded = new.delay()
    site.worker()
    until(lambda: new.delay().id != discarded.id)


def test_a_revoked_call_stands_for_no_other_while_its_claim_is_being_freed(site, monkeypatch):
    may_free = threading.Event()
    monkeypatch.setattr(revocation, "mark_revoked", lambda *_: may_free.wait(30))
    revoked = site.send()
    revoked.revoke()
    assert site.send().id != revoked.id
    may_free.set()


def test_a_revoke_does_not_wait_for_a_silent_store(site, proxy):
    site.configure(dlock_url=proxy.url, dlock_lease=600)
    revoked = site.send()
    proxy.stall()
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(lambda: [revoked.revoke() for _ in range(200)]).result(30)
        finally:
            proxy.heal()
    assert site.send().id != revoked.id


@on_both_stores
@pytest.mark.parametrize("how", ["command", "control"])
def test_a_purge_ends_the_claims(site, how):
    purged = site.send()
    if how == "command":
        assert site.celery("purge", "-f").wait() == 0
    else:
        site.app.control.purge()
    assert site.send().id != purged.id
    assert queued(site) == 1


@on_both_stores
def test_a_vanished_or_expired_call_blocks_for_a_bounded_time(site):
    site.options(unique_for=2)
    vanished = site.send()
    site.broker.client.delete(site.conf["task_default_queue"])
    assert site.send().id == vanished.id
    until(lambda: site.send().id != vanished.id)
    expiring = site.work.apply_async(["other"], countdown=600, expires=0.5)
    until(lambda: site.work.apply_async(["other"], countdown=600, expires=0.1).id != expiring.id)


@on_both_stores
def test_a_failed_publish_leaves_no_claim(site):
    with Proxy(site.broker.port) as link:
        site.configure(broker_url=link.route(site.broker.url), task_publish_retry=False)
        site.configure(broker_transport_options={"max_retries": 0})
        link.cut()
        with pytest.raises(OperationalError):
            site.send()
        link.heal()
        site.send()
    assert queued(site) == 1


@on_both_stores
def test_when_the_store_is_down_everything_is_sent(site, proxy):
    site.configure(dlock_url=proxy.url)
    proxy.cut()
    assert len({site.send().id for _ in range(3)}) == queued(site) == 3


@on_rabbitmq
def test_a_result_that_only_its_sender_can_read_is_not_shared(site):
    site.configure(result_backend="rpc://")
    site.options(on_contention="wait")
    calls = [site.send(), site.send()]
    site.worker()
    assert len({call.get(30) for call in calls}) == 2


def test_an_original_that_must_run_still_must_after_an_equal_call_has_taken_its_place(site):
    original = site.work.apply_async(["k"], countdown=3)
    assert site.work.apply_async(["k"], countdown=3).id == original.id
    assert site.work.apply_async(["k"], countdown=0.5).id != original.id
    with site.held_elsewhere():
        site.worker()
        until(lambda: site.status().waiting or original.ready())
    assert original.get(30)


def test_a_gevent_worker_signs_for_calls_after_each_reconnect(site, app_redis):
    site.options(on_contention="wait")
    worker = site.worker("gevent")
    for connects in range(1, 4):
        until(lambda connects=connects: worker.logs().count("Connected to redis") >= connects)
        with site.held_elsewhere():
            call = site.send()
            until(
                lambda: any(
                    "worker" in c.value for _, s in site.store.scan() for c in s.claims.values()
                )
            )
        site.started(call)
        site.wait_until_free()
        app_redis.restart()
    assert "greenlet.error" not in worker.logs()
