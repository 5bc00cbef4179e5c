"""The features' hooks, called by attempts over the memory store."""

import pytest
from celery import Celery

from celery_dlock import LockedTask
from celery_dlock.config.runtime import runtime_of
from celery_dlock.execution.attempt import Attempt
from celery_dlock.execution.decision import Action
from celery_dlock.execution.feature import FEATURES, feature_of, kind_of, signed_claim
from celery_dlock.features import revocation
from celery_dlock.features.unique import queued
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import Claim

RUNS = None
REDELIVERED = {"delivery_info": {"redelivered": True}}
UNIQUE = {"dlock": {"send": "s", "call": "c", "key": "k"}}


@pytest.fixture
def app(dlock):
    return Celery(set_as_current=False)


@pytest.fixture
def store(app):
    return runtime_of(app).leases.store


def task_of(app, name="work", **options):
    options.setdefault("on_contention", "skip")

    @app.task(base=LockedTask, name=name, shared=False, lock_key="k", **options)
    def task(): ...

    return task


def attempt(task, id="first", has_tried=False, in_pool_queue=0, **request):
    request = {"dlock": {"send": "s"}} | request
    return Attempt(task, Delivery.of_message(id, request, has_tried, in_pool_queue), (), {})


def outcome(task, is_finished=True, **message):
    """Take one delivery from its acquire request to its end."""
    one = attempt(task, **message)
    decision = one.acquire()
    one.end(is_finished and (not decision or decision.action is Action.SKIP))
    return decision and decision.action


def kinds(store):
    return {kind_of(name) for _, snapshot in store.scan() for name in snapshot.claims}


def test_no_two_features_own_one_kind_of_claim():
    owned = [kind for feature in FEATURES for kind in feature.claims]
    assert len(owned) == len(set(owned))


def test_a_claim_of_a_later_release_closes_the_key_until_it_lapses():
    assert feature_of("novel-1").obstacle(None, Claim("novel-1", "", 5)).lasts == 5


@pytest.mark.parametrize(
    ("options", "original", "copy"),
    [
        ({}, {}, RUNS),
        ({"acks_late": True}, {}, Action.DROP),
        ({"acks_late": True}, {"is_finished": False}, RUNS),
        ({"rate_limit": "1/s"}, {}, Action.DROP),
        ({}, REDELIVERED, Action.DROP),
        ({}, {"eta": "2027-01-01T00:00:00"}, Action.DROP),
        ({}, {"has_tried": True}, Action.DROP),
        ({}, {"in_pool_queue": 3600}, Action.DROP),
    ],
)
def test_a_finished_run_that_can_have_copies_leaves_a_record(app, options, original, copy):
    task = task_of(app, **options)
    assert outcome(task, **original) is RUNS
    assert outcome(task, **REDELIVERED) is copy


@pytest.mark.parametrize(
    ("first", "second", "action"),
    [
        ({}, {}, Action.DROP),
        ({}, {"dlock": {"send": "another"}}, RUNS),
        ({}, {"retries": 1}, RUNS),
        ({}, {"x-death": [{"reason": "rejected"}]}, RUNS),
        ({"dlock": {}}, {"dlock": {}}, RUNS),
        ({"dlock": {}}, {"dlock": {}, **REDELIVERED}, Action.DROP),
        ({"dlock": {}, **REDELIVERED}, {"dlock": {}}, Action.DROP),
    ],
)
def test_which_messages_with_one_task_id_are_copies(app, first, second, action):
    task = task_of(app, acks_late=True)
    assert [outcome(task, **first), outcome(task, **second)] == [RUNS, action]


