import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kazoo.client import KazooClient

from celery_dlock import StoreUnavailable
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import ABSENT, AcquireRequest, Claim, QueueEntry, Refused
from celery_dlock.stores.memory import MemoryStore
from celery_dlock.stores.proxy import ProxyClient, ProxyServer
from harness.marks import on_both_stores
from harness.processes import ask, until
from harness.proxy import Proxy
from harness.servers import ZooKeeper
from harness.store_suite import StoreSuite, clients_of, is_refused, take


class TestMemory(StoreSuite):
    @pytest.fixture
    def connect(self):
        stores = {}
        return lambda lease: stores.setdefault(lease, MemoryStore(lease))


class TestRedis(StoreSuite):
    @pytest.fixture
    def connect(self, redis_server):
        yield from clients_of(redis_server.url)


class TestZooKeeper(StoreSuite):
    @pytest.fixture
    def connect(self, zookeeper_server):
        yield from clients_of(zookeeper_server.url + "/a/chroot")


class TestProxy(StoreSuite):
    @pytest.fixture
    def connect(self):
        with ExitStack() as stack:

            @cache
            def server(lease):
                store = MemoryStore(lease)
                return stack.enter_context(closing(ProxyServer(lambda: store)))

            def connect(lease):
                store = ProxyClient(server(lease).sender, "proxy", lease)
                return stack.enter_context(closing(store))

            yield connect

    def test_an_unexpected_error_of_the_store_is_named(self, store):
        with pytest.raises(StoreUnavailable, match="TypeError"):
            store.write("k", [Claim("c", "v", "soon")])


@contextmanager
def size_of(server, prefix):
    """A function that counts what the server has under a prefix."""
    if server.url.startswith("redis"):
        yield server.client.dbsize
        return
    client = KazooClient(f"127.0.0.1:{server.port}")
    client.start()

    def size(path=f"/{prefix}"):
        if not client.exists(path):
            return 0
        return 1 + sum(size(f"{path}/{child}") for child in client.get_children(path))

    yield size
    client.stop()
    client.close()


@on_both_stores
def test_ten_thousand_keys_leave_the_store_as_small_as_before(store_server):
    prefix = uuid.uuid4().hex
    store = open_store(store_server.url, {}, prefix, 30)
    with closing(store), size_of(store_server, prefix) as size:
        store.release("first", take(store, "first")[0])
        before = size()
        for number in range(10_000):
            store.release(str(number), take(store, str(number))[0])
        assert size() == before


@on_both_stores
def test_what_the_dead_leave_and_lapsed_claims_are_cleared_away(store_server):
    prefix = uuid.uuid4().hex
    dead, living = (open_store(store_server.url, {}, prefix, 1) for _ in range(2))
    with closing(living), size_of(store_server, prefix) as size:
        living.release("first", take(living, "first", claims=[Claim("c", "v", 0.001)])[0])
        for key in map(str, range(20)):
            take(dead, key, claims=[Claim("c", "v", 1)])
            dead.enqueue(QueueEntry(key, "1"))
        assert size() > 40
        dead.close()
        # The token and the epoch on Redis; the prefix and its two folders on ZooKeeper.
        floor = 2 if store_server.url.startswith("redis") else 3
        until(lambda: living.sweep() or size() == floor)


STORM = """
import signal, sys
from celery_dlock.stores import open_store

def interrupt(*_):
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
store = open_store(sys.argv[1], {}, "p", 30)
link = store._client.server(store._space("k"))._idle.take()
for number in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0001 + number / 300_000)
        while True:
            link.exchange("EXISTS", *range(2000))
    except KeyboardInterrupt:
        assert link.exchange("ECHO", number) == str(number)
"""


def test_a_signal_in_the_middle_of_a_command_leaves_the_connection_usable(redis_server):
    subprocess.run([sys.executable, "-c", STORM, redis_server.url], check=True)


def test_on_zookeeper_each_waiter_watches_only_the_node_before_it(zookeeper_server):
    prefix = uuid.uuid4().hex
    stores = [open_store(zookeeper_server.url, {}, prefix, 30) for _ in range(4)]
    owner, _ = take(stores[0])
    for rank, store in enumerate(stores[1:]):
        store.enqueue(QueueEntry("k", str(rank)))
    watches = [line.strip() for line in ask(zookeeper_server.port, b"wchc").decode().splitlines()]
    watched = sorted(line.rpartition("/")[2] for line in watches if prefix in line)
    assert watched == [f"hold-{owner}", "wait-0", "wait-1"]
    for store in stores:
        store.close()


