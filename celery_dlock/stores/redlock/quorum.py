"""Asks all the servers at once, and waits for a majority of them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

from celery_dlock.errors import AccessDenied, StoreUnavailable
from celery_dlock.stores.redis.store import RedisStore

T = TypeVar("T")
Answers = dict["Member", T]

STRAGGLER_GRACE = 0.05
ASK_ALL_GRACE = 2.0


class Member:
    """One server. A thread of its own keeps calls in order, so no undo overtakes its vote."""

    def __init__(self, store: RedisStore) -> None:
        self.store = store
        self._jobs: SimpleQueue[tuple[float, Callable[[], object]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="dlock-redlock", daemon=True)
        self._starting = threading.Lock()
        self._busy_since: float | None = None

    @property
    def busy_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else monotonic() - since

    def submit(self, job: Callable[[], object]) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._jobs.put((monotonic() + self.store.lease, job))

    def _work(self) -> None:
        while item := self._jobs.get():
            stale_at, job = item
            # Dropping what a frozen server has kept waiting bounds the backlog.
            if (now := monotonic()) < stale_at:
                self._busy_since = now
                # Whoever waits for a job is handed its error; this thread must outlive it.
                with suppress(Exception):
                    job()
                self._busy_since = None
        self.store.close()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive() and self.busy_for < STRAGGLER_GRACE:
            self._thread.join(1)


class Quorum:
    def __init__(self, stores: Sequence[RedisStore], max_wait: float) -> None:
        self.members = [Member(store) for store in stores]
        self.majority = len(stores) // 2 + 1
        self.address = "redlock+" + ";".join(store.address for store in stores)
        self._max_wait = max_wait

    def ask_all(self, call: Callable[[RedisStore], T]) -> Answers[T]:
        """Off the hot path, a server that is merely slow is worth waiting for."""
        return self.ask(call, lambda answers: False, ASK_ALL_GRACE)

    def ask(
        self,
        call: Callable[[RedisStore], T],
        settled: Callable[[Answers[T]], bool] = lambda answers: True,
        grace: float = STRAGGLER_GRACE,
    ) -> Answers[T]:
        """Call every server. Wait for a majority, and briefly for the rest unless `settled`."""
        replies: SimpleQueue[tuple[Member, T | Exception]] = SimpleQueue()

        def call_one(member: Member) -> None:
            try:
                replies.put((member, call(member.store)))
            except StoreUnavailable as error:
                # A copy: left unread, the error would keep this queue alive through its traceback.
                replies.put((member, type(error)(*error.args)))
            except Exception as error:
                replies.put((member, error))

        for member in self.members:
            member.submit(partial(call_one, member))
        answers: Answers[T] = {}
        errors: list[StoreUnavailable] = []
        silent, give_up = set(self.members), monotonic() + self._max_wait
        while len(answers) + len(silent) >= self.majority and silent:
            if len(answers) >= self.majority:
                if settled(answers) or all(member.busy_for > grace for member in silent):
                    break
                give_up = min(give_up, monotonic() + grace)
            try:
                member, reply = replies.get(timeout=max(give_up - monotonic(), 0))
            except Empty:
                break
            silent.remove(member)
            if isinstance(reply, StoreUnavailable):
                errors.append(reply)
            elif isinstance(reply, Exception):
                raise reply
            else:
                answers[member] = reply
        if len(answers) < self.majority:
            denied = any(isinstance(error, AccessDenied) for error in errors)
            problem = " ".join([f"No majority of {self.address} answers.", *map(str, errors)])
            raise (AccessDenied if denied else StoreUnavailable)(problem)
        return answers
