"""skip, retry and wait, on real workers."""

import datetime
import decimal
import json
import uuid

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_dlock import Lock, LockTimeout, TaskSkipped
from harness.marks import on_both_brokers, on_both_stores, on_pools, on_rabbitmq, on_zookeeper
from harness.processes import until


def assert_skipped(result):
    with pytest.raises(TaskSkipped) as caught:
        result.get(30)
    until(lambda: result.state == "REVOKED")
    return str(caught.value)


@on_both_stores
@on_pools("prefork", "threads", "gevent", "solo")
def test_each_policy_keeps_two_workers_apart(site, pool):
    site.options("class_based", on_contention="wait", lock_key="{key}")
    site.options("forgetful", on_contention="retry", lock_key="{key}", lock_retry_delay=0.05)
    site.options("forgetful", lock_retry_delay_max=0.2)
    site.workers(2, pool)
    with site.held_elsewhere():
        assert_skipped(site.send())
    names = ["class_based", "forgetful"] * 6
    for result in [site.app.tasks[name].delay("k", sleep=0.02) for name in names]:
        result.get(30)
    tokens = [note.token for note in site.seen("start")]
    assert len(tokens) == 12
    assert tokens == sorted(set(tokens))
    assert site.most_at_once() == 1


@on_both_stores
@on_both_brokers
def test_a_skip_is_quiet_and_releases_nothing(site):
    worker = site.worker()
    holder = site.hold()
    second = site.work.apply_async(["k"], link_error=site.app.tasks["errback"].s())
    assert holder.id in assert_skipped(second)
    assert_skipped(site.app.send_task("work", ["k"]))
    assert site.send("another key").get(30)
    site.open("go")
    holder.get(30)
    assert site.send().get(30)
    assert not site.seen("errback") + site.seen("on_failure")
    about_it = [line for line in worker.logs().splitlines() if second.id in line]
    assert ["received" in about_it[0], "INFO" in about_it[1], len(about_it)] == [True, True, 2]
    assert "Traceback" not in worker.logs()


def test_a_redis_broker_is_all_the_set_up(site):
    site.configure(dlock_url=None, dlock_lease=None, dlock_prefix=None)
    workers = site.workers(2, slots=1, worker_prefetch_multiplier=1, task_acks_late=True)
    site.hold()
    assert_skipped(site.send())
    assert site.broker.client.exists("dlock:lock:k")
    assert workers[0].logs().count(f"Locks are in {site.broker.url}, prefix 'dlock'") == 1


def test_a_message_from_another_language_is_locked(site):
    site.worker()
    site.hold()
    queue = site.conf["task_default_queue"]
    with site.app.producer_or_acquire() as producer:
        producer.publish([["k"], {}, {}], routing_key=queue, headers={"task": "work", "id": "two"})
        producer.publish({"task": "work", "id": "one", "args": ["k"]}, routing_key=queue)
    assert_skipped(site.app.AsyncResult("two"))
    assert_skipped(site.app.AsyncResult("one"))


def test_a_malformed_message_fails_and_the_worker_lives(site):
    site.options(on_contention="wait")
    site.worker("solo")
    headers = {"task": "work", "id": "bad", "dlock": {"rank": "../x", "after": 1, "tries": "x"}}
    with site.app.producer_or_acquire() as producer:
        producer.publish([5, {}, {}], routing_key=site.conf["task_default_queue"], headers=headers)
    with pytest.raises(TypeError):
        site.app.AsyncResult("bad").get(30)
    assert site.send().get(30)


def test_sender_and_worker_agree_on_keys(site):
    site.options(lock_key=None)
    site.worker(env={"PYTHONHASHSEED": 7})
    now = datetime.datetime.now(datetime.timezone.utc)
    values = [uuid.uuid4(), now, decimal.Decimal("1.50"), (1, 2), "żółć", {10: b"\xff", 9: None}]
    for value in values:
        assert site.started(site.send(value)).lock == site.status(site.work.s(value)).key


def test_the_key_follows_the_real_signature_through_wrappers(site):
    site.worker()
    typed = site.app.tasks["typed"]
    site.started(typed.delay({"number": 1}))
    assert_skipped(typed.delay(region="eu", order={"number": 1}))
    site.started(typed.delay({"number": 1}, "us"))


