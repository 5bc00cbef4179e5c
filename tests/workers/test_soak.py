"""A short soak on each store, and proof that its checker sees what it is there to see."""

import subprocess
import sys
from pathlib import Path

import pytest
from soak.checker import check
from soak.driver import soak

in_rabbitmqs_process = pytest.mark.xdist_group("rabbitmq")

# Between them, every kind of fault that strikes a worker.
SCHEDULES = {
    "sentinel": ["kill_child", "fail_over_twice", "copy_messages", "cut_links"],
    "redlock": ["freeze_worker", "restart_server", "freeze_child", "empty_store"],
    "ensemble": ["kill_leader", "drop_connections", "freeze_main", "kill_worker", "stall_links"],
}


@in_rabbitmqs_process
@pytest.mark.parametrize("store", SCHEDULES)
def test_a_short_soak_breaks_no_promise(store, folder, rabbitmq_server):
    faults = SCHEDULES[store]
    report = soak(store, folder, rabbitmq_server.url, runs=200, faults=faults, lease=3, rate=40)
    assert not report.broken
    assert report.totals["runs"] >= 200
    assert sorted(report.faults) == sorted(faults)
    # The other stores always wait for the reply to a release.
    assert (report.totals["posted releases"] > 0) == (store == "sentinel")


@in_rabbitmqs_process
def test_the_soak_catches_a_lock_that_is_broken_on_purpose(folder, rabbitmq_server):
    faults = ["kill_child", "copy_messages"]
    url = rabbitmq_server.url
    report = soak("redlock", folder, url, runs=50, faults=faults, rate=40, broken=True)
    assert {"overlaps", "finished calls run again"} <= set(report.broken)


def test_the_checker_shares_no_code_with_the_library():
    code = "import sys, soak.checker; sys.exit(any('celery' in name for name in sys.modules))"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def note(what, at, pid=0, **fields):
    return {"what": what, "at": at, "pid": pid, **fields}


def sent(id, at=0, task="wait"):
    return [note("sent", at, id=id, task=task)]


def run(id, start, end, token, pid=1, told=False, outcome="done", **more):
    """Without an `outcome`, a run whose last sign of life is at `end`."""
    name, who = f"{id}{start}", {"id": id, "attempt": 0, **more}
    notes = [note("start", start, pid, run=name, key="k", token=token, worker=f"w{pid}", **who)]
    if not outcome:
        return [*notes, note("pulse", end, pid, run=name)]
    state = "RETRY" if outcome == "retry" else "SUCCESS"
    notes.append(note("end", end, pid, run=name, outcome=outcome, told=told))
    return [*notes, note("finished", end, pid, state=state, **who)]


def frozen(since, until, worker="w1"):
    return [note("frozen", until, worker=worker, since=since)]


def acquired(id, at, pid):
    return [note("acquired", at, pid, id=id)]


RIVAL = run("b", 15, 16, token=2, pid=2)
SKIPPED = [note("skipped", 20, id="a")]
EARLY, CHILD_DIED = sent("a", task="early_wait"), [note("child died", 20, id="a")]
AGAIN, REDELIVERED = run("a", 15, 16, 2), run("a", 15, 16, 2, redelivered=True)
HISTORIES = [
    (None, sent("a") + run("a", 10, 14, 1) + RIVAL),
    (None, sent("a", task="skip") + SKIPPED),
    ("overlaps", run("a", 10, 20, 1, told=True) + RIVAL),
    ("overlaps", run("a", 10, 20, 1, pid=9, outcome="") + RIVAL),
    ("overlaps", run("a", 10, 20, 1, told=True) + RIVAL + frozen(11, 19, "w2")),
    ("overlaps", run("a", 10, 20, 1, told=True) + RIVAL + frozen(2, 8)),
    ("overlaps", run("a", 10, 20, 1, told=True) + RIVAL + frozen(17, 19)),
    ("overlaps, tokens that fell", run("a", 10, 20, 3, told=True) + RIVAL + frozen(11, 19)),
    ("tokens that fell", run("a", 10, 14, 3) + RIVAL),
    ("tokens that fell", run("a", 10, 14, 2) + RIVAL),
    ("stale holds", run("a", 10, 20, 1, told=True) + RIVAL + frozen(11, 19)),
    ("overlaps", run("a", 10, 20, 1, told=True) + RIVAL + [note("fault", 12, name="empty_store")]),
    ("stale holds not told", run("a", 10, 20, 1) + RIVAL + frozen(11, 19)),
    ("calls lost", sent("a")),
    ("calls lost", sent("a") + SKIPPED),
    ("calls lost", sent("a") + run("a", 10, 14, 1, pid=9, outcome="")),
    ("calls lost", sent("a", task="skip") + run("a", 10, 14, 1, outcome="retry") + SKIPPED),
    ("calls lost", sent("a") + run("a", 10, 14, 1) + sent("a", 11)),
    ("calls lost", [*sent("a"), note("failed", 1, id="a", error="WorkerLostError")]),
    ("calls stopped by LockLost", [*sent("a"), note("failed", 1, id="a", error="LockLost")]),
    ("finished calls run again", run("b", 10, 14, 1, pid=9) + RIVAL),
    ("finished calls run again", run("b", 10, 14, 1, outcome="") + RIVAL),
    ("reruns after a crash", run("b", 10, 14, 1, pid=9, outcome="") + RIVAL),
    ("early acks lost in a crash", EARLY + acquired("a", 9, pid=9)),
    ("early acks lost in a crash", EARLY + CHILD_DIED),
    ("calls lost", EARLY),
    ("calls lost", EARLY + acquired("a", 9, pid=1)),
    ("calls lost", EARLY + acquired("a", 9, pid=9) + acquired("b", 10, pid=9)),
    ("calls lost", EARLY + acquired("a", 9, pid=9) + acquired("a", 10, pid=1)),
    ("calls lost", EARLY + acquired("a", 9, pid=9) + run("a", 10, 14, 1, pid=9, outcome="retry")),
    ("calls lost", sent("a") + acquired("a", 9, pid=9) + CHILD_DIED),
    ("reruns after a crash", EARLY + run("a", 10, 14, 1, pid=9) + REDELIVERED),
    ("finished calls run again", EARLY + run("a", 10, 14, 1, pid=9) + AGAIN),
    ("finished calls run again", EARLY + run("a", 10, 14, 1) + REDELIVERED),
    ("finished calls run again", sent("a") + run("a", 10, 14, 1, pid=9) + REDELIVERED),
    ("runs that hung", run("a", 1, 2, 1)[:-1]),
    ("keys left behind", [note("closing", 30, leftovers=["k"], survivors=[])]),
]


@pytest.mark.parametrize(("counts", "history"), HISTORIES)
def test_the_checker_puts_each_history_in_its_count(counts, history):
    report = check([*history, note("closing", 30, leftovers=[], survivors=[1, 2])])
    assert (", ".join(name for name, found in report.findings.items() if found) or None) == counts


@pytest.mark.parametrize("column", range(3))
def test_the_checker_sees_a_leak_but_not_a_warm_up(column):
    def usage(value):
        return [value if index == column else 1 for index in range(3)]

    samples = [{"leaks": usage(at), "warms up": usage(min(at, 20))} for at in range(100)]
    assert check(note("usage", 0, of=sample) for sample in samples).growing == ["leaks"]
