"""Holds, wait queues and claims that count if a majority of the servers has them."""

import math
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any

from celery_dlock.errors import AccessDenied, ConfigurationError, StoreUnavailable
from celery_dlock.stores.base import (
    ABSENT,
    AcquireRequest,
    Claim,
    Conditions,
    Granted,
    QueueEntry,
    Refused,
    Removal,
    Snapshot,
    Store,
)
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.redis.history import Closed, wait_out
from celery_dlock.stores.redis.store import RedisStore
from celery_dlock.stores.redlock.quorum import Answers, Member, Quorum

DRIFT = 0.01
SPLIT_VOTE_PAUSE = 0.01
SPLIT_VOTE_TRIES = 5
FRONT_RANK = "0"
FIRST_VOTE_GRACE = 0.5


class RedlockStore(Store):
    has_threads = True

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        urls = [part.strip() for part in url[len("redlock+") :].split(";") if part.strip()]
        stores = [RedisStore(part, options, prefix, lease, is_polled=False) for part in urls]
        servers = {store.address.partition("://")[2].rpartition("/")[0] for store in stores}
        if len(servers) < max(3, len(urls)):
            raise ConfigurationError(
                "Redlock needs three or more different servers: "
                "dlock_url = 'redlock+redis://a;redis://b;redis://c'."
            )
        self.lease = lease * (1 - DRIFT)
        self._quorum = quorum = Quorum(stores, max_wait=self.lease / 2)
        self._ask, self._members, self._majority = quorum.ask, quorum.members, quorum.majority
        self.address = quorum.address
        self._held: dict[str, tuple[str, int]] = {}
        """The label and token of each of our owners."""
        self._inboxes: Inboxes[str] = Inboxes()
        self._listening: set[str] = set()
        self._has_voted = False

    def check_limit(self, limit: int) -> None:
        if limit > 1:
            raise ConfigurationError(
                "Redlock admits one holder only, because majorities cannot count higher. "
                "For a limit above 1, use one Redis, Sentinel, Cluster or ZooKeeper."
            )

    def acquire(self, request: AcquireRequest) -> Granted | Refused:
        self.check_limit(request.limit)
        return wait_out(self, self._try_acquire, request)

    def _try_acquire(self, request: AcquireRequest) -> Granted | Refused | Closed:
        give_up = monotonic() + self.lease / 2
        for attempt in range(SPLIT_VOTE_TRIES):
            answer: Granted | Refused | Closed | None = None
            try:
                answer = self._vote(request, give_up)
            finally:
                if not isinstance(answer, Granted):
                    self._undo(request)
            if not isinstance(answer, Refused):
                return answer
            holders, queue, claims = answer.snapshot
            # With nothing in the way, rivals have split the vote.
            if holders or queue or request.is_refused_by(claims):
                return answer
            sleep(random.uniform(0, SPLIT_VOTE_PAUSE * 2**attempt))
        return Refused(Snapshot([], [], claims))

    def _vote(self, request: AcquireRequest, give_up: float) -> Granted | Refused | Closed:
        granted: set[RedisStore] = set()

        def vote(store: RedisStore) -> Granted | Refused | Closed:
            if isinstance(answer := store.try_acquire(request._replace(claims=())), Granted):
                granted.add(store)
            return answer

        # The first vote waits for slow servers too, so that two names of one server are noticed.
        if self._has_voted:
            answers = self._ask(vote, lambda answers: len(_tokens(answers)) >= self._majority)
        else:
            answers = self._ask(vote, lambda answers: False, FIRST_VOTE_GRACE)
        self._refuse_aliases(answers)
        self._has_voted = True
        if len(tokens := _tokens(answers)) < self._majority:
            closed = [answer for answer in answers.values() if isinstance(answer, Closed)]
            if len(tokens) + len(closed) >= self._majority:
                return min(closed)
            refusals = [answer for answer in answers.values() if isinstance(answer, Refused)]
            return Refused(self._merge([refusal.snapshot for refusal in refusals]))

        def confirm(store: RedisStore) -> None:
            if store not in granted:
                self._copy_hold(store, request.key, request.owner)
            # The next majority shares a server with this one, so its token will be higher.
            store.adopt_token(request.key, request.owner, token)
            if request.claims:
                store.write(request.key, request.claims)

        token = max(tokens)
        self._held[request.owner] = (request.label, token)
        self._ask(confirm)
        if monotonic() > give_up:
            raise StoreUnavailable(f"A majority of {self.address} took over half the lease.")
        return Granted(token)

    def _refuse_aliases(self, members: Iterable[Member]) -> None:
        """Two names of one server would make a majority that one failure can take away."""
        first_named: dict[str, RedisStore] = {}
        for store in (member.store for member in members):
            # Some services show none, or the same dummy value for every server.
            run_id = store.run_id
            if run_id.strip("0") and first_named.setdefault(run_id, store) != store:
                raise ConfigurationError(
                    f"{first_named[run_id].address} and {store.address} are one server. "
                    "Redlock needs three or more different servers in dlock_url."
                )

    def _undo(self, request: AcquireRequest) -> None:
        self._held.pop(request.owner, None)
        for member in self._members:
            member.submit(partial(member.store.release, request.key, request.owner))

    def relabel(self, key: str, owner: str, label: str) -> None:
        if held := self._held.get(owner):
            self._held[owner] = (label, held[1])
        self._ask(lambda store: store.relabel(key, owner, label))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        answers = self._ask(lambda store: store.renew(holds), lambda answers: False)
        held = {}
        for key, owner in holds:
            votes = Counter(answer.get(owner) for answer in answers.values())
            if votes[False] > len(self._members) - self._majority:
                held[owner] = False
                self._held.pop(owner, None)
            elif votes[True] >= self._majority:
                held[owner] = True
                for member, answer in answers.items():
                    if answer.get(owner) is False:
                        member.submit(partial(self._copy_hold, member.store, key, owner))
        return held

    def _copy_hold(self, store: RedisStore, key: str, owner: str) -> None:
        """Put a hold on a server that missed it, so that it outlives the loss of another."""
        if held := self._held.get(owner):
            label, token = held
            answer = store.try_acquire(AcquireRequest(key, owner, label=label, rank=FRONT_RANK))
            if isinstance(answer, Granted):
                store.adopt_token(key, owner, token)
            elif isinstance(answer, Closed):
                store.restore(key, owner, label, token)

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        self._held.pop(owner, None)
        if claims:
            # A copy of the message may take the key as soon as a majority has released it.
            self.write(key, claims)
        self._ask(lambda store: store.release(key, owner))

    def ticket(self, key: str = "") -> int:
        return max(self._ask(RedisStore.ticket).values())

    def enqueue(self, entry: QueueEntry) -> float:
        answers = self._ask(
            lambda store: store.enqueue(entry),
            lambda answers: list(answers.values()).count(0) >= self._majority,
        )
        return sorted(answers.values())[self._majority - 1]

    def dequeue(self, key: str, rank: str) -> None:
        self._ask(lambda store: store.dequeue(key, rank))

    def listen(self, inbox: str, timeout: float) -> list[str] | None:
        ranks = self._inboxes.take(inbox, timeout)
        if inbox not in self._listening:
            self._listening.add(inbox)
            for member in self._members:
                args = (member.store, inbox)
                threading.Thread(None, self._forward, "dlock-redlock", args, daemon=True).start()
        return ranks

    def _forward(self, store: RedisStore, inbox: str) -> None:
        while inbox in self._listening:
            try:
                ranks = store.listen(inbox, self.lease / 4)
            except StoreUnavailable:
                sleep(min(self.lease / 8, 1))
                continue
            for rank in [None] if ranks is None else ranks:
                self._inboxes.put(inbox, rank)

    def write(self, key: str, claims: Sequence[Claim], provided: Conditions | None = None) -> bool:
        def is_written(answers: Answers[bool]) -> bool:
            return sum(answers.values()) >= self._majority

        if is_written(self._ask(lambda store: store.write(key, claims, provided), is_written)):
            return True
        # Left on a minority, a new claim would fail each later write that needs it absent.
        new = {name for name, value in (provided or {}).items() if value == ABSENT}
        undo = [Removal(name, value) for name, value, ttl in claims if ttl and name in new]
        for member in self._members if undo else ():
            member.submit(partial(member.store.write, key, undo))
        return False

    def read(self, key: str, names: Sequence[str] = ()) -> Snapshot:
        snapshots = self._ask(lambda store: store.read(key, names), lambda answers: False)
        return self._merge(list(snapshots.values()), claim_votes=self._majority)

    def scan(self, only: str = "") -> Iterator[tuple[str, Snapshot]]:
        snapshots = defaultdict(list)
        for member in self._quorum.ask_all(RedisStore.ticket):
            for key, snapshot in member.store.scan(only):
                snapshots[key].append(snapshot)
        merged = ((key, self._merge(seen)) for key, seen in snapshots.items())
        return ((key, snapshot) for key, snapshot in merged if any(snapshot))

    def sweep(self) -> None:
        self._ask(RedisStore.sweep)

    def weaknesses(self) -> list[str]:
        denials: list[AccessDenied] = []

        def inspect(store: RedisStore) -> list[str]:
            try:
                return store.weaknesses()
            except AccessDenied as denial:
                denials.append(denial)
                raise

        answers = self._quorum.ask_all(inspect)
        if denials:
            # The others would hide it until the day that one of them fails.
            raise denials[0]
        self._refuse_aliases(answers)
        found = [weakness for answer in answers.values() for weakness in answer]
        for where in (member.store.address for member in self._members if member not in answers):
            found.append(f"Redis at {where} is silent: one more failure may stop all locking.")
        return found

    def close(self) -> None:
        self._listening.clear()
        self._inboxes.wake_all()
        for member in self._members:
            member.close()

    def _merge(self, snapshots: list[Snapshot], claim_votes: int = 1) -> Snapshot:
        """A holder counts if a majority has it: one with fewer votes is about to back out."""
        copies = [holder for snapshot in snapshots for holder in snapshot.holders]
        owners = Counter(holder.owner for holder in copies)
        # The lowest token wins: a late server's own is higher until it adopts the agreed one.
        copies.sort(key=lambda holder: -(holder.token or math.inf))
        holders = {h.owner: h for h in copies if owners[h.owner] >= self._majority}
        # Votes go to values: a server that was away has an old value under the same name.
        seen = [claim for snapshot in snapshots for claim in snapshot.claims.values()]
        votes = Counter(claim[:2] for claim in seen)
        seen.sort(key=lambda claim: votes[claim[:2]])
        claims = {claim.name: claim for claim in seen if votes[claim[:2]] >= claim_votes}
        queue = max((snapshot.queue for snapshot in snapshots), key=len, default=[])
        return Snapshot(list(holders.values()), queue, claims)


def _tokens(answers: Answers[Granted | Refused | Closed]) -> list[int]:
    return [answer.token for answer in answers.values() if isinstance(answer, Granted)]
