"""Reads a history and counts broken promises. It imports nothing of the library.

A run lasts from its start to the last note that it wrote, so a kill needs no time of death.
"""

import bisect
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BROKEN = (
    "overlaps",
    "tokens that fell",
    "calls lost",
    "finished calls run again",
    "keys left behind",
    "stale holds not told",
    "runs that hung",
)
APART = (
    "reruns after a crash",
    "early acks lost in a crash",
    "stale holds",
    "calls stopped by LockLost",
)
# A hold is granted a moment before its body starts, and a freeze can come between the two.
GRANT_TO_START = 1.0
# From the end of a body until Celery is through with it, however busy the machine.
END_TO_FINISH = 20
# How much memory in MiB, how many threads and how many descriptors still count as flat.
FLAT = (4, 2, 8)


@dataclass(eq=False)
class Run:
    id: str
    attempt: int
    key: str
    token: int
    worker: str
    pid: int
    start: float
    last: float
    redelivered: bool = False
    outcome: str = ""
    """Empty if the process died in the body."""
    told: bool = False


@dataclass
class Report:
    totals: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    findings: dict = field(default_factory=lambda: {name: [] for name in BROKEN + APART})
    usage: dict = field(default_factory=dict)
    """For each kind of process: its usage in the second quarter of the soak, and in the last."""

    @property
    def broken(self):
        return {name: self.findings[name] for name in BROKEN if self.findings[name]}

    @property
    def growing(self):
        return [
            name
            for name, (early, late) in self.usage.items()
            if any(b - a > allowed for a, b, allowed in zip(early, late, FLAT, strict=True))
        ]


def check(notes):
    return _Checker(notes).report


