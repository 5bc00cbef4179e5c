"""One try at a call: asking for its key, running its body, and releasing the key."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import sleep
from typing import Any

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded

from celery_dlock.config.options import Options
from celery_dlock.config.runtime import runtime_of
from celery_dlock.errors import LockError, LockLost, LockTimeout, StoreUnavailable, TaskSkipped
from celery_dlock.execution.decision import Action, Decision, Refusal, decide
from celery_dlock.execution.feature import FEATURES, feature_of
from celery_dlock.leases.blocking import Turns
from celery_dlock.leases.events import emit, logger
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.interrupt import run_interruptibly
from celery_dlock.leases.label import as_finishing, write_label
from celery_dlock.messages.context import ANY_CONTEXT, warn_once
from celery_dlock.messages.delivery import Delivery
from celery_dlock.stores.base import AcquireRequest, Claim, Conditions, Snapshot, unmet

AFTER_THE_BODY = suppress(StoreUnavailable, SoftTimeLimitExceeded)
"""Once the body has run, neither an outage nor a time limit that it uses up may fail the call."""


class Attempt:
    """Others read its attributes, and only its own methods change them."""

    hold: Hold | None = None
    must_run = False
    """A feature has objected to skipping the call, so it waits whatever its policy."""
    _waited = 0.0
    _has_ended = _was_cut_short = False

    def __init__(
        self,
        task: Task,
        delivery: Delivery,
        args: Any,
        kwargs: Any,
        known_key: str = "",
        shows_result: bool = False,
    ) -> None:
        """This asks no store. With `shows_result`, the result is visible before the release."""
        self.task, self.delivery, self._shows_result = task, delivery, shows_result
        header, headers = delivery.header, delivery.custom_headers
        self.options: Options = task.lock_options
        self.policy = self.options.policy_for(header.policy, delivery.has_dependents)
        self.settings, self._leases = runtime_of(task.app)
        self.store = self._leases.store
        self.key = known_key or self.options.keys.key(args, kwargs, headers)
        context = self.options.header_rules.context_of(headers)
        self.label = write_label(task.name, delivery.id, delivery.identity, header.call, context)
        # An inline call without headers matches any tenant, as its caller is told of a skip.
        self.context = context if delivery.identity or headers else ANY_CONTEXT
        self._features = [feature for feature in FEATURES if feature.applies_to(self)]
        self._was_contended = delivery.has_tried

    def acquire(
        self, rank: str = "", waited: float = 0, is_out_of_time: bool = False
    ) -> Decision | None:
        """Ask for the key. None if it is granted, or else what becomes of the call."""
        self._waited = waited
        decision = self._decide(partial(self._request, rank), bool(rank), is_out_of_time)
        if decision and decision.action is Action.SKIP and not self._may_give_up(decision):
            self.must_run = True
            return self.acquire(rank, waited)
        return decision and self._confirm(decision)

    def check_timeout(self, waited: float) -> Decision:
        """For a waiter that is out of time, and has no slot in which it could run."""
        self._waited = waited
        return self._confirm(self.look(is_out_of_time=True))

    def look(self, is_out_of_time: bool = False) -> Decision:
        """What would become of the call if it were refused now. This takes no hold."""
        decision = self._decide(
            lambda conditions: self.store.read(self.key, list(conditions)), False, is_out_of_time
        )
        assert decision
        return decision

    def acquire_blocking(self) -> Decision | None:
        """Wait in this thread. A decision that is returned ends the call."""
        self.hold = self._leases.reenter(self.key)
        if self.hold or not (decision := self.acquire()):
            return None
        if decision.differs_in:
            warn_once(self.task.name, decision.differs_in)
        timeout = self.options.wait_timeout_under(self.policy)
        with Turns(self._leases.wait_queue, self.key, self.options.lock_limit, timeout) as turns:
            turns.task, turns.task_id = self.task.name, self.delivery.id
            while decision and decision.action not in (Action.SKIP, Action.DROP):
                if decision.closed_for:
                    turns.step_aside()
                    sleep(max(min(decision.closed_for, turns.time_left), 0))
                if not turns.wait():
                    self._waited = turns.waited
                    return decision._replace(action=Action.TIME_OUT)
                decision = self.acquire(turns.rank, turns.waited)
        return decision

    def conditions(self) -> dict[str, str]:
        return {n: v for feature in self._features for n, v in feature.conditions(self).items()}

    def _decide(
        self, ask: Callable[[Conditions], Snapshot | None], has_queued: bool, is_out_of_time: bool
    ) -> Decision | None:
        conditions = self.conditions()
        while (snapshot := ask(conditions)) is not None:
            claims = unmet(conditions, snapshot.claims)
            obstacles = {c.name: feature_of(c.name).obstacle(self, c) for c in claims}
            if passed := [name for name, obstacle in obstacles.items() if not obstacle]:
                conditions = {n: value for n, value in conditions.items() if n not in passed}
                continue
            policy = "wait" if self.must_run else self.policy
            call = (self.key, self.delivery, self.context, policy, self.options.lock_limit)
            in_the_way = (snapshot.holders, list(filter(None, obstacles.values())))
            return decide(Refusal(*call, *in_the_way, has_queued, is_out_of_time))
        return None

    def _request(self, rank: str, conditions: Conditions) -> Snapshot | None:
        owner, limit = new_id(), self.options.lock_limit
        claims = [claim for f in self._features for claim in f.claims_at_grant(self, owner)]
        request = AcquireRequest(self.key, owner, limit, self.label, rank, conditions, claims)
        answer = self._leases.acquire(request, self.task.name, self.delivery.id, self._waited)
        if not isinstance(answer, Hold):
            return answer.snapshot
        self.hold = answer
        for feature in self._features:
            feature.after_waiting(self)
        return None

    def _may_give_up(self, decision: Decision) -> bool:
        return all(feature.may_give_up(self, decision) for feature in self._features)

    def _confirm(self, decision: Decision) -> Decision:
        """Let the features object to a timeout, and report the decision."""
        if decision.action is Action.TIME_OUT and not self._may_give_up(decision):
            decision = decision._replace(action=Action.FOLLOW)
        who = (self.task.name, self.delivery.id)
        if decision.action is Action.DROP:
            logger.info("%s[%s] dropped: %s.", *who, decision.reason)
        elif not self._was_contended:
            self._was_contended = True
            emit("contended", self.key, *who, reason=decision.reason)
        if decision.action is Action.SKIP:
            emit("skipped", self.key, *who, reason=decision.reason)
        return decision

    def error_for(self, decision: Decision) -> LockError:
        """For a decision that ends the call."""
        task, key, reason = self.task.name, self.key, decision.reason
        if decision.action is Action.TIME_OUT:
            return LockTimeout(f"{task} gave up on {key!r} after {self._waited:.1f} s: {reason}.")
        return TaskSkipped(f"{task} was skipped: {key!r} is {reason}.")

    def run_body(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hold = self.hold
        assert hold
        try:
            if self.options.on_lock_lost == "interrupt":
                return run_interruptibly(hold, body, args, kwargs)
            return body(*args, **kwargs)
        except LockLost:
            self._was_cut_short = True
            raise
        finally:
            # The result is stored before the release, and a call sent then must not be skipped.
            if self._shows_result and not hold.lost:
                with AFTER_THE_BODY:
                    self.store.relabel(self.key, hold.owner, as_finishing(self.label))

    def claims_at_end(self) -> list[Claim]:
        return [claim for feature in self._features for claim in feature.claims_at_end(self)]

    def end(self, is_finished: bool = True) -> None:
        """Release the key. Unless the call `is_finished`, its message may come again and run."""
        if self._has_ended:
            return
        self._has_ended = True
        claims = self.claims_at_end() if is_finished and not self._was_cut_short else []
        with AFTER_THE_BODY:
            if self.hold:
                # An inline caller counts on the key being free when its call returns.
                self._leases.release(self.hold, claims, may_post=bool(self.delivery.identity))
            elif is_finished:
                if claims:
                    self.store.write(self.key, claims)
                for feature in self._features:
                    feature.after_waiting(self)