@pytest.mark.parametrize("name", ["context_first", "context_last", "forgetful"])
def test_another_base_class_neither_bypasses_nor_leaks_the_lock(site, name):
    site.worker()
    task = site.app.tasks[name]
    first = task.delay("k", gate="go")
    key = site.started(first).lock
    assert_skipped(task.delay("k", gate="go"))
    with pytest.raises(TaskSkipped):
        task("k", gate="go")
    site.open("go")
    assert first.get(30) == "pushed"
    site.wait_until_free(key)


def test_a_skip_ends_every_canvas(site):
    site.worker(slots=3)
    site.hold()
    work, plain = site.work, site.app.tasks["plain"]
    assert_skipped(chain(work.si("k"), plain.s(tag="after"), plain.s(tag="after")).delay())
    members = group(work.si("k"), work.si("free")).delay()
    assert_skipped(members.results[0])
    assert members.results[1].get(30)
    body = chord([work.si("k"), work.si("other")], plain.s(tag="after")).delay()
    with pytest.raises(ChordError):
        site.app.AsyncResult(body.id).get(30)
    with pytest.raises(TaskSkipped):
        (work.si("k") | group(plain.si(), plain.si())).delay().results[1].get(30)
    quiet = (work.si("k").set(ignore_result=True) | plain.si()).delay()
    assert_skipped(site.app.AsyncResult(quiet.id))
    inner = work.si("k") | group(plain.si(), plain.si()) | plain.si()
    outer = chord([inner, work.si("other")], plain.si()).delay()
    with pytest.raises((TaskSkipped, ChordError)):
        site.app.AsyncResult(outer.id).get(30)
    assert not site.seen("plain")


@pytest.mark.parametrize("backend", ["redis", "cache"])
@pytest.mark.parametrize("members", [1, 2])
def test_a_skip_fails_the_chord_that_its_chain_ends_in(site, backend, members):
    # A cache in the worker's memory, which counts a chord's members in another way than Redis.
    settings = {"result_backend": "cache+memory://"} if backend == "cache" else {}
    site.worker("solo", **settings)
    with site.held_elsewhere():
        site.app.send_task("start_chord", [members], ignore_result=True)
        failure = site.wait_for("chord_failed")
    assert "TaskSkipped" in failure.error
    assert not site.seen("plain")


@pytest.mark.parametrize("ignore_result", [False, True])
@pytest.mark.parametrize("shape", [chain, group])
def test_a_skip_keeps_the_results_of_later_links_that_have_run_before(site, shape, ignore_result):
    site.worker("solo")
    plain = site.app.tasks["plain"]
    plain.apply_async(task_id="succeeded").get(30)
    # Celery's Redis backend protects a success by itself, but not a failure.
    plain.apply_async(kwargs={"fail": 1}, task_id="failed").get(30, propagate=False)
    ids = ["succeeded", "failed", "new"]
    later = shape([plain.si().set(task_id=task_id) for task_id in ids])
    with site.held_elsewhere():
        (site.work.si("k").set(ignore_result=ignore_result) | later).delay()
        # The only slot takes this once the whole skip is stored.
        plain.delay().get(30)
    states = [site.app.backend.get_task_meta(task_id, cache=False)["status"] for task_id in ids]
    assert states == ["SUCCESS", "FAILURE", "REVOKED"]


@on_both_stores
def test_a_holder_never_shuts_out_its_successors(site):
    site.worker(slots=3)
    work = site.work

    link = chain(work.si("chain", linger="chain"), work.si("chain")).delay()
    site.wait_for_waiters(1, "chain")
    site.open("chain")
    assert link.get(30)

    site.send("result", linger="result").get(30)
    after_result = site.send("result")
    site.wait_for_waiters(1, "result")
    site.open("result")
    assert after_result.get(30)

    site.send("sent", send={}, gate="sent")
    site.wait_for_waiters(1, "sent")
    site.open("sent")
    assert site.app.AsyncResult(site.wait_for("sent").id).get(30)

    with Lock("lock", app=site.app):
        from_lock = site.send("lock")
        site.wait_for_waiters(1, "lock")
    assert from_lock.get(30)

    assert site.send("replaced", replace={"tag": "replacement"}).get(30)
    assert site.send("retried", retry=[0, 0]).get(30)
    assert {site.most_at_once(key=note.key) for note in site.seen("start")} == {1}


