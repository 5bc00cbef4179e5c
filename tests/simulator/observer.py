"""Checks the five promises from outside the lock, with the exceptions of docs/guarantees.md."""

import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from greenlet import getcurrent

from celery_dlock import LockLost
from simulator.store import PAUSE
from simulator.tasks import UNRELATED

TWO_AT_ONCE = "never two at once"
STUCK = "never stuck"
LOST = "never lost"
TWICE = "never twice"
IN_THE_WAY = "never in the way"

MOST_TRIPS_IN_A_SLOT = 80
"""An attempt whose packets make more one-way trips than this is polling the store."""
UNRELATED_STARTS_WITHIN = 1.0


@dataclass(eq=False)
class Run:
    delivery: object
    lock: object
    worker: object
    started_at: float
    ended_at: float = math.inf
    is_finished: bool = False
    """It has returned, failed or retried, and was neither cut short nor requeued."""
    has_state: bool = False


@dataclass
class Call:
    message: object
    runs: list = field(default_factory=list)
    granted_on: list = field(default_factory=list)
    """The workers that got its key, whether or not its body then started."""
    gave_up_at: float = 0
    """When it was last skipped, or timed out."""
    was_attempted = was_revoked = was_skipped_for_nothing = False

    @property
    def tenant(self):
        return self.message.headers.get("tenant")

    @property
    def likeness(self):
        return likeness(self.message.task, self.message.args, self.tenant)


def likeness(task, args, tenant):
    """The same for equal calls. The first argument is the key."""
    return task, args[:1] if task.unique == "key" else args, tenant


def _lost_its_early_acknowledgement(delivery):
    is_unacknowledged = not (delivery.is_acknowledged or delivery.connection.is_open)
    return is_unacknowledged and not delivery.message.task.acks_late