class _Checker:
    def __init__(self, notes):
        self.report = Report()
        self._runs = {}
        self._notes = defaultdict(list)
        self._last_sign_of = {}
        self._busy_with, self._last_taken_by = {}, {}
        for note in notes:
            self._take(note)
        self._runs_of = _grouped(sorted(self._runs.values(), key=_start), lambda run: run.id)
        self._survivors = {pid for note in self._notes["closing"] for pid in note["survivors"]}
        self._early = {n["id"] for n in self._notes["sent"] if n["task"].startswith("early")}
        for runs in _grouped(self._runs.values(), lambda run: run.key).values():
            self._check_key(sorted(runs, key=_start))
        self._check_calls()
        self._check_repeats()
        self._check_hangs()
        self._sum_up()

    def _take(self, note):
        what, at, pid = note["what"], note["at"], note["pid"]
        self._last_sign_of[pid] = max(at, self._last_sign_of.get(pid, 0))
        if what == "acquired":
            self._busy_with[pid], self._last_taken_by[note["id"]] = note["id"], pid
        elif what == "finished":
            self._busy_with.pop(pid, None)
        if what == "start":
            fields = (note[name] for name in ("id", "attempt", "key", "token", "worker"))
            self._runs[note["run"]] = Run(*fields, pid, at, at, note.get("redelivered", False))
        elif what not in ("pulse", "end"):
            self._notes[what].append(note)
        elif run := self._runs.get(note["run"]):
            run.last = at
            if what == "end":
                run.outcome, run.told = note["outcome"], note["told"]

    def _find(self, name, example):
        self.report.findings[name].append(example)

    def _check_key(self, runs):
        stale, running, highest = set(), [], None
        for run in runs:
            running = [other for other in running if other.last > run.start]
            pairs = [("overlaps", other) for other in running]
            if highest and run.token <= highest.token:
                pairs.append(("tokens that fell", highest))
            else:
                highest = run
            for name, other in pairs:
                older, newer = sorted((other, run), key=lambda each: each.token)
                if older.token < newer.token and self._was_made_stale(older, newer):
                    stale.add(older)
                else:
                    self._find(name, (other, run))
            running.append(run)
        for run in stale:
            was_told = run.told or (not run.outcome and run.pid not in self._survivors)
            self._find("stale holds" if was_told else "stale holds not told", run)

    def _was_made_stale(self, older, newer):
        """By a freeze that struck while `older` held, and before `newer` did."""
        freezes = [note for note in self._notes["frozen"] if note["worker"] == older.worker]
        return any(
            note["since"] < min(older.last, newer.start)
            and note["at"] > older.start - GRANT_TO_START
            for note in freezes
        )

    def _check_calls(self):
        skipped = {note["id"] for note in self._notes["skipped"]}
        stopped = {note["id"] for note in self._notes["failed"] if note["error"] == "LockLost"}
        retried = {note["id"] for note in self._notes["finished"] if note["state"] == "RETRY"}
        killed = self._killed_in_mid_run()
        for id, sends in _grouped(self._notes["sent"], lambda note: note["id"]).items():
            runs, task = self._runs_of.get(id, []), sends[0]["task"]
            if any(run.outcome == "done" for run in runs):
                # Under `wait`, a duplicate is dropped only for a call that has yet to start.
                for send in sends[1:] if task.endswith("wait") else ():
                    if runs[-1].start < send["at"]:
                        self._find("calls lost", send)
            elif id in stopped:
                self._find("calls stopped by LockLost", id)
            elif not (id in skipped and task.endswith("skip") and id not in retried):
                is_excused = id in self._early and id in killed
                self._find("early acks lost in a crash" if is_excused else "calls lost", sends[0])
            self.report.totals["duplicates not sent"] += len(sends) - 1
            self.report.totals["calls"] += 1

    def _killed_in_mid_run(self):
        """Calls whose child Celery reported dead, or which were a killed process's last work."""
        return {note["id"] for note in self._notes["child died"]} | {
            id
            for pid, id in self._busy_with.items()
            if pid not in self._survivors and self._last_taken_by[id] == pid
        }

    def _check_repeats(self):
        finished = _grouped(self._notes["finished"], lambda note: (note["id"], note["attempt"]))
        for id, runs_of_call in self._runs_of.items():
            for attempt, runs in _grouped(runs_of_call, lambda run: run.attempt).items():
                ends = sorted(note["at"] for note in finished.get((id, attempt), ()))
                for earlier, later in zip(runs, runs[1:], strict=False):  # noqa: RUF007
                    # A run that leaves no record is repeated if its worker dies before the ack.
                    ack_was_lost = id in self._early and later.redelivered
                    crashed = (
                        (ack_was_lost or not bisect.bisect(ends, later.start))
                        and earlier.pid not in self._survivors
                        and self._last_sign_of[earlier.pid] < later.start
                    )
                    name = "reruns after a crash" if crashed else "finished calls run again"
                    self._find(name, (earlier, later))

    def _check_hangs(self):
        finished = {(note["pid"], note["id"], note["attempt"]) for note in self._notes["finished"]}
        closed = max((note["at"] for note in self._notes["closing"]), default=0)
        for run in self._runs.values():
            is_overdue = run.pid in self._survivors and closed - run.last > END_TO_FINISH
            if is_overdue and (run.pid, run.id, run.attempt) not in finished:
                self._find("runs that hung", run)

    def _sum_up(self):
        report = self.report
        report.totals["runs"] = len(self._runs)
        report.totals["skips"] = len(self._notes["skipped"])
        report.totals["posted releases"] = len(self._notes["posted"])
        report.faults.update(note["name"] for note in self._notes["fault"])
        for note in self._notes["closing"]:
            report.findings["keys left behind"] += note["leftovers"]
        samples = defaultdict(list)
        for note in self._notes["usage"]:
            for name, usage in note["of"].items():
                samples[name].append(usage)
        for name, series in samples.items():
            if quarter := len(series) // 4:
                parts = series[quarter : 2 * quarter], series[-quarter:]
                report.usage[name] = [
                    [statistics.median(column) for column in zip(*part, strict=True)]
                    for part in parts
                ]


def _start(run):
    return run.start


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
