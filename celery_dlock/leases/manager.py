"""Takes, renews and releases all the holds of one process."""

import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from celery_dlock.compat import threads
from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.events import emit, logger
from celery_dlock.leases.hold import NO_LEDGER, Hold, Ledger, held_here
from celery_dlock.leases.releases import Releases
from celery_dlock.leases.wait_queue import WaitQueue
from celery_dlock.stores.base import AcquireRequest, Claim, Granted, Refused, Store

# Fractions of the lease. A hold survives a pause of half a lease, which ends by 0.625. Without a
# renewal it counts as lost at 0.75, and a prefork child that ignores that is killed by 0.95.
RENEW_EVERY = 0.125
TRUST_FOR = 0.75
KILL_AFTER = 0.15
CHECK_EVERY = 0.025
SWEEP_EVERY = 0.25

PROBE_INTERVAL = 0.25
"""Seconds between checks for a flushed store, which gives holders only a second to come back."""
LONG_AGO = 0.001
"""A deadline that has passed. It is not 0, which in a ledger means that there is no hold."""


class LeaseManager:
    """The watchdog thread never calls the store, so a store that hangs cannot hide a lost hold."""

    def __init__(self, store: Store, ledger: Ledger = NO_LEDGER) -> None:
        self.store = store
        self.wait_queue = WaitQueue(store)
        self.child_holds: dict[str, Hold] = {}
        """Holds of prefork children, which are renewed along with our own. By owner."""
        self._holds: dict[str, Hold] = {}
        self._ledger = ledger
        self._pid = os.getpid()
        self._releases = Releases(store)
        self._renewer = threads.Job("renewer", self.renew_if_due, self._time_to_renewal)
        self._watchdog = threads.Job("watchdog", self.interrupt_lost, self._time_to_check)
        self._sweeper = threads.Job("sweeper", self.sweep, lambda: store.lease * SWEEP_EVERY)
        self._renew_at = 0.0
        self._once = threads.mutex()
        self._store_is_down = False

    def start(self) -> None:
        """Start the background threads, unless they have been started."""
        if self._once.acquire(blocking=False):
            self._renew_at = monotonic() + min(self.store.lease * RENEW_EVERY, 0.5)
            self._renewer.start()
            self._watchdog.start()
            # A prefork child leaves the sweeping to its main process.
            if self._ledger is NO_LEDGER:
                self._sweeper.start()

    def reenter(self, key: str) -> Hold | None:
        """Take a key once more, if this thread or greenlet already holds it."""
        if hold := held_here().get((self, key)):
            hold.depth += 1
        return hold

    def acquire(
        self, request: AcquireRequest, task: str = "", task_id: str = "", waited: float = 0
    ) -> Hold | Refused:
        self.start()
        hold = Hold(request.key, request.owner, task, task_id, self._ledger)
        self._ledger.add(hold)
        try:
            hold.since = monotonic()
            answer = self._ask_store(request)
            if isinstance(answer, Refused):
                self._ledger.remove(hold)
                return answer
            if (now := monotonic()) > hold.since + self.store.lease * RENEW_EVERY:
                # The reply was slow, so only a renewal tells how much of the lease is left.
                is_renewed = self.store.renew([(hold.key, hold.owner)]).get(hold.owner)
                hold.since = now if is_renewed else hold.since
            hold.token, hold.deadline = answer.token, hold.since + self.store.lease * TRUST_FOR
            if monotonic() > hold.deadline:
                raise StoreUnavailable(
                    f"The grant from {self.store.address} came too late to trust."
                )
            self._ledger.update(hold)
            hold.thread_holds = held_here()
            self._holds[hold.owner] = hold.thread_holds[self, hold.key] = hold
            emit("acquired", hold.key, task, task_id, token=hold.token, waited=waited)
        except BaseException:
            # The store may have granted the hold, even if we never got its reply.
            self._forget(hold)
            self.release_later(hold)
            raise
        return hold

    def _ask_store(self, request: AcquireRequest) -> Granted | Refused:
        """A request can overtake one of our own releases, and must not be refused for that."""
        # Copied first, because such a release may be confirmed by the time that we are refused.
        unconfirmed = self._releases.unconfirmed.copy()
        answer = self.store.acquire(request)
        if isinstance(answer, Granted):
            return answer
        ours = [unconfirmed[h.owner] for h in answer.snapshot.holders if h.owner in unconfirmed]
        for release in ours:
            self._releases.send(release.hold, release.claims)
        return self.store.acquire(request) if ours else answer

    def release(self, hold: Hold, claims: Sequence[Claim] = (), may_post: bool = False) -> None:
        """Undo one acquisition. If the store is down, the release is repeated until it is back.

        With `may_post`, this can return before the store has replied.
        """
        hold.depth -= 1
        # A process that the body forked can get here too, and must not free its parent's key.
        if not hold.depth and os.getpid() == self._pid:
            self._end(hold, claims, may_post)

    def _end(self, hold: Hold, claims: Sequence[Claim], may_post: bool) -> None:
        hold.interrupt = None
        if hold.lost:
            _report_loss(hold)
        try:
            self._forget(hold)
            if may_post and not claims:
                self._releases.send_without_waiting(hold)
            else:
                self._releases.send(hold, claims)
        except BaseException as error:
            self.release_later(hold, claims)
            if not isinstance(error, StoreUnavailable):
                raise
        held = monotonic() - hold.since
        emit("released", hold.key, hold.task, hold.task_id, token=hold.token, held=held)

    def _forget(self, hold: Hold) -> None:
        self._holds.pop(hold.owner, None)
        if hold.thread_holds:
            hold.thread_holds.pop((self, hold.key), None)
        hold.is_released = True

    def release_later(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        """Leave a release to the renewer thread."""
        self._releases.defer(hold, claims)
        self.start()
        self._renewer.wake()

    def report_outage(self, problem: object) -> None:
        if not self._store_is_down:
            self._store_is_down = True
            logger.warning("The lock store is unavailable. %s", problem)

    def report_recovery(self) -> None:
        if self._store_is_down:
            self._store_is_down = False
            logger.warning("The lock store is back.")

    def _time_to_renewal(self) -> float:
        return min(self._renew_at - monotonic(), PROBE_INTERVAL)

    def renew_if_due(self) -> None:
        """One round of the renewer, which also repeats unconfirmed releases."""
        try:
            if (now := monotonic()) >= self._renew_at or self._is_renewal_urgent():
                # Set first, so that a renewal that fails is soon tried again.
                self._renew_at = now + self.store.lease * CHECK_EVERY
                if self.renew():
                    self._renew_at = now + self.store.lease * RENEW_EVERY
        except StoreUnavailable as error:
            if self._holds:
                self.report_outage(error)
            return
        # This is not reported as an outage, because the holds may all be on healthy shards.
        with suppress(StoreUnavailable):
            if not self._releases.retry(until=self._renew_at):
                self._renewer.wake()

    def _to_renew(self) -> dict[str, Hold]:
        holds = self.child_holds.copy() | self._holds.copy()
        return {owner: hold for owner, hold in holds.items() if hold.wants_renewal}

    def _is_renewal_urgent(self) -> bool:
        holds = [(hold.key, owner) for owner, hold in self._to_renew().items()]
        return bool(holds) and self.store.needs_renewal(holds)

    def renew(self) -> bool:
        """Renew all holds, and tell whether the store answered for each."""
        if not (holds := self._to_renew()):
            return True
        sent = monotonic()
        answers = self.store.renew([(hold.key, owner) for owner, hold in holds.items()])
        deadline = sent + self.store.lease * TRUST_FOR
        for owner, still_held in answers.items():
            hold = holds[owner]
            # A hold that was released meanwhile is gone from the store without being lost.
            if hold.is_released or hold.loss:
                continue
            hold.deadline = deadline if still_held else LONG_AGO
            if not still_held:
                hold.loss = "its hold is no longer in the store"
                self._watchdog.wake()
            hold.ledger.update(hold)
        if self._holds:
            self.report_recovery()
        return len(answers) == len(holds)

    def _time_to_check(self) -> float:
        return min(self.store.lease * CHECK_EVERY, 0.1) if self._holds else 0.2

    def interrupt_lost(self) -> None:
        """One round of the watchdog. Interrupts come first, because a signal receiver may hang."""
        lost = [hold for hold in self._holds.copy().values() if hold.lost]
        for hold in lost:
            if interrupt := hold.interrupt:
                interrupt()
        for hold in lost:
            _report_loss(hold)

    def sweep(self) -> None:
        with suppress(StoreUnavailable):
            self.store.sweep()

    def close(self) -> None:
        """Leave all wait queues and release all holds. Call it only when no body is running."""
        for job in self._renewer, self._watchdog, self._sweeper:
            job.stop()
        holds = list(self._holds.values())
        for hold in holds:
            self._forget(hold)
        with suppress(StoreUnavailable):
            self.wait_queue.close()
            for hold in holds:
                self.store.release(hold.key, hold.owner)
            self._releases.retry(only_due=False)
        self.store.close()


def _report_loss(hold: Hold) -> None:
    if not hold.is_released and not hold.loss_was_reported:
        hold.loss_was_reported = True
        details = {"token": hold.token, "held": monotonic() - hold.since, "reason": hold.loss}
        emit("lost", hold.key, hold.task, hold.task_id, **details)
