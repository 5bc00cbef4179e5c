"""The simulator finds no fault in the library, and finds each one that is planted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulator import faults
from simulator.observer import IN_THE_WAY, LOST, STUCK, TWICE, TWO_AT_ONCE
from simulator.schedule import report, run_schedule, run_schedules

from celery_dlock.execution import attempt, decision
from celery_dlock.features.redelivery import Redelivery
from celery_dlock.features.unique import Unique
from celery_dlock.leases import manager
from celery_dlock.worker import admission
from celery_dlock.worker.states import _RULES, Effect, transition

SEEDS = range(5000)
SEEDS_FOR_A_BUG = range(3000)


@pytest.mark.timeout(600)
def test_all_promises_hold_under_every_fault_and_rule():
    reached, failures = run_schedules(SEEDS)
    for seed in failures:
        pytest.fail(report(seed, run_schedule(seed)), pytrace=False)
    assert [fault for fault in faults.ALL if not reached["fault", fault]] == []
    for sources, event, *_ in _RULES:
        assert any(reached[state, event] for state in sources), (sources, event)


def test_a_seed_gives_the_same_trace_in_any_process():
    script = (
        "from simulator.schedule import *\n"
        "for seed in range(100): print(report(seed, run_schedule(seed)))"
    )
    # Backwards, so that what one schedule left behind would show in another.
    here = [report(seed, run_schedule(seed)) for seed in reversed(range(100))]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    for hash_seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": path}
        there = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert there.splitlines() == "\n".join(reversed(here)).splitlines()


def change_effects(patch, change):
    def changed(state, event):
        target, effects = transition(state, event)
        return target, change(event, effects)

    patch.setattr(admission, "transition", changed)


def a_holder_trusts_its_lease_for_too_long(patch):
    patch.setattr(manager, "TRUST_FOR", 1.25)


def a_call_never_leaves_the_wait_queue(patch):
    change_effects(patch, lambda event, effects: [e for e in effects if e is not Effect.DEQUEUE])


def a_message_is_acknowledged_before_it_is_republished(patch):
    def early(event, effects):
        return (Effect.ACKNOWLEDGE, *effects) if Effect.REPUBLISH in effects else effects

    change_effects(patch, early)


def an_original_may_always_give_up(patch):
    patch.setattr(Unique, "may_give_up", lambda *_: True)


def a_call_is_skipped_for_another_tenant(patch):
    patch.setattr(decision, "differences", lambda *_: [])


def a_finished_run_leaves_no_record(patch):
    patch.setattr(Redelivery, "claims_at_end", lambda *_: ())


def a_waiter_counts_against_the_prefetch(patch):
    change_effects(patch, lambda event, effects: [e for e in effects if e is not Effect.SET_ASIDE])


def a_call_waits_in_its_slot(patch):
    def acquire(self, *args):
        while (refusal := real(self, *args)) and refusal.closed_for:
            attempt.sleep(refusal.closed_for)
        return refusal

    real = attempt.Attempt.acquire
    patch.setattr(attempt.Attempt, "acquire", acquire)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (a_holder_trusts_its_lease_for_too_long, TWO_AT_ONCE),
        (a_call_never_leaves_the_wait_queue, STUCK),
        (a_message_is_acknowledged_before_it_is_republished, LOST),
        (an_original_may_always_give_up, LOST),
        (a_call_is_skipped_for_another_tenant, LOST),
        (a_finished_run_leaves_no_record, TWICE),
        (a_waiter_counts_against_the_prefetch, IN_THE_WAY),
        (a_call_waits_in_its_slot, IN_THE_WAY),
    ],
)
def test_a_planted_bug_is_caught(plant, promise):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        for seed in SEEDS_FOR_A_BUG:
            if (world := run_schedule(seed)).failure and world.failure[0] == promise:
                break
    text = report(seed, world)
    assert f"Seed {seed} breaks '{promise}'" in text
    assert f'make simulate ARGS="--seed {seed} --schedules 1"' in text
    assert not run_schedule(seed).failure
