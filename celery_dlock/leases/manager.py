"""Takes, renews and releases all the holds of one process."""

import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from celery_dlock.compat import threads
from celery_dlock.errors import StoreUnavailable
from celery_dlock.leases.events import emit, logger
from celery_dlock.leases.hold import Hold, Witness, held_here
from celery_dlock.leases.releases import Releases
from celery_dlock.leases.wait_queue import WaitQueue
from celery_dlock.stores.base import AcquireRequest, Claim, Refused, Store

# Shares of the lease. A stall of half a lease that starts just before a renewal ends at 0.625.
# A silent hold is given up at 0.75, and a body that carries on is killed by 0.95.
RENEW_EVERY = 0.125
TRUST_FOR = 0.75
KILL_AFTER = 0.15
LOOK_EVERY = 0.025
SWEEP_EVERY = 0.25
LONG_AGO = 0.001
PROBE_INTERVAL = 0.25
"""In seconds: a store that was flushed waits only a second for its holders."""


class LeaseManager:
    """One thread renews. Another only reads the clock, so a blocked store cannot hide a loss."""

    def __init__(self, store: Store, witness: Witness | None = None) -> None:
        self.store = store
        self._pid = os.getpid()
        self.wait_queue = WaitQueue(store)
        self.wards: dict[str, Hold] = {}
        """Holds of other processes, renewed with our own."""
        # Where there is a witness, the sweeping is done in its process.
        self._sweeps = witness is None
        self._witness = witness or Witness()
        self._holds: dict[str, Hold] = {}
        self._reported: set[str] = set()
        self._releases = Releases(store, self._wake_renewer)
        self._renewer, self._watchdog, self._sweeper = (
            threads.Bell(),
            threads.Bell(),
            threads.Bell(),
        )
        self._once = threads.mutex()
        self._closed = self._store_is_down = False

    def reenter(self, key: str) -> Hold | None:
        """Take once more a key that this thread or greenlet holds."""
        if hold := held_here().get((self, key)):
            hold.depth += 1
        return hold

    def acquire(
        self, bid: AcquireRequest, task: str = "", task_id: str = "", waited: float = 0
    ) -> Hold | Refused:
        self.start()
        hold = Hold(bid.key, bid.owner, task, task_id, self._witness)
        self._witness.announce(hold)
        try:
            hold.since = monotonic()
            # A bid can overtake a release of ours, which is then confirmed before we look.
            posted = self._releases.unanswered.copy()
            answer = self.store.acquire(bid)
            if isinstance(answer, Refused) and self._releases.catch_up(
                answer.snapshot.holders, posted
            ):
                answer = self.store.acquire(bid)
            if isinstance(answer, Refused):
                self._witness.forget(hold)
                return answer
            if (now := monotonic()) > hold.since + self.store.lease * RENEW_EVERY:
                # The store kept us waiting, and only a renewal tells how much of the lease is left.
                hold.since = now if self.store.renew([bid[:2]]).get(bid.owner) else hold.since
            hold.token, hold.deadline = answer.token, hold.since + self.store.lease * TRUST_FOR
            if monotonic() > hold.deadline:
                raise StoreUnavailable(
                    f"The grant from {self.store.address} came too late to trust."
                )
            self._witness.note(hold)
            hold.among = held_here()
            self._holds[hold.owner] = hold.among[self, hold.key] = hold
            emit("acquired", hold.key, task, task_id, token=hold.token, waited=waited)
        except BaseException:
            # Only the reply may have been lost.
            self._drop(hold)
            self.release_later(hold)
            raise
        return hold

    def release(self, hold: Hold, claims: Sequence[Claim] = (), may_post: bool = False) -> None:
        """Undo one acquisition. If the store is down, the release is repeated until it is back.

        With `may_post`, this can return while the release is still on its way.
        """
        hold.depth -= 1
        # A fork of the body that leaves by an exception must not free its parent's key.
        if not hold.depth and os.getpid() == self._pid:
            self._end(hold, claims, may_post)

    def _end(self, hold: Hold, claims: Sequence[Claim], may_post: bool) -> None:
        hold.interrupt = None
        if hold.lost:
            self._report(hold)
        try:
            self._drop(hold)
            if may_post and not claims:
                self._releases.post(hold)
            else:
                self._releases.make(hold, claims)
        except BaseException as error:
            self.release_later(hold, claims)
            if not isinstance(error, StoreUnavailable):
                raise
        held = monotonic() - hold.since
        emit("released", hold.key, hold.task, hold.task_id, token=hold.token, held=held)

    def _drop(self, hold: Hold) -> None:
        self._holds.pop(hold.owner, None)
        self._reported.discard(hold.owner)
        if hold.among:
            hold.among.pop((self, hold.key), None)
        hold.is_released = True

    def release_later(self, hold: Hold, claims: Sequence[Claim] = ()) -> None:
        self._releases.put_off(hold, claims)

    def _wake_renewer(self) -> None:
        self.start()
        self._renewer.ring()

    def report_outage(self, problem: object) -> None:
        if not self._store_is_down:
            self._store_is_down = True
            logger.warning("The lock store is unavailable. %s", problem)

    def report_recovery(self) -> None:
        if self._store_is_down:
            self._store_is_down = False
            logger.warning("The lock store is back.")

    def start(self) -> None:
        if self._once.acquire(blocking=False):
            threads.spawn(self._renew_forever, "dlock-keeper")
            threads.spawn(self._watch_forever, "dlock-watchdog")
            if self._sweeps:
                threads.spawn(self._sweep_forever, "dlock-sweeper")

    def _sweep_forever(self) -> None:
        self._sweeper.wait(self.store.lease * SWEEP_EVERY)
        while not self._closed:
            try:
                self.store.sweep()
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    logger.exception("The lock sweeper failed, and carries on.")
            self._sweeper.wait(self.store.lease * SWEEP_EVERY)

    def _renew_forever(self) -> None:
        due = monotonic() + min(self.store.lease * RENEW_EVERY, 0.5)
        while not self._closed:
            self._renewer.wait(min(due - monotonic(), PROBE_INTERVAL))
            try:
                if monotonic() >= due or self._is_renewal_urgent():
                    started, lease = monotonic(), self.store.lease
                    due = started + lease * LOOK_EVERY
                    if self.renew():
                        due = started + self.store.lease * RENEW_EVERY
                # A release may be owed to a dead shard, while the holds are on the others.
                with suppress(StoreUnavailable):
                    self._releases.repeat(until=due)
            except StoreUnavailable as error:
                if self._holds:
                    self.report_outage(error)
            except Exception:
                logger.exception("The lock keeper failed, and carries on.")

    def _to_renew(self) -> dict[str, Hold]:
        holds = self.wards.copy() | self._holds.copy()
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
                self._watchdog.ring()
            hold.witness.note(hold)
        if self._holds:
            self.report_recovery()
        return len(answers) == len(holds)

    def _watch_forever(self) -> None:
        while not self._closed:
            self._watchdog.wait(min(self.store.lease * LOOK_EVERY, 0.1) if self._holds else 0.2)
            try:
                self.interrupt_lost()
                self._releases.chase()
            except Exception:
                logger.exception("The lock watchdog failed, and carries on.")

    def interrupt_lost(self) -> None:
        lost = [hold for hold in self._holds.copy().values() if hold.lost]
        for hold in lost:
            if interrupt := hold.interrupt:
                interrupt()
        for hold in lost:
            self._report(hold)

    def _report(self, hold: Hold) -> None:
        if hold.owner in self._holds and hold.owner not in self._reported:
            self._reported.add(hold.owner)
            details = {"token": hold.token, "held": monotonic() - hold.since, "reason": hold.loss}
            emit("lost", hold.key, hold.task, hold.task_id, **details)

    def close(self) -> None:
        """Give up all places and holds. For when no body runs any more."""
        self._closed = True
        for bell in self._renewer, self._watchdog, self._sweeper:
            bell.ring()
        holds = list(self._holds.values())
        for hold in holds:
            self._drop(hold)
        with suppress(StoreUnavailable):
            self.wait_queue.close()
            for hold in holds:
                self.store.release(hold.key, hold.owner)
            self._releases.chase(older_than=0)
            self._releases.repeat()
        self.store.close()