def test_the_key_is_released_on_every_way_out(site):
    site.options(acks_late=True)
    site.configure(dlock_lease=60)
    site.worker()
    assert site.send("requeued", requeue=True).get(20)
    with pytest.raises(ValueError, match="as told"):
        site.send("failed", fail=1).get(20)
    site.started(site.send("retried", retry=[60]))
    for key in "requeued", "failed", "retried":
        until(lambda key=key: not site.status(key).holders, 20)


@on_both_brokers
def test_retry_keeps_the_canvas_and_spends_no_retries(site):
    site.options(on_contention="retry", max_retries=1, lock_retry_delay=0.02)
    site.options(lock_retry_delay_max=0.05)
    worker = site.worker()
    site.hold()
    link = chain(site.work.si("k", tag="late", retry=[0]), site.app.tasks["plain"].s()).delay()
    until(lambda: worker.logs().count(f"[{link.parent.id}] received") > 8)
    site.open("go")
    assert link.get(30) == "plain"
    assert [note.retries for note in site.seen("start", tag="late")] == [0, 1]


def test_retrying_contenders_do_not_multiply_and_keep_their_routing(site):
    site.options(on_contention="retry", lock_retry_delay=0.02, lock_retry_delay_max=0.05)
    worker = site.worker(arguments=["-Q", "side"])
    site.started(site.work.apply_async(["k"], {"gate": "go"}, queue="side"))
    options = {"queue": "side", "priority": 3, "expires": 600}
    ids = {site.app.send_task("work", ["k"], **options).id for _ in range(5)}
    until(lambda: worker.logs().count("received") > 50)

    def five_messages():
        # The old message goes just after its successor comes, so there may be a sixth for a moment.
        both = site.broker.client.pipeline().lrange("side\x06\x163", 0, -1).hvals("unacked")
        queued, delivered = both.execute()
        found = [*map(json.loads, queued), *(json.loads(message)[0] for message in delivered)]
        return found if len(found) == 5 else None

    messages = until(five_messages)
    assert {message["headers"]["id"] for message in messages} <= ids
    assert all(m["headers"]["expires"] and m["properties"]["priority"] == 3 for m in messages)


@pytest.mark.parametrize("policy", ["retry", "wait"])
@on_both_stores
def test_a_timeout_is_an_ordinary_failure(site, policy):
    site.options(on_contention=policy, lock_wait_timeout=0.5, autoretry_for=(Exception,))
    site.worker()
    site.hold()
    result = site.work.apply_async(["k"], {"tag": "late"}, link_error=site.app.tasks["errback"].s())
    with pytest.raises(LockTimeout):
        result.get(30)
    assert site.wait_for("errback").error == site.wait_for("on_failure").error == "LockTimeout"
    assert "late" not in site.tags()
    site.wait_for_waiters(0)


@on_both_stores
def test_a_lock_error_in_a_child_reaches_the_caller(site):
    site.worker(slots=2)
    site.hold()
    with pytest.raises(TaskSkipped):
        site.send("outer", call=["k", {}]).get(30)
    assert site.send("outer", call=["outer", {}]).get(30)


def test_an_argument_with_no_stable_form_fails_the_call(site):
    site.configure(task_serializer="pickle", accept_content=["pickle", "json"])
    site.options(lock_key=None, on_contention="wait")
    site.worker()
    with pytest.raises(ValueError, match=r"no stable form \(range\).*lock_key"):
        site.send(range(3)).get(30)
    assert not site.seen("start")


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"on_contention": "queue"}, {}, "Task work: on_contention must be one of 'skip'"),
        ({}, {"dlock_url": "etcd://x"}, "dlock_url must start with one of redis://"),
    ],
)
def test_a_wrong_option_stops_the_worker(site, options, settings, message):
    site.options(**options)
    worker = site.celery("worker", **settings)
    assert worker.wait() != 0
    assert message in worker.logs()


@on_zookeeper
def test_children_lock_through_the_session_that_the_main_process_opened(site):
    site.options(on_contention="wait")
    site.worker(arguments=["--max-tasks-per-child", 1])
    calls = [site.send(sleep=0.01) for _ in range(3)]
    calls += [site.app.tasks["with_lock"].delay("k", sleep=0.01) for _ in range(3)]
    for result in calls:
        result.get(60)
    assert (len(site.seen("start")), site.most_at_once()) == (6, 1)


@on_rabbitmq
def test_with_rabbitmq_the_result_backend_is_the_store(site):
    site.configure(dlock_url=None)
    site.worker()
    site.hold()
    assert site.backend.client.exists(f"{site.conf['dlock_prefix']}:lock:k")
