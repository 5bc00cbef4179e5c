"""What becomes of a call that is refused its key."""

import pytest

from celery_dlock.execution.decision import Action, Obstacle, Refusal, decide
from celery_dlock.leases.label import as_finishing, write_label
from celery_dlock.messages.context import ANY_CONTEXT
from celery_dlock.messages.delivery import Delivery
from celery_dlock.messages.header import Header
from celery_dlock.stores.base import Holder

SKIP, RETRY, WAIT = Action.SKIP, Action.RETRY, Action.WAIT
FOLLOW, TIME_OUT, DROP = Action.FOLLOW, Action.TIME_OUT, Action.DROP


def holder(owner="other", task="work", id="other", finishing=False, **context):
    label = write_label(task, id, context=context)
    return Holder(owner, as_finishing(label) if finishing else label, 1, 0, None)


def decision(policy="skip", holders=None, retries=0, context=None, limit=1, **more):
    delivery = Delivery("me", retries, Header(after=("sender",)), {}, False, parent_id="parent")
    holders = [holder()] if holders is None else holders
    return decide(Refusal("k", delivery, context or {}, policy, limit, holders, **more))


CLOSED = {"holders": [], "obstacles": [Obstacle("closed", 5)]}
COPY = {"obstacles": [Obstacle("closed", 5), Obstacle("a copy", action=DROP)]}
A_LOCK = {"holders": [holder("sender", task="", id="")]}
TWO_TENANTS = {"holders": [holder("1", org="a"), holder("2", org="b")], "limit": 2}

# The action under "skip", "retry" and "wait", and then under the last two when time is up.
CASES = {
    "another call holds it": ({}, SKIP, RETRY, WAIT, TIME_OUT),
    "it has queued already": ({"has_queued": True}, WAIT, WAIT, WAIT, TIME_OUT),
    "it is a retry": ({"retries": 1}, WAIT, RETRY, WAIT, TIME_OUT),
    "there are only waiters": ({"holders": []}, WAIT, RETRY, WAIT, FOLLOW),
    "a permit is free": ({"limit": 2}, WAIT, RETRY, WAIT, FOLLOW),
    "its sender holds it": ({"holders": [holder("sender")]}, *[FOLLOW] * 4),
    "its parent holds it": ({"holders": [holder(id="parent")]}, *[FOLLOW] * 4),
    "its original holds it": ({"holders": [holder(id="me")]}, *[FOLLOW] * 4),
    "the holder is finishing": ({"holders": [holder(finishing=True)]}, *[FOLLOW] * 4),
    "it was sent under a Lock": (A_LOCK, WAIT, RETRY, WAIT, TIME_OUT),
    "another tenant holds it": ({"context": {"org": "a"}}, WAIT, RETRY, WAIT, TIME_OUT),
    "so does its own": ({**TWO_TENANTS, "context": {"org": "b"}}, SKIP, RETRY, WAIT, TIME_OUT),
    "it has no tenant": ({**TWO_TENANTS, "context": ANY_CONTEXT}, SKIP, RETRY, WAIT, TIME_OUT),
    "a claim closes it": (CLOSED, SKIP, RETRY, WAIT, TIME_OUT),
    "it is a copy of a finished run": (COPY, *[DROP] * 4),
}


@pytest.mark.parametrize("case", CASES)
def test_the_action(case):
    given, *in_time, out_of_time = CASES[case]
    assert [decision(policy, **given).action for policy in ("skip", "retry", "wait")] == in_time
    for policy in "retry", "wait":
        assert decision(policy, **given, is_out_of_time=True).action is out_of_time


def test_a_key_is_closed_until_the_last_claim_lapses():
    obstacles = [Obstacle("first", 2), Obstacle("second", 7), Obstacle("third", 3)]
    assert decision("wait", obstacles=obstacles)[:4] == (WAIT, "k", "first", 7)


def test_another_tenants_claim_skips_no_call_and_the_header_is_named():
    obstacle = Obstacle("closed", 5, {"org": "a", "user": "u"})
    found = decision(obstacles=[obstacle], context={"org": "b", "user": "u"})
    assert (found.action, found.differs_in) == (WAIT, ["org"])


@pytest.mark.parametrize(
    ("holders", "start", "end"),
    [
        ([], "awaited by others", ""),
        ([holder(id="7")], "held by work[7] on ", ")"),
        ([holder(task="", id=""), holder("2"), holder("3")], "held by a Lock on ", " and 2 more"),
    ],
)
def test_the_reason_names_the_holder(holders, start, end):
    reason = decision(holders=holders).reason
    assert reason.startswith(start) and reason.endswith(end)
