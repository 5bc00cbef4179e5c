"""A call is never dropped for one whose custom headers differ."""

import time

import pytest
from celery import chain, chord

from celery_dlock import ConfigurationError, TaskSkipped, key_status
from harness.marks import on_both_brokers, on_both_stores
from harness.processes import until

WARNING = "so none is dropped for another"


def send_for(site, org, key="k", options=None, **script):
    return site.work.apply_async([key], script, headers={"org": org}, **options or {})


@on_both_stores
@pytest.mark.parametrize("protocol", [1, 2])
def test_another_tenants_call_waits_and_the_same_tenants_is_skipped(site, protocol):
    site.configure(task_protocol=protocol)
    worker = site.worker()
    holder = send_for(site, "secret-a", gate="go")
    site.started(holder)
    with pytest.raises(TaskSkipped):
        send_for(site, "secret-a").get(30)
    others = [send_for(site, "secret-b"), send_for(site, "secret-c"), site.send()]
    site.wait_for_waiters(3)
    assert "secret" not in str(list(site.store.scan()))
    site.open("go")
    assert len({call.get(30) for call in [holder, *others]}) == 4
    assert site.most_at_once() == 1
    (warning,) = [line for line in worker.logs().splitlines() if WARNING in line]
    assert all(word in warning for word in ("'org'", "dlock_key_headers", "dlock_ignore_headers"))
    assert "secret" not in worker.logs()


@on_both_brokers
def test_tracing_times_and_ignored_headers_keep_no_call_from_being_skipped(site):
    site.configure(dlock_ignore_headers="X-Caller, user_agent")
    worker = site.worker()

    def send(number, **script):
        headers = dict.fromkeys(("traceparent", "x-caller", "periodic_task_name"), str(number))
        headers |= {"sent": time.time(), "headers": {"sentry-trace": str(number)}}
        return site.work.apply_async(["k"], script, headers=headers)

    site.started(send(1, gate="go"))
    with pytest.raises(TaskSkipped):
        send(2).get(30)
    assert WARNING not in worker.logs()


def test_another_tenants_retry_and_minimum_hold_drop_no_call(site):
    site.options("class_based", on_contention="skip", lock_key="{key}", lock_min_hold=2)
    site.worker()
    site.started(send_for(site, "a", retry=[600]))
    site.wait_until_free()
    with pytest.raises(TaskSkipped):
        send_for(site, "a").get(30)
    assert send_for(site, "b").get(30)
    spaced = site.app.tasks["class_based"]
    spaced.apply_async(["other"], headers={"org": "a"}).get(30)
    assert spaced.apply_async(["other"], headers={"org": "b"}).get(30)


@on_both_stores
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"dlock_key_headers": "Org"}, {"lock_key": None, "lock_args": ["key"]}),
        ({}, {"lock_key": "{headers[org]}:{key}"}),
    ],
)
def test_a_header_in_the_key_lets_tenants_run_side_by_side(site, settings, options):
    site.configure(**settings)
    site.options(**options, on_contention="wait")
    site.worker(slots=3)
    holders = [send_for(site, org, gate="go") for org in "ab"]
    keys = [site.started(holder).lock for holder in holders]
    later = send_for(site, "a", call=["k", {}])
    site.wait_for_waiters(1, keys[0])
    assert key_status(site.work.s("k").set(headers={"org": "b"})).key == keys[1] != keys[0]
    site.open("go")
    assert later.get(30)
    assert [note.lock for note in site.seen("start")[2:]] == [keys[0], keys[0]]


def test_a_direct_call_without_headers_is_skipped_for_any_tenants_run(site):
    site.worker()
    site.started(send_for(site, "a", sleep=10))
    with pytest.raises(TaskSkipped):
        site.work("k")


def test_a_call_that_is_republished_keeps_its_tenant(site):
    site.configure(imports=["harness.tenant_receiver"], dlock_requeue_after=0.5)
    site.worker()
    site.hold()
    call = send_for(site, "a", note_header="org")
    site.wait_for("published", 2)
    site.open("go")
    assert call.get(30)
    assert site.wait_for("header").value == "a"


@on_both_stores
def test_a_chord_with_equal_members_finishes(site):
    site.options(on_contention=None, lock_key=None)
    site.worker(slots=3)
    members = [site.work.si(key, gate="go") for key in (1, 2, 1)]
    result = chord(members, site.app.tasks["plain"].s()).delay()
    site.wait_for("start", 2)
    until(lambda: key_status(members[0]).waiting)
    site.open("go")
    assert result.get(30) == "plain"
    assert (len(site.seen("start")), site.most_at_once(key="1")) == (3, 1)


def test_only_a_call_that_others_depend_on_waits_unless_told_to_skip(site):
    site.options(on_contention=None, lock_key=None)
    site.worker()
    call, plain = site.work.si("k", gate="go"), site.app.tasks["plain"].si()
    site.hold()
    for skipped in (
        call.clone().apply_async(link_error=plain.clone()),
        chain(plain.clone(), call.clone()).delay(),
        chain(call.clone().set(on_contention="skip"), plain.clone()).delay(),
    ):
        with pytest.raises(TaskSkipped):
            skipped.get(30)
    waiting = [chain(call.clone(), plain.clone()).delay(), call.apply_async(link=plain.clone())]
    until(lambda: key_status(call).waiting == 2)
    site.open("go")
    assert all(result.get(30) for result in waiting)


@on_both_brokers
def test_one_call_can_choose_its_policy(site):
    site.options(lock_retry_delay=0.1, lock_retry_delay_max=0.2)
    site.worker()
    site.hold()
    calls = [
        site.work.apply_async(["k"], on_contention="wait"),
        site.work.s("k").set(on_contention="Wait").delay(),
        site.app.send_task("work", ["k"], on_contention="wait"),
    ]
    site.wait_for_waiters(3)
    calls.append(site.work.apply_async(["k"], on_contention="retry"))
    site.wait_for("published", 2)
    site.open("go")
    assert all(call.get(30) for call in calls)
    with pytest.raises(ConfigurationError, match="on_contention must be one of"):
        site.work.apply_async(["k"], on_contention="wiat")
