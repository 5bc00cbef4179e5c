"""One try at running a call: taking its key, running its body, and what it leaves behind."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from time import sleep
from typing import Any

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded

from celery_dlock.claims import DONE, signed_by
from celery_dlock.config.options import Options
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockLost, LockTimeout, StoreUnavailable, TaskSkipped
from celery_dlock.execution import decision as policy
from celery_dlock.execution.decision import Action, Verdict
from celery_dlock.features import revocation as promises
from celery_dlock.features.unique import queued
from celery_dlock.leases.blocking import Turns
from celery_dlock.leases.events import emit
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.interrupt import run_interruptibly
from celery_dlock.leases.label import as_finishing, label_id, write_label
from celery_dlock.messages.context import ANY_CONTEXT, warn_once
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import ABSENT, AcquireRequest, Claim, Snapshot

# After the body, neither an outage nor a time limit that it uses up may change the outcome.
_HARMLESS = suppress(StoreUnavailable, SoftTimeLimitExceeded)

current: ContextVar["Attempt | None"] = ContextVar("dlock_attempt", default=None)


class Attempt:
    key = _label = ""
    hold: Hold | None = None
    error: Exception | None = None
    """Fails the call in place of its body."""
    outer: "Attempt | None" = None
    expects_body = False
    """Celery is about to call `run`, so that call is no new one that the task makes."""
    may_have_copies = False
    """The broker may deliver the message again, so finishing leaves a record."""
    shows_result = False
    """Others can see the result while the key is still held."""
    _has_ended = _was_cut_short = False

    def __init__(self, task: Task, delivery: Delivery) -> None:
        self.task, self.delivery = task, delivery

    def prepare(self, args: Any, kwargs: Any, key: str = "") -> None:
        """What is raised here is the fault of the call, and not of the store."""
        task, delivery, header = self.task, self.delivery, self.delivery.header
        self.options: Options = task.lock_options.for_call(header.policy, delivery.has_dependents)
        self.settings, self.leases = runtime_of(task.app)
        self._context = context = self.options.header_rules.context_of(delivery.custom_headers)
        self.key = key or self.options.keys.key(args, kwargs, delivery.custom_headers)
        self._label = write_label(task.name, delivery.id, delivery.identity, header.call, context)

    def bid(self, rank: str = "", waited: float = 0, *, look_only: bool = False) -> Verdict | None:
        """Ask for the key. None if it is ours."""
        options, delivery = self.options, self.delivery
        verdict = self._bid(options, rank, waited, look_only)
        gives_up = (Action.WAIT, Action.RETRY) if look_only else (Action.SKIP,)
        if not (verdict and verdict.action in gives_up and delivery.header.call):
            return verdict
        if not queued.withdraw(self.leases.store, delivery.header, label_id(delivery.id)):
            if look_only:
                return verdict._replace(action=Action.FOLLOW)
            options = options.for_call("wait")
        # Again, for a send that came after the holder's end and was dropped for this call.
        return self._bid(options, rank, waited, look_only)

    def _bid(self, options: Options, rank: str, waited: float, look_only: bool) -> Verdict | None:
        delivery = self.delivery
        # A view's direct call does not say whose it is, and its caller is told of a skip.
        context = self._context if delivery.identity or delivery.custom_headers else ANY_CONTEXT
        barriers = policy.barriers(options, delivery, self.task.acks_late)
        while True:
            if look_only:
                answer: Hold | Snapshot = self.leases.store.read(self.key, barriers)
            else:
                answer = self._acquire(rank, barriers, waited)
            if isinstance(answer, Hold):
                return None
            if look_only and not answer.claims and len(answer.holders) < options.limit:
                return Verdict(Action.FOLLOW, self.key)
            passed = [c.name for c in answer.claims.values() if policy.passes(delivery, context, c)]
            if not passed:
                return policy.judge(options, delivery, context, self.key, answer, bool(rank))
            barriers = [name for name in barriers if name not in passed]

    def _acquire(self, rank: str, barriers: list[str], waited: float) -> Hold | Snapshot:
        options, owner = self.options, new_id()
        claims = promised = promises.removals(options, self.delivery)
        if options.min_hold:
            closed = Claim(options.closed_claim, signed_by(owner, self._label), options.min_hold)
            claims = [*promised, closed]
        conditions = dict.fromkeys(barriers, ABSENT)
        bid = AcquireRequest(self.key, owner, options.limit, self._label, rank, conditions, claims)
        answer = self.leases.acquire(bid, self.task.name, self.delivery.id, waited)
        if isinstance(answer, Hold):
            self.hold = answer
            if promised:
                promises.retire(self.leases.store, self.delivery, self.key)
            return answer
        return answer.snapshot

    def block(self) -> None:
        """Take the key in this thread, or raise why not."""
        self.hold = self.leases.reenter(self.key)
        verdict = None if self.hold else self.bid()
        if not verdict:
            return
        options, who = self.options, (self.task.name, self.delivery.id)
        self.contended(verdict)
        if verdict.differs_in:
            warn_once(self.task.name, verdict.differs_in)
        timeout = None if options.policy == "skip" else options.wait_timeout
        with Turns(self.leases.wait_queue, self.key, options.limit, timeout, *who) as turns:
            while verdict:
                if verdict.action in (Action.SKIP, Action.DROP):
                    raise self.skipped(verdict)
                if verdict.closed_for:
                    turns.step_aside()
                    sleep(max(min(verdict.closed_for, turns.time_left), 0))
                if not turns.wait():
                    raise self.timed_out(verdict, turns.waited)
                verdict = self.bid(turns.rank, turns.waited)

    def contended(self, verdict: Verdict) -> None:
        emit("contended", self.key, self.task.name, self.delivery.id, reason=verdict.reason)

    def skipped(self, verdict: Verdict) -> TaskSkipped:
        emit("skipped", self.key, self.task.name, self.delivery.id, reason=verdict.reason)
        return TaskSkipped(f"{self.task.name} was skipped: {self.key!r} is {verdict.reason}.")

    def timed_out(self, verdict: Verdict, waited: float) -> LockTimeout:
        return LockTimeout(
            f"{self.task.name} gave up on {self.key!r} after {waited:.1f} s: {verdict.reason}."
        )

    def run(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hold, self.expects_body = self.hold, False
        assert hold
        try:
            if self.options.interrupts:
                return run_interruptibly(hold, body, args, kwargs)
            return body(*args, **kwargs)
        except LockLost:
            self._was_cut_short = True
            raise
        finally:
            # Celery shows the result before we release, and who has seen it must not be skipped.
            if self.shows_result and not hold.lost:
                with _HARMLESS:
                    self.leases.store.relabel(self.key, hold.owner, as_finishing(self._label))

    def retry_was_sent(self, same_key: bool, lifetime: float) -> None:
        """Said at once, so that a crash from here on starts no second line of retries."""
        hold, name, claims = self.hold, self.options.retry_claim, self._record()
        with _HARMLESS:
            if hold and name and same_key and not hold.lost:
                claims.append(Claim(name, signed_by(hold.owner, self._label), lifetime))
                promises.make(
                    self.leases.store, self.delivery.id, self.key, claims, [name], lifetime
                )
            elif claims:
                self.leases.store.write(self.key, claims)

    def end(self, finished: bool = True) -> None:
        """Release the key. Unless `finished`, a copy of the message may still run."""
        if self._has_ended or not self.key:
            return
        self._has_ended = True
        claims = self._record() if finished and not self._was_cut_short else []
        with _HARMLESS:
            if self.hold:
                # A local caller counts on the key being free when its call returns.
                self.leases.release(self.hold, claims, may_post=bool(self.delivery.identity))
                return
            promised = promises.removals(self.options, self.delivery)
            if claims or promised:
                self.leases.store.write(self.key, claims + promised)
            if promised:
                promises.retire(self.leases.store, self.delivery, self.key)

    def _record(self) -> list[Claim]:
        if not self.may_have_copies:
            return []
        value = "copy" if self.delivery.redelivered else "original"
        return [Claim(f"{DONE}-{self.delivery.identity}", value, self.settings.record_lifetime)]


def under(attempt: Attempt, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with the attempt as the current one."""
    attempt.outer = current.get()
    token = current.set(attempt)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)