@pytest.mark.parametrize(
    ("options", "later", "action"),
    [
        ({}, {"id": "fresh"}, Action.SKIP),
        ({}, {"id": "fresh", "org": "another"}, Action.WAIT),
        ({}, {"id": "fresh", "retries": 1}, RUNS),
        ({}, {"id": "child", "parent_id": "first"}, RUNS),
        ({}, REDELIVERED, RUNS),
        ({}, {}, RUNS),
        ({}, {"dlock": {"send": "again"}, "has_tried": True}, Action.SKIP),
        ({"acks_late": True}, {"id": "crashed", **REDELIVERED}, RUNS),
        ({"acks_late": True, "on_contention": "wait"}, {"id": "x", **REDELIVERED}, Action.WAIT),
    ],
)
def test_whom_a_minimum_hold_keeps_out(app, options, later, action):
    task = task_of(app, lock_min_hold=600, **options)
    assert [outcome(task), outcome(task, **later)] == [RUNS, action]


def test_under_a_limit_a_copy_waits_for_its_original_and_runs_if_that_dies(app, store):
    task = task_of(app, acks_late=True, lock_limit=3)
    original = attempt(task)
    assert original.acquire() is RUNS
    assert outcome(task, **REDELIVERED) is Action.FOLLOW
    assert outcome(task, id="another") is RUNS
    store.release("k", original.hold.owner)
    assert [outcome(task, **REDELIVERED) for _ in range(3)] == [Action.FOLLOW, RUNS, Action.DROP]
    assert kinds(store) == {"done"}


def test_a_minimum_hold_leaves_the_key_open_to_other_tasks(app):
    assert [outcome(task_of(app, name, lock_min_hold=600), id=name) for name in "ab"] == [RUNS] * 2


def keep_for_retry(task, store):
    name, label = f"retry-{task.lock_options.tag}", attempt(task).label
    claims = [signed_claim(name, "owner", label, 600)]
    store.write("k", claims)
    revocation.write_pointer(store, "first", "k", [name], 600)


@pytest.mark.parametrize(
    ("later", "action"),
    [
        ({}, Action.SKIP),
        ({"org": "another"}, RUNS),
        ({"parent_id": "first"}, RUNS),
        ({"dlock": {"policy": "wait"}}, RUNS),
    ],
)
def test_whom_the_claim_of_a_retry_keeps_out(app, store, later, action):
    keep_for_retry(task := task_of(app), store)
    assert outcome(task, id="fresh", **later) is action
    assert kinds(store) == {"retry", "pointer"}


def test_a_retry_removes_its_claim_as_it_starts(app, store):
    keep_for_retry(task := task_of(app), store)
    assert attempt(task, retries=1).acquire() is RUNS
    assert kinds(store) == set()


def queue_unique(store, id="first", **terms):
    claims = [Claim("queued-c", f"0 {id}", 600)]
    claims.append(queued.terms_claim("c", id, queued.Terms(**terms), 600))
    store.write("k", claims)
    revocation.write_pointer(store, id, "k", queued.names_of("c"), 600)


@pytest.mark.parametrize(("owner", "left"), [("first", set()), ("later", {"queued", "terms"})])
@pytest.mark.parametrize("ending", ["starts", "is skipped", "is revoked"])
def test_a_unique_call_removes_its_own_claims_and_no_later_calls(app, store, ending, owner, left):
    task = task_of(app, unique=True)
    queue_unique(store)
    queue_unique(store, owner)
    if ending == "is revoked":
        revocation.remove_claims(store, "first")
    elif ending == "starts":
        assert attempt(task, **UNIQUE).acquire() is RUNS
    else:
        assert attempt(task, "holder").acquire() is RUNS
        assert outcome(task, **UNIQUE) is Action.SKIP
    assert kinds(store) - {"pointer"} == left
    assert not store.read("id:first", ["pointer"]).claims


@pytest.mark.parametrize(
    ("policy", "action"), [("skip", Action.WAIT), ("wait", Action.FOLLOW)], ids=["skip", "timeout"]
)
def test_a_unique_call_that_must_run_does_not_give_up(app, store, policy, action):
    task = task_of(app, unique=True, on_contention=policy)
    queue_unique(store, must_run=True)
    assert attempt(task, "holder").acquire() is RUNS
    assert attempt(task, **UNIQUE).acquire(is_out_of_time=policy == "wait").action is action
    assert "queued" in kinds(store)
