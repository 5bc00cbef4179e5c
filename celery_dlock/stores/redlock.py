"""Redlock: what a majority of independent Redis servers say."""

import random
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, TypeVar

from celery_dlock.errors import AccessDenied, ConfigurationError, StoreUnavailable
from celery_dlock.stores.base import Bid, Claim, Place, Store, View
from celery_dlock.stores.inboxes import Inboxes
from celery_dlock.stores.redis.store import RedisStore

T = TypeVar("T")
Answers = dict["_Member", T]

DRIFT = 0.01
STRAGGLER_GRACE = 0.05
SPLIT_VOTE_PAUSE = 0.01
SPLIT_VOTE_TRIES = 5
FRONT_RANK = "0"


class _Member:
    """One server. A thread of its own keeps calls in order, so that an undo follows its bid."""

    def __init__(self, store: RedisStore) -> None:
        self.store = store
        self._jobs: SimpleQueue[tuple[float, Callable[[], object]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="dlock-redlock", daemon=True)
        self._starting = threading.Lock()
        self._busy_since: float | None = None

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and monotonic() - since > STRAGGLER_GRACE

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
                with suppress(StoreUnavailable):
                    job()
                self._busy_since = None
        self.store.close()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive() and not self.is_stalled:
            self._thread.join(1)


class RedlockStore(Store):
    has_threads = True
    counts_holders = False

    def __init__(self, url: str, options: Mapping[str, Any], prefix: str, lease: float) -> None:
        urls = [part.strip() for part in url[len("redlock+") :].split(";") if part.strip()]
        self._members = [_Member(RedisStore(part, options, prefix, lease)) for part in urls]
        addresses = [member.store.address for member in self._members]
        if len(set(addresses)) < max(3, len(urls)):
            raise ConfigurationError(
                "Redlock needs three or more different servers: "
                "dlock_url = 'redlock+redis://a;redis://b;redis://c'."
            )
        self.address = "redlock+" + ";".join(addresses)
        self.lease = lease * (1 - DRIFT)
        self._majority = len(urls) // 2 + 1
        self._labels: dict[str, str] = {}
        self._inboxes: Inboxes[str] = Inboxes()
        self._listening: set[str] = set()

    def acquire(self, bid: Bid) -> int | View:
        for attempt in range(SPLIT_VOTE_TRIES):
            answers = self._ask(
                lambda store: store.acquire(bid._replace(claims=())),
                lambda answers: len(_tokens(answers)) >= self._majority,
            )
            if len(tokens := _tokens(answers)) >= self._majority:
                return self._confirm(bid, max(tokens))
            for member in self._members:
                member.submit(partial(member.store.release, bid.key, bid.owner))
            view = self._merge([view for view in answers.values() if isinstance(view, View)])
            if any(view):
                break
            sleep(random.uniform(0, SPLIT_VOTE_PAUSE * 2**attempt))
        return view

    def _confirm(self, bid: Bid, token: int) -> int:
        def confirm(store: RedisStore) -> None:
            # The next majority shares a server with this one, so its token will be higher.
            store.raise_token(bid.key, token)
            if bid.claims:
                store.write(bid.key, bid.claims)

        self._ask(confirm)
        self._labels[bid.owner] = bid.label
        return token

    def relabel(self, key: str, owner: str, label: str) -> None:
        self._ask(lambda store: store.relabel(key, owner, label))

    def renew(self, holds: Sequence[tuple[str, str]]) -> dict[str, bool]:
        answers = self._ask(lambda store: store.renew(holds), lambda answers: False)
        held = {}
        for key, owner in holds:
            votes = Counter(answer.get(owner) for answer in answers.values())
            if votes[False] > len(self._members) - self._majority:
                held[owner] = False
                self._labels.pop(owner, None)
            elif votes[True] >= self._majority:
                held[owner] = True
                for member, answer in answers.items():
                    if answer.get(owner) is False:
                        member.submit(partial(self._spread, member.store, key, owner))
        return held

    def _spread(self, store: RedisStore, key: str, owner: str) -> None:
        """Put a hold on a server that missed it, so that it outlives the loss of another."""
        if (label := self._labels.get(owner)) is not None:
            store.acquire(Bid(key, owner, label=label, rank=FRONT_RANK))

    def release(self, key: str, owner: str, claims: Sequence[Claim] = ()) -> None:
        self._labels.pop(owner, None)
        if claims:
            # A copy of the message may take the key as soon as a majority has released it.
            self.write(key, claims)
        self._ask(lambda store: store.release(key, owner))

    def ticket(self) -> int:
        return max(self._ask(RedisStore.ticket).values())

    def stand(self, place: Place) -> float:
        answers = self._ask(
            lambda store: store.stand(place),
            lambda answers: list(answers.values()).count(0) >= self._majority,
        )
        return sorted(answers.values())[self._majority - 1]

    def leave(self, key: str, rank: str) -> None:
        self._ask(lambda store: store.leave(key, rank))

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
            if ranks is None:
                self._inboxes.put(inbox, None)
            for rank in ranks or ():
                self._inboxes.put(inbox, rank)

    def write(self, key: str, claims: Sequence[Claim], provided: str = "") -> None:
        self._ask(lambda store: store.write(key, claims, provided))

    def read(self, key: str, names: Sequence[str] = ()) -> View:
        views = self._ask(lambda store: store.read(key, names), lambda answers: False)
        return self._merge(list(views.values()), claim_votes=self._majority)

    def survey(self) -> Iterator[tuple[str, View]]:
        views = defaultdict(list)
        for member in self._ask(RedisStore.ticket, lambda answers: False):
            for key, view in member.store.survey():
                views[key].append(view)
        merged = ((key, self._merge(seen)) for key, seen in views.items())
        return ((key, view) for key, view in merged if any(view))

    def sweep(self) -> None:
        self._ask(RedisStore.sweep)

    def weaknesses(self) -> list[str]:
        answers = self._ask(RedisStore.weaknesses, lambda answers: False)
        silent = [member.store.address for member in self._members if member not in answers]
        found = [weakness for answer in answers.values() for weakness in answer]
        return found + [f"Redis at {where} is silent or refuses us." for where in silent]

    def close(self) -> None:
        self._listening.clear()
        self._inboxes.unsettle()
        for member in self._members:
            member.close()

    def _merge(self, views: list[View], claim_votes: int = 1) -> View:
        """A holder counts if a majority has it: one with fewer votes is about to back out."""
        owners = Counter(holder.owner for view in views for holder in view.holders)
        holders = {
            h.owner: h for v in views for h in v.holders if owners[h.owner] >= self._majority
        }
        names = Counter(name for view in views for name in view.claims)
        claims = {n: c for v in views for n, c in v.claims.items() if names[n] >= claim_votes}
        line = max((view.line for view in views), key=len, default=[])
        return View(list(holders.values()), line, claims)

    def _ask(
        self,
        call: Callable[[RedisStore], T],
        settled: Callable[[Answers[T]], bool] = lambda answers: True,
    ) -> Answers[T]:
        """Call every server. Wait for a majority, and briefly for the rest unless `settled`."""
        replies: SimpleQueue[tuple[_Member, T | StoreUnavailable]] = SimpleQueue()

        def ask(member: _Member) -> None:
            try:
                replies.put((member, call(member.store)))
            except StoreUnavailable as error:
                replies.put((member, error))

        for member in self._members:
            member.submit(partial(ask, member))
        answers: Answers[T] = {}
        errors: list[StoreUnavailable] = []
        silent, give_up = set(self._members), monotonic() + self.lease / 2
        while len(answers) + len(silent) >= self._majority and silent:
            if len(answers) >= self._majority:
                if settled(answers) or all(member.is_stalled for member in silent):
                    break
                give_up = min(give_up, monotonic() + STRAGGLER_GRACE)
            try:
                member, reply = replies.get(timeout=max(give_up - monotonic(), 0))
            except Empty:
                break
            silent.remove(member)
            if isinstance(reply, StoreUnavailable):
                errors.append(reply)
            else:
                answers[member] = reply
        if len(answers) < self._majority:
            denied = any(isinstance(error, AccessDenied) for error in errors)
            problem = " ".join([f"No majority of {self.address} answers.", *map(str, errors)])
            raise (AccessDenied if denied else StoreUnavailable)(problem)
        return answers


def _tokens(answers: Answers[int | View]) -> list[int]:
    return [answer for answer in answers.values() if isinstance(answer, int)]
