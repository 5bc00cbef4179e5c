"""One try at running a call: what to do about contention, and what to leave behind."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, auto
from time import sleep
from typing import Any, NamedTuple

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded

from celery_dlock import promises
from celery_dlock.canonical import digest
from celery_dlock.errors import LockLost, LockTimeout, StoreUnavailable, TaskSkipped
from celery_dlock.headers import read_header, rejections
from celery_dlock.locking.blocking import Turns
from celery_dlock.locking.events import emit
from celery_dlock.locking.hold import Hold
from celery_dlock.locking.ids import new_id
from celery_dlock.locking.interrupt import run_interruptibly
from celery_dlock.locking.label import extend_label, read_label, write_label
from celery_dlock.obstacles import CLOSED, DONE, RETRY, describe, signer_of
from celery_dlock.options import Options
from celery_dlock.runtime import runtime_of
from celery_dlock.stores.base import Bid, Claim, View

# After the body, neither an outage nor a time limit that it uses up may change the outcome.
_HARMLESS = (StoreUnavailable, SoftTimeLimitExceeded)


class Action(Enum):
    SKIP = auto()
    RETRY = auto()
    WAIT = auto()
    FOLLOW = auto()
    """Wait, whatever the policy and the timeout: a predecessor or an original holds, or nobody."""
    DROP = auto()
    PUT_OFF = auto()


class Verdict(NamedTuple):
    """Why an attempt did not get its key, and what becomes of it."""

    action: Action
    key: str
    reason: str = ""
    closed_for: float = 0


current: ContextVar["Attempt | None"] = ContextVar("dlock_attempt", default=None)


class Attempt:
    hold: Hold | None = None
    error: Exception | None = None
    """Fails the call in place of its body."""
    expects_body = False
    is_remote = False
    """Others can see the result while the key is still held."""
    may_have_copies = has_tried = False
    outer: "Attempt | None" = None

    def __init__(self, task: Task, id: str, request: Mapping[str, Any]) -> None:
        self.task, self.id = task, id
        self.key = ""
        self.header = read_header(request)
        self.retries = request.get("retries") or 0
        self.parent_id = request.get("parent_id")
        delivery = request.get("delivery_info") or {}
        self.redelivered = bool(delivery.get("redelivered") or self.header.redelivered)
        nesting = request.get("replaced_task_nesting") or 0
        # Copies of a message share this; a local call has no request and no copies.
        identity = (
            f"{id} {self.header.send} {self.retries} {nesting} {rejections(request, self.header)}"
        )
        self.identity = digest(identity) if request else ""
        self._label = ""
        self._has_ended = self._was_cut_short = False

    def prepare(self, args: Any, kwargs: Any, key: str = "") -> None:
        self.options: Options = self.task.lock_options
        self.settings, self.keeper = runtime_of(self.task.app)
        self.keeper.check_limit(self.options.limit)
        self.key = key or self.options.keys.key(args, kwargs)
        self._label = write_label(self.task.name, self.id, self.identity, self.header.call)

    def bid(self, rank: str = "", waited: float = 0, *, look_only: bool = False) -> Verdict | None:
        """Ask for the key once. None if it is ours."""
        barriers = self._barriers()
        while True:
            if look_only:
                answer: Hold | View = self.keeper.store.read(self.key, barriers)
            else:
                owner = new_id()
                claims = self._opening_claims(owner)
                bid = Bid(self.key, owner, self.options.limit, self._label, rank, barriers, claims)
                answer = self.keeper.acquire(bid, self.task.name, self.id, waited)
            if isinstance(answer, Hold):
                self.hold = answer
                self._unpoint()
                return None
            passed = [name for name, claim in answer.claims.items() if self._passes(claim)]
            if look_only and not answer.claims and len(answer.holders) < self.options.limit:
                return Verdict(Action.FOLLOW, self.key)
            if not passed:
                return self._judge(answer, has_waited=bool(rank))
            barriers = [name for name in barriers if name not in passed]

    def _barriers(self) -> list[str]:
        options = self.options
        names = [f"{DONE}-{self.identity}"] if self.identity else []
        if not self.retries:
            if self.keeps_key_for_retry:
                names.append(f"{RETRY}-{options.tag}")
            # A run that crashed must not be skipped. Under the other policies it only waits.
            may_have_crashed = self.redelivered and self.task.acks_late
            if options.min_hold and not (may_have_crashed and options.policy == "skip"):
                names.append(f"{CLOSED}-{options.tag}")
        return names

    @property
    def keeps_key_for_retry(self) -> bool:
        return self.options.policy == "skip" and self.options.limit == 1

    def _passes(self, claim: Claim) -> bool:
        if claim.name.startswith(DONE):
            # Without a send id, only the broker's word tells a copy from an id sent again.
            return not (self.header.send or self.redelivered or claim.value == "copy")
        owner, label = signer_of(claim)
        if claim.name.startswith(CLOSED) and label.id == self.id and owner not in self.header.after:
            # An id that is sent again on purpose is a fresh call.
            return label.attempt == self.identity and (self.redelivered or self.has_tried)
        return self._succeeds(owner, label.id)

    def _succeeds(self, owner: str, task_id: str) -> bool:
        return owner in self.header.after or (
            bool(task_id) and task_id in (self.id, self.parent_id)
        )

    def _judge(self, view: View, has_waited: bool) -> Verdict:
        policy, reason = self.options.policy, describe(view)
        labels = [(holder.owner, read_label(holder.label)) for holder in view.holders]
        if any(name.startswith(DONE) for name in view.claims):
            return Verdict(Action.DROP, self.key)
        if view.claims:
            closed_for = max(claim.ttl for claim in view.claims.values())
            return Verdict(Action[policy.upper()], self.key, reason, closed_for)
        ahead = [who for owner, who in labels if who.finishing or self._succeeds(owner, who.id)]
        if any(label.task for label in ahead):
            return Verdict(Action.FOLLOW, self.key, reason)
        # Only a run is a reason to skip: those in line may be copies, or dead.
        must_run = ahead or self.retries or len(labels) < self.options.limit
        if has_waited or policy == "wait" or (policy == "skip" and must_run):
            return Verdict(Action.WAIT, self.key, reason)
        return Verdict(Action[policy.upper()], self.key, reason)

    def block(self) -> None:
        """Take the key in this thread, or raise why not."""
        self.hold = self.keeper.reenter(self.key)
        if self.hold or not (verdict := self.bid()):
            return
        options, name = self.options, self.task.name
        emit("contended", self.key, name, self.id, reason=verdict.reason)
        timeout = None if options.policy == "skip" else options.wait_timeout
        with Turns(self.keeper.line, self.key, options.limit, timeout, name, self.id) as turns:
            while verdict:
                if verdict.action in (Action.SKIP, Action.DROP):
                    raise self.skipped(verdict)
                if verdict.closed_for:
                    turns.step_aside()
                    sleep(max(min(verdict.closed_for, turns.time_left), 0))
                if not turns.wait():
                    raise self.timed_out(verdict, turns.waited)
                verdict = self.bid(turns.rank, turns.waited)

    def skipped(self, verdict: Verdict) -> TaskSkipped:
        emit("skipped", self.key, self.task.name, self.id, reason=verdict.reason)
        return TaskSkipped(f"{self.task.name} was skipped: {self.key!r} is {verdict.reason}.")

    def timed_out(self, verdict: Verdict, waited: float) -> LockTimeout:
        return LockTimeout(
            f"{self.task.name} gave up on {self.key!r} after {waited:.1f} s: {verdict.reason}."
        )

    def run(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        assert self.hold
        self.expects_body = False
        try:
            if self.options.interrupts:
                return run_interruptibly(self.hold, body, args, kwargs)
            return body(*args, **kwargs)
        except LockLost:
            self._was_cut_short = True
            raise
        finally:
            # Celery shows the result before we release, and who has seen it must not be skipped.
            if self.is_remote and self.hold and not self.hold.lost:
                with suppress(*_HARMLESS):
                    label = extend_label(self._label, finishing=True)
                    self.keeper.store.relabel(self.key, self.hold.owner, label)

    def retry_was_sent(self, same_key: bool, lifetime: float) -> None:
        """Said at once, so that a crash from here on starts no second line of retries."""
        claims = self._record()
        with suppress(*_HARMLESS):
            if self.hold and same_key and self.keeps_key_for_retry and not self.hold.lost:
                retry = Claim(
                    f"{RETRY}-{self.options.tag}", self._signed(self.hold.owner), lifetime
                )
                promises.point(self.keeper.store, self.id, self.key, [retry.name], lifetime)
                claims.append(retry)
            if claims:
                self.keeper.store.write(self.key, claims)

    def end(self, finished: bool = True) -> None:
        """Release the key. Unless `finished`, a copy of the message may still run."""
        if self._has_ended or not self.key:
            return
        self._has_ended = True
        claims = self._record() if finished and not self._was_cut_short else []
        with suppress(*_HARMLESS):
            if self.hold:
                self.keeper.release(self.hold, claims)
            elif claims := claims + self._kept_promises():
                self.keeper.store.write(self.key, claims)
                self._unpoint()

    def _unpoint(self) -> None:
        if self.header.call or (self.retries and self.keeps_key_for_retry):
            with suppress(StoreUnavailable):
                if self.header.key not in ("", self.key):
                    # Were the sender's claims left, it would drop calls for one that has run.
                    promises.free(self.task.app, [self.id])
                else:
                    promises.unpoint(self.keeper.store, self.id)

    def _signed(self, owner: str) -> str:
        return f"{owner} {self._label}"

    def _opening_claims(self, owner: str) -> list[Claim]:
        claims = self._kept_promises()
        if min_hold := self.options.min_hold:
            claims.append(Claim(f"{CLOSED}-{self.options.tag}", self._signed(owner), min_hold))
        return claims

    def _kept_promises(self) -> list[Claim]:
        """Removes the claims that said this call was coming."""
        names = promises.unique_names(self.header) if self.header.call else []
        if self.retries and self.keeps_key_for_retry:
            names.append(f"{RETRY}-{self.options.tag}")
        return [Claim(name) for name in names]

    def _record(self) -> list[Claim]:
        if not self.may_have_copies:
            return []
        value = "copy" if self.redelivered else "original"
        return [Claim(f"{DONE}-{self.identity}", value, self.settings.record_lifetime)]
