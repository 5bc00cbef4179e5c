"""`unique=True`: duplicates are dropped when they are sent."""

import multiprocessing

import pytest
from celery import chain
from celery.signals import after_task_publish
from kombu.exceptions import OperationalError

from harness.app import create_app
from harness.marks import on_both_stores, on_rabbitmq
from harness.processes import until
from harness.proxy import Proxy


@pytest.fixture(autouse=True)
def _unique(site):
    site.options(unique=True)


def queued(site):
    return site.broker.client.llen(site.conf["task_default_queue"])


def send_many(folder, conf, count):
    work = create_app(folder, conf).tasks["work"]
    return {work.delay("k").id for _ in range(count)}


@on_both_stores
def test_ten_thousand_equal_sends_make_one_message_for_each_racer_at_most(site):
    site.configure(dlock_lease=60)
    with multiprocessing.get_context("spawn").Pool(4) as senders:
        ids = set().union(*senders.starmap(send_many, [(site.folder, site.conf, 2500)] * 4))
    assert 1 <= len(ids) == queued(site) <= 4
    site.worker(slots=1)
    assert all(site.app.AsyncResult(id).get(30) for id in ids)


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
    site.wait_for_line(1)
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
    assert not list(site.store.survey())
    assert site.send().id != first.id


@on_both_stores
def test_a_revoke_frees_the_claim_even_with_no_worker(site):
    revoked = site.send()
    revoked.revoke()
    assert site.send().id != revoked.id


@on_both_stores
def test_a_purged_or_expired_call_blocks_for_a_bounded_time(site):
    site.options(unique_for=2)
    purged = site.send()
    site.app.control.purge()
    assert site.send().id == purged.id
    until(lambda: site.send().id != purged.id)
    expiring = site.work.apply_async(["other"], countdown=600, expires=0.5)
    until(lambda: site.work.apply_async(["other"], countdown=600).id != expiring.id)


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
