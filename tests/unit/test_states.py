"""What holds for every state of a call and every event."""

from itertools import product

import pytest

from celery_dlock.worker.driver import Driver
from celery_dlock.worker.states import (
    ASKING,
    FINAL,
    IN_POOL,
    WAITING,
    Effect,
    Event,
    State,
    transition,
)

STEPS = [(state, event, *transition(state, event)) for state, event in product(State, Event)]
DISPATCHES = {Effect.DISPATCH_AT_ONCE, Effect.DISPATCH, Effect.CHECK_TIMEOUT}


def causes_of(effect):
    return {(state, event) for state, event, _, effects in STEPS if effect in effects}


def ways_into(*targets):
    return {(state, event) for state, event, to, _ in STEPS if to in targets and to is not state}


def reachable(start, begun_by=(), ended_by=()):
    """Each state that a call can get to, and whether what those effects begin is then in force."""
    found = [(start, False)]
    for state, was_in_force in found:
        for event in Event:
            target, effects = transition(state, event)
            is_in_force = was_in_force
            for effect in effects:
                is_in_force = effect in begun_by or (is_in_force and effect not in ended_by)
            if (target, is_in_force) not in found:
                found.append((target, is_in_force))
    return set(found)


def test_a_final_state_never_changes():
    assert {to for state, _, to, _ in STEPS if state in FINAL and to is not state} == set()


def test_an_event_that_changes_no_state_has_no_effect():
    assert [(state, event) for state, event, to, effects in STEPS if to is state and effects] == []


def test_every_state_can_be_reached_and_every_event_has_a_rule():
    assert {state for state, _ in reachable(State.ARRIVED)} == set(State)
    assert {event for _, event in ways_into(*State)} == set(Event)


@pytest.mark.parametrize("state", sorted(set(State) - FINAL, key=str))
def test_a_call_can_still_run_or_be_settled_until_its_state_is_final(state):
    assert {later for later, _ in reachable(state)} >= FINAL


def test_a_message_is_acknowledged_only_if_skipped_dropped_or_published_again():
    assert causes_of(Effect.ACKNOWLEDGE) == {
        *product(IN_POOL, [Event.SKIP, Event.DROP]),
        (State.REPUBLISHING, Event.PUBLISHED),
    }
    assert causes_of(Effect.REPORT_SKIP) == set(product(IN_POOL, [Event.SKIP]))


def test_a_call_is_settled_only_with_an_acknowledgement_by_us_or_by_celery():
    by_celery = ways_into(State.SETTLED) - causes_of(Effect.ACKNOWLEDGE)
    assert {event for _, event in by_celery} == {Event.REVOKE}


def test_a_call_that_is_returned_is_restored_to_the_broker():
    while_in_pool = {(State.ON_TURN, Event.DISCONNECT)}
    assert causes_of(Effect.RESTORE) == ways_into(State.RETURNED) | while_in_pool


def test_a_call_starts_only_in_the_pool_and_gets_there_only_by_a_dispatch():
    assert ways_into(State.STARTED) == set(product(IN_POOL, [Event.START]))
    assert ways_into(*ASKING) == set().union(*map(causes_of, DISPATCHES))
    assert not {state for state, _ in ways_into(*ASKING)} & IN_POOL


def test_a_disconnect_returns_a_call_unless_the_pool_may_be_starting_it():
    for state in set(State) - FINAL:
        expected = State.RECALLED if state in IN_POOL else State.RETURNED
        assert transition(state, Event.DISCONNECT).state is expected
    assert causes_of(Effect.RECALL) == ways_into(State.RECALLED)


def test_every_answer_of_the_pool_takes_a_call_out_of_it():
    refusals = [Event.MUST_WAIT, Event.KEY_CLOSED, Event.MUST_BACK_OFF, Event.STORE_DOWN]
    answers = product(IN_POOL, [Event.START, Event.SKIP, Event.DROP, *refusals])
    assert [answer for answer in answers if transition(*answer).state in IN_POOL] == []


def test_no_entry_is_left_behind_in_the_wait_queue():
    found = reachable(State.ARRIVED, {Effect.ENQUEUE}, {Effect.DEQUEUE})
    assert found == {(state, state in (State.QUEUED, State.ON_TURN)) for state in State}


def test_a_call_is_set_aside_exactly_while_it_waits():
    found = reachable(State.ARRIVED, {Effect.SET_ASIDE}, {*DISPATCHES, Effect.FORGET})
    assert found == {(state, state in WAITING) for state in State}


def test_a_call_that_will_not_run_here_is_forgotten():
    assert causes_of(Effect.FORGET) == ways_into(State.SETTLED, State.RETURNED)


def test_a_call_that_is_republishing_has_been_given_to_the_republisher():
    assert causes_of(Effect.REPUBLISH) == ways_into(State.REPUBLISHING)


@pytest.mark.parametrize("effect", Effect)
def test_each_effect_is_used_and_has_its_method_on_the_driver(effect):
    assert causes_of(effect)
    assert callable(getattr(Driver, effect.name.lower()))