def test_on_zookeeper_an_entry_whose_request_failed_can_still_be_given_up(zookeeper_server):
    with Proxy(zookeeper_server.port) as link:
        store = open_store(link.route(zookeeper_server.url), {}, uuid.uuid4().hex, 4)
        store.enqueue(QueueEntry("k", "1"))
        link.swallow_request_with(b"the label", then_cut=True)
        with pytest.raises(StoreUnavailable):
            store.acquire(AcquireRequest("k", "owner", label="the label", rank="1"))
        link.heal()
        store.dequeue("k", "1")
        assert not any(store.read("k"))
        store.close()


def test_on_zookeeper_a_request_that_a_rival_overtook_backs_out(zookeeper_server):
    prefix = uuid.uuid4().hex
    slow, rival = (open_store(zookeeper_server.url, {}, prefix, 30) for _ in range(2))
    with closing(slow), closing(rival):
        take(rival, limit=2)
        look = slow._tree.look

        def look_and_be_overtaken(*args):
            slow._tree.look, found = look, look(*args)
            take(rival, limit=2)
            return found

        slow._tree.look = look_and_be_overtaken
        assert isinstance(slow.acquire(AcquireRequest("k", "slow", limit=2)), Refused)
        assert len(rival.read("k").holders) == 2


def test_on_zookeeper_a_request_sees_a_claim_that_came_after_its_first_look(zookeeper_server):
    prefix = uuid.uuid4().hex
    slow, rival = (open_store(zookeeper_server.url, {}, prefix, 30) for _ in range(2))
    with closing(slow), closing(rival):
        look = slow._tree.look

        def look_and_be_overtaken(*args, **kwargs):
            slow._tree.look, found = look, look(*args, **kwargs)
            rival.release("k", take(rival)[0], [Claim("done", "v", 30)])
            return found

        slow._tree.look = look_and_be_overtaken
        assert list(
            slow.acquire(AcquireRequest("k", "slow", conditions={"done": ABSENT})).snapshot.claims
        ) == ["done"]
        assert not rival.read("k").holders


def test_on_zookeeper_a_refused_request_never_holds_the_key(zookeeper_server):
    with closing(open_store(zookeeper_server.url, {}, uuid.uuid4().hex, 30)) as store:
        store.write("k", [Claim("done", "v", 30)])
        assert is_refused(store, conditions={"done": ABSENT})
        assert store._session.client.exists(store._tree.locks).cversion == 0


def test_a_client_outlives_a_zookeeper_that_has_lost_its_data(folder):
    with ZooKeeper(folder) as server, closing(open_store(server.url, {}, "p", 2)) as store:
        for _ in range(20):
            store.ticket()
        server.teardown()
        shutil.rmtree(server.data / "version-2")
        server.start()

        def answers():
            with suppress(StoreUnavailable):
                return store.ticket()

        until(answers)


keys, names = st.sampled_from("ab"), st.sampled_from("xy")
limits, ranks = st.integers(1, 3), st.sampled_from("1234")
claims = st.lists(
    st.builds(Claim, names, st.sampled_from("vw"), st.sampled_from([0, 60])) | names.map(Claim),
    max_size=2,
    unique_by=lambda claim: claim.name,
)
conditions = st.dictionaries(names, st.sampled_from(["", "v", "w"]))
operations = st.one_of(
    st.tuples(st.just("acquire"), keys, limits, st.just("") | ranks, conditions, claims),
    st.tuples(st.just("release"), st.integers(0, 9), claims),
    st.tuples(st.just("enqueue"), keys, ranks, limits),
    st.tuples(st.just("dequeue"), keys, ranks),
    st.tuples(st.just("write"), keys, claims, conditions),
)


def play(store, script, scope):
    """All that can be observed of a series of operations, less times and tokens."""
    requests = []
    for number, (verb, *args) in enumerate(script):
        if verb == "acquire":
            requests.append(
                AcquireRequest(scope + args[0], f"{scope}{number}", args[1], str(number), *args[2:])
            )
            yield isinstance(store.acquire(requests[-1]), Refused)
        elif verb == "release" and requests:
            store.release(*requests[args[0] % len(requests)][:2], args[1])
        elif verb == "enqueue":
            yield store.enqueue(QueueEntry(scope + args[0], args[1], args[2], str(number))) == 0
        elif verb != "release":
            getattr(store, verb)(scope + args[0], *args[1:])
        for view in (store.read(scope + key, "xy") for key in "ab"):
            found = {claim[:2] for claim in view.claims.values()}
            yield sorted(holder[:2] for holder in view.holders), view.queue, found
        yield store.renew([request[:2] for request in requests])


@on_both_stores
def test_a_real_store_behaves_as_the_memory_store_does(store_server):
    with closing(open_store(store_server.url, {}, uuid.uuid4().hex, 60)) as store:

        @settings(max_examples=60)
        @given(st.lists(operations, min_size=5, max_size=15))
        def compare(script):
            scope = new_id()
            assert list(play(store, script, scope)) == list(play(MemoryStore(60), script, scope))

        compare()
