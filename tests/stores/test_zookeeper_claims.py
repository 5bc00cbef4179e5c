"""Claims on ZooKeeper when other clients get between a read and the write that rests on it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count

import pytest
from kazoo.exceptions import BadVersionError, NoNodeError, NotEmptyError

from celery_dlock.features.unique.queued import Queued, Terms, terms_claim
from celery_dlock.leases.ids import new_id
from celery_dlock.messages.header import Header
from celery_dlock.stores import open_store
from celery_dlock.stores.base import ABSENT, AcquireRequest, Claim, Granted, Refused, Removal
from harness.processes import until
from harness.proxy import Proxy

RACERS = 8
LAPSED = Claim("c", "old", 0.001)


@pytest.fixture
def connect(zookeeper_server):
    prefix = new_id()
    with ExitStack() as stack:

        def connect(url=zookeeper_server.url):
            store = stack.enter_context(closing(open_store(url, {}, prefix, 30)))
            store.ticket()
            return store

        yield connect


def value_of(store, key="k", name="c"):
    return claim.value if (claim := store.read(key, [name]).claims.get(name)) else ABSENT


def path_of(store, key="k"):
    return store._tree.claims._path(key, "c")


def leave_lapsed(key, *stores):
    stores[0].write(key, [LAPSED])
    until(lambda: not any(value_of(store, key) for store in stores))


@contextmanager
def before_request(number, store, interference):
    """Interferes once the earlier requests are answered. Yields a list that gets its outcome."""
    client, thread, numbers, outcome = (
        store._session.client,
        threading.current_thread(),
        count(),
        [],
    )
    call = client._call

    def intercept(request, result):
        if threading.current_thread() is thread and next(numbers) == number:
            client.sync("/")
            outcome.append(interference())
        return call(request, result)

    client._call = intercept
    try:
        yield outcome
    finally:
        del client._call


def at_each_step(store, prepare, operation, interference):
    """Yields the key and both outcomes, for each point at which a rival can get in."""
    for step in count():
        key = str(step)
        prepare(key)
        with before_request(step, store, lambda key=key: interference(key)) as outcome:
            result = operation(key)
        if not outcome:
            assert step > 1
            return
        yield key, result, outcome[0]


def sweep_as_the_last_release(store, key):
    with suppress(NoNodeError, BadVersionError, NotEmptyError):
        path = path_of(store, key)
        store._session.client.delete(path, store._session.client.get(path)[1].version)


def sweep(store, key):
    store._session.run(store._tree.claims.inspect, [path_of(store, key)])


@pytest.mark.parametrize("rivals_sweep", [sweep, sweep_as_the_last_release])
class TestALapsedClaimThatIsSweptAndMadeAgain:
    @pytest.fixture
    def race(self, connect, rivals_sweep):
        self.slow, rival = connect(), connect()

        def make_again(key):
            if not value_of(rival, key):
                rivals_sweep(rival, key)
            return rival.write(key, [Claim("c", "rival", 60)], {"c": ABSENT})

        def prepare(key):
            leave_lapsed(key, rival, self.slow)

        return lambda operation: at_each_step(self.slow, prepare, operation, make_again)

    def test_outlives_a_slow_sweeper(self, race):
        for key, _, _ in race(lambda key: sweep(self.slow, key)):
            assert value_of(self.slow, key) == "rival"

    def test_is_not_overwritten_by_a_writer_that_found_it_absent(self, race):
        def write(key):
            return self.slow.write(key, [Claim("c", "slow", 60)], {"c": ABSENT})

        for key, slow_won, rival_won in race(write):
            assert slow_won != rival_won
            assert value_of(self.slow, key) == ("slow" if slow_won else "rival")


@pytest.mark.parametrize(
    "arguments",
    [([Removal("c", "old")],), ([Removal("c")], {"c": "old"}), ([LAPSED], {"c": "old"})],
    ids=["ending", "removal", "overwrite"],
)
def test_a_write_that_is_meant_for_one_value_spares_its_successor(connect, arguments):
    slow, rival = connect(), connect()

    def replace(key):
        rival.write(key, [Removal("c")])
        rival.write(key, [Claim("c", "new", 60)])

    def prepare(key):
        rival.write(key, [Claim("c", "old", 60)])

    for key, _, _ in at_each_step(slow, prepare, lambda key: slow.write(key, *arguments), replace):
        assert value_of(slow, key) == "new"


def test_a_claim_can_be_required_absent_without_being_written(connect):
    stores = connect(), connect()

    def write(store, key, name, other):
        return store.write(key, [Claim(name, "v", 60)], {other: ABSENT})

    for _, first_won, second_won in at_each_step(
        stores[0],
        lambda key: None,
        lambda key: write(stores[0], key, "a", "b"),
        lambda key: write(stores[1], key, "b", "a"),
    ):
        assert first_won != second_won


@pytest.mark.parametrize("before", [None, LAPSED, Claim("c", "old", 60)], ids=str)
def test_of_many_racing_writers_one_wins_and_no_pin_is_left(connect, before):
    stores, start = [connect() for _ in range(RACERS)], threading.Barrier(RACERS)
    expected = ABSENT if before in (None, LAPSED) else before.value

    def race(number, key):
        start.wait()
        if number % 2:
            sweep(stores[number], key)
        return stores[number].write(key, [Claim("c", str(number), 60)], {"c": expected})

    with ThreadPoolExecutor(RACERS) as pool:
        for key in map(str, range(10)):
            if before is LAPSED:
                leave_lapsed(key, *stores)
            elif before:
                stores[0].write(key, [before])
            wins = list(pool.map(race, range(RACERS), [key] * RACERS))
            assert wins.count(True) == 1
            assert value_of(stores[0], key) == str(wins.index(True))
            until(
                lambda key=key: not stores[0]._session.client.get_children(path_of(stores[0], key))
            )


@pytest.mark.parametrize("is_lapsed", [False, True])
def test_a_writer_whose_reply_is_lost_learns_that_it_won(zookeeper_server, connect, is_lapsed):
    with Proxy(zookeeper_server.port) as link:
        store = connect(link.route(zookeeper_server.url))
        leave_lapsed("k" if is_lapsed else "another key", store)
        link.lose_reply_to(b"the winner")
        assert store.write("k", [Claim("c", "the winner", 60)], {"c": ABSENT})
        link.lose_reply_to(b"c:k")
        assert not store.write("k", [Claim("c", "the loser", 60)], {"c": ABSENT})
        assert (link.replies_lost, value_of(store)) == (2, "the winner")
        store.close()


def test_a_pin_that_was_left_behind_keeps_no_claim_and_is_swept(connect):
    store = connect()
    for key in "ab":
        store.write(key, [Claim("c", "v", 60)])
        store._session.client.create(f"{path_of(store, key)}/pin-left", ephemeral=True)
    store.write("a", [Removal("c")])
    until(lambda: store.sweep() or not store._session.client.get_children(path_of(store, "b")))
    assert [key for key, _ in store.scan()] == ["b"]


def test_a_unique_call_is_seen_while_its_sender_says_that_it_is_queued(connect):
    worker, sender = connect(), connect()
    publishing = [terms_claim("c", "id", Terms(is_publishing=True), 30)]
    published = [Claim("queued-c", "0 id", 30), terms_claim("c", "id", Terms(), 30)]
    steps = at_each_step(
        worker,
        lambda key: sender.write(key, publishing),
        lambda key: Queued.of(worker, Header(call="c", key=key)).id,
        lambda key: sender.write(key, published),
    )
    assert {seen for _, seen, _ in steps} == {"id"}


def test_of_two_requests_that_write_the_claim_which_refuses_them_one_is_granted(connect):
    slow, quick = connect(), connect()

    def ask(store):
        owner = new_id()
        claims = [Claim("c", owner, 60)]
        return store.acquire(AcquireRequest("k", owner, 2, "", "", {"c": ABSENT}, claims))

    write, overtaking = slow._tree.claims.write, []

    def write_late(*args):
        overtaking.append(overtaking or ask(quick))
        return write(*args)

    slow._tree.claims.write = write_late
    assert isinstance(ask(slow), Refused)
    assert isinstance(overtaking[0], Granted)
    assert len(quick.read("k").holders) == 1