class Observer:
    def __init__(self, world):
        self._world = world
        self._calls = {}
        self._dropped_sends = []
        self._revokes = set()
        self._working = defaultdict(dict)
        self._granted_at, self._released_at = {}, {}
        self._idle_since, self._died_at = {}, {}

    def _excuse(self, exception):
        self._world.note("excused: {}", exception)
        self._world.reached["exception", exception] += 1

    def _forgot_between(self, start, end):
        return [time for time in self._world.server.forgot_at if start <= time <= end]

    def on_grant(self, owner):
        self._granted_at[owner] = self._world.now
        self._calls[getcurrent().delivery.message.call].granted_on.append(self._world.process)

    def on_release(self, owner):
        self._released_at.setdefault(owner, self._world.now)

    def on_crash(self, worker):
        self._died_at[worker] = self._world.now
        for working in self._working.values():
            for owner in [owner for owner in working if working[owner] is worker]:
                del working[owner]
        for call in self._calls.values():
            for run in call.runs:
                if run.worker is worker:
                    run.ended_at = min(run.ended_at, self._world.now)

    # Never two at once.

    @contextmanager
    def working(self, lock):
        working = self._working[lock.key]
        working[lock.owner] = self._world.process
        if len(working) > self._world.limit:
            excused = sum(self._could_not_put_back(*hold) for hold in working.items())
            if len(working) - excused > self._world.limit:
                self._world.fail(TWO_AT_ONCE, f"{' and '.join(working)} work on {lock.key}")
            self._excuse("a forgotten hold could not be put back")
        try:
            yield
        finally:
            working.pop(lock.owner, None)

    def _could_not_put_back(self, owner, worker):
        return any(
            start <= forgot_at + PAUSE and forgot_at <= end
            for forgot_at in self._forgot_between(self._granted_at[owner], self._world.now)
            for start, end in worker.store.troubles
        )

    # Never twice.

    def on_start(self, delivery, lock):
        world, call = self._world, self._calls[delivery.message.call]
        world.note("START {} as {}", delivery.message, lock.owner)
        run = Run(delivery, lock, world.process, world.now)
        for earlier in call.runs:
            # A run that has lost its lock is being cut short, so its copy may take over.
            if earlier.is_finished or (earlier.ended_at > world.now and not earlier.lock.lost):
                if exception := self._why_repeated(earlier, run):
                    self._excuse(exception)
                else:
                    world.fail(TWICE, f"{call.message} runs again, after {earlier.lock.owner}")
        call.runs.append(run)
        return run

    def _why_repeated(self, earlier, later):
        owner, worker = earlier.lock.owner, earlier.worker
        granted_at = self._granted_at[later.lock.owner]
        recorded_at = self._released_at.get(owner, math.inf)
        # Under a limit above 1 both can have the key, and the copy may be the first to start.
        runs = [earlier, later] if recorded_at > granted_at and self._world.limit > 1 else [earlier]
        if any(_lost_its_early_acknowledgement(run.delivery) for run in runs):
            return "the connection died before an early acknowledgement"
        if recorded_at <= granted_at:
            return self._forgot_between(recorded_at, granted_at) and "the store forgot the record"
        if not worker.is_alive:
            return "the worker died between finishing and recording"
        if self._could_not_put_back(owner, worker):
            return "a forgotten hold could not be put back"
        if any(earlier.ended_at <= end and at <= granted_at for at, end in worker.store.troubles):
            return "the store was out of reach between finishing and recording"
        if self._world.limit > 1 and self._forgot_between(self._granted_at[owner], granted_at):
            return "the store forgot that the original runs"
        return None

    def on_end(self, run, error, is_requeued):
        self._world.note("END {} {}", run.delivery.message, type(error).__name__ if error else "")
        self._world.reached["end", type(error).__name__ if error else "return"] += 1
        run.ended_at, run.has_state = self._world.now, not is_requeued
        run.is_finished = run.has_state and not isinstance(error, LockLost)

    # Never lost.

    def on_publish(self, message):
        if message.call not in self._calls:
            self._calls[message.call] = Call(message)

    def on_attempt(self, message):
        self._calls[message.call].was_attempted = True

    def on_revoke_sent(self, task_id):
        self._world.note("revoke {}", task_id)
        self._revokes.add(task_id)

    def on_revoked(self, message):
        self._note_end(self._calls[message.call], "revoked").was_revoked = True

    def on_timeout(self, message):
        self._note_end(self._calls[message.call], "timed out").gave_up_at = self._world.now
        if message.task.on_contention == "skip" or not message.task.lock_wait_timeout:
            self._world.fail(LOST, f"{message} failed without having run")

    def on_skip(self, name):
        call = self._note_end(self._calls[name], "skipped")
        call.gave_up_at, message = self._world.now, call.message
        call.was_skipped_for_nothing = not any(
            other.was_attempted and other.tenant == call.tenant
            for other in self._calls.values()
            if other.message.args[0] == message.args[0] and other is not call
        )
        if message.task.on_contention != "skip" or message.headers["retries"]:
            self._world.fail(LOST, f"{message} had to run, and was skipped")

    def _note_end(self, call, how):
        self._world.note("{} is {}", call.message, how)
        self._world.reached["end", how] += 1
        return call

    def on_dropped_send(self, original, task, args, tenant, began, countdown, is_successor):
        world, call = self._world, self._calls.get((original, 0))
        world.note("a send is dropped for {}", original)
        world.reached["end", "dropped"] += 1
        if not call or call.likeness != likeness(task, args, tenant):
            world.fail(LOST, f"a send was dropped for {original}, which is no equal call")
            return
        must_run = is_successor or bool(task.on_contention == "skip" and countdown)
        self._dropped_sends.append((call, began, must_run))

    def check_nothing_is_lost(self):
        for call in self._calls.values():
            if call.was_skipped_for_nothing and not call.runs:
                self._world.fail(LOST, f"{call.message} was skipped for no call with its headers")
            task_id, retries = call.message.call
            has_run = (
                any(run.has_state for run in call.runs) or (task_id, retries + 1) in self._calls
            )
            if not (has_run or call.gave_up_at or call.was_revoked):
                if call.runs and not call.message.task.acks_late:
                    self._excuse("a crash in mid-run, without acks_late")
                else:
                    self._world.fail(LOST, f"{call.message} has not run, and no state says why")
        for call, began, must_run in self._dropped_sends:
            if not self._has_served(call, began, must_run):
                self._world.fail(LOST, f"{call.message} did not serve a send dropped for it")

    def _has_served(self, call, began, must_run):
        if call.message.call[0] in self._revokes:
            return True
        if any(run.started_at >= began for run in call.runs):
            return True
        silent_after = self._world.settings.lease / 4
        deaths = [self._died_at[worker] for worker in call.granted_on if worker in self._died_at]
        if any(began <= died_at + silent_after for died_at in deaths):
            self._excuse("a send was dropped for an original that died with its key")
            return True
        if must_run:
            if was_forgotten := self._forgot_between(began, call.gave_up_at):
                self._excuse("the store forgot that an original must run")
            return bool(was_forgotten)
        if call.gave_up_at >= began:
            return True
        # Under skip a running call serves too, until it is released or has missed two renewals.
        return call.message.task.on_contention == "skip" and any(
            began
            <= min(self._released_at.get(run.lock.owner, math.inf), run.ended_at + silent_after)
            for run in call.runs
        )

    # Never in the way.

    def on_blocking(self):
        if slot := getcurrent().slot:
            self._world.fail(IN_THE_WAY, f"{slot.message} waits in a slot")

    def on_trip(self, slot):
        slot.trips += 1
        if slot.trips > MOST_TRIPS_IN_A_SLOT:
            self._world.fail(IN_THE_WAY, f"{slot.message} polls the store from a slot")

    def check_unrelated_tasks(self):
        """A worker with a free slot must keep taking messages while an unrelated one is queued."""
        world = self._world
        is_queued = any(message.task is UNRELATED for message in world.broker.ready)
        idle = [c for c in world.broker.connections if c.worker.free_slots] if is_queued else []
        self._idle_since = {c: self._idle_since.get(c, world.now) for c in idle}
        for connection, since in self._idle_since.items():
            if world.now - max(since, connection.last_delivery) <= UNRELATED_STARTS_WITHIN:
                continue
            if connection.worker.driver.is_stuck_with_too_many:
                self._excuse("the broker did not take back the waiters beyond dlock_max_waiting")
            else:
                text = f"{connection.worker} has a free slot, and takes no unrelated task"
                world.fail(IN_THE_WAY, text)
