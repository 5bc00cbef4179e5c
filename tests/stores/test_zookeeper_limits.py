"""What ZooKeeper cannot do is refused, at start or at once, and harms nothing else."""

import struct
from contextlib import closing
from itertools import count

import pytest
from kazoo.client import KazooClient
from kazoo.security import make_acl

from celery_dlock import ConfigurationError, StoreUnavailable
from celery_dlock.errors import AccessDenied
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import AcquireRequest, Claim, QueueEntry
from harness.proxy import Proxy
from harness.servers import ZooKeeper
from harness.store_suite import is_refused, take

MEGABYTE = "x" * 2**20


def check(url, lease=30, **options):
    with closing(open_store(url, options, "p", lease)) as store:
        return store.weaknesses()


@pytest.fixture
def admin(zookeeper_server):
    client = KazooClient(f"127.0.0.1:{zookeeper_server.port}")
    client.start(30)
    yield client
    client.stop()
    client.close()


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("acquire", [AcquireRequest("other", "owner", label=MEGABYTE)]),
        ("enqueue", [QueueEntry("other", "1", label=MEGABYTE)]),
        ("relabel", ["k", "owner", MEGABYTE]),
        ("write", ["k", [Claim(str(number), "x" * 2**15, 60) for number in range(33)]]),
        ("write", [MEGABYTE, [Claim("c", "v", 60)]]),
        ("read", ["é" * 200_000]),
    ],
    ids=["request", "entry", "label", "claims in sum", "key", "encoded key"],
)
def test_an_oversized_request_is_refused_and_drops_no_connection(
    zookeeper_server, method, arguments
):
    with closing(open_store(zookeeper_server.url, {}, new_id(), 4)) as store:
        store.ticket()
        generation = store._session.generation
        with pytest.raises(ConfigurationError, match="at most 1,000,000 bytes"):
            getattr(store, method)(*arguments)
        take(store, label="x" * 990_000)
        assert store._session.generation == generation


def test_a_release_with_oversized_claims_still_frees_the_key(zookeeper_server):
    with closing(open_store(zookeeper_server.url, {}, new_id(), 4)) as store:
        with pytest.raises(ConfigurationError):
            store.release("k", take(store)[0], [Claim("c", MEGABYTE, 60)])
        assert not is_refused(store)


def test_entries_leave_room_for_holds_where_no_second_connection_is_allowed(folder):
    with ZooKeeper(folder, maxClientCnxns=1) as server:
        store = open_store(f"{server.url}/{'c' * 10_000}", {}, "p", 4)

        def stand_everywhere():
            for number in range(100):
                store.enqueue(QueueEntry(f"place{number}", "1"))

        with closing(store):
            with pytest.raises(StoreUnavailable, match="maxClientCnxns"):
                stand_everywhere()
            # Several times the room in all, so it must be given back.
            for _ in range(4):
                for key, owner in [(key, take(store, key)[0]) for key in map(str, range(35))]:
                    store.release(key, owner)


def test_a_waiter_in_a_further_session_is_woken_and_gives_up_its_entry(zookeeper_server):
    url = f"{zookeeper_server.url}/{'c' * 10_000}"
    with closing(open_store(url, {}, new_id(), 30)) as store:
        owner, _ = take(store)
        numbers = count()
        while len(store._sessions) == 1:
            store.enqueue(QueueEntry(f"place{next(numbers)}", "1"))
        store.listen("inbox", 0)
        assert store.enqueue(QueueEntry("k", "1", inbox="inbox"))
        store.release("k", owner)
        assert store.listen("inbox", 30) == ["1"]
        take(store, rank="1")
        assert not store.read("k").queue


class BeforeThreeFive(Proxy):
    """Renumbers the requests that came with 3.5, so that the server does not know them."""

    def _pump(self, source, sink, is_request):
        super()._pump(_Renumbered(source) if is_request else source, sink, is_request)


class _Renumbered:
    def __init__(self, connection):
        self._stream = connection.makefile("rb")
        self.shutdown, self._close = connection.shutdown, connection.close

    def recv(self, _):
        if not (length := self._stream.read(4)):
            return b""
        request = self._stream.read(struct.unpack(">i", length)[0])
        (kind,) = struct.unpack(">i", request[4:8])
        return (
            length + request[:4] + struct.pack(">i", 77 if 15 <= kind <= 21 else kind) + request[8:]
        )

    def close(self):
        self._stream.close()
        self._close()


def test_a_server_older_than_3_5_stops_the_worker_at_start(site, zookeeper_server):
    with BeforeThreeFive(zookeeper_server.port) as old:
        site.configure(dlock_url=old.route(zookeeper_server.url), dlock_lease=30)
        worker = site.celery("worker", "-P", "solo")
        assert worker.wait(30)
    assert "is older than 3.5. Upgrade it" in worker.logs()


def test_the_checks_at_start_leave_nothing(zookeeper_server, admin):
    assert check(f"{zookeeper_server.url}/{(chroot := new_id())}") == []
    assert not any(admin.get_children(f"/{chroot}/p/{name}") for name in ("locks", "claims"))


@pytest.mark.parametrize("chroot", ["a/../b", "a\x01b", "{ephemeral}/below"])
def test_an_unusable_chroot_is_refused(zookeeper_server, admin, chroot):
    ephemeral = admin.create(f"/{new_id()}", ephemeral=True)[1:]
    with pytest.raises(ConfigurationError, match="chroot"):
        check(f"{zookeeper_server.url}/{chroot.format(ephemeral=ephemeral)}")


@pytest.mark.parametrize("missing", ["read", "write", "create", "delete"])
@pytest.mark.parametrize("name", ["locks", "claims"])
def test_a_missing_permission_is_refused(zookeeper_server, admin, name, missing):
    granted = dict.fromkeys(["read", "write", "create", "delete"], True) | {missing: False}
    admin.ensure_path(f"/{(chroot := new_id())}/p")
    admin.create(f"/{chroot}/p/{name}", acl=[make_acl("world", "anyone", **granted)])
    with pytest.raises(AccessDenied):
        check(f"{zookeeper_server.url}/{chroot}")


@pytest.mark.parametrize(
    "options",
    [
        {"use_ssl": True, "ca": "absent.pem"},
        {"use_ssl": True, "ca": __file__},
        {"use_ssl": True, "verify_certs": False, "check_hostname": True},
    ],
    ids=["no file", "no certificate", "contradiction"],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_unusable_tls_options_are_not_taken_for_an_outage(zookeeper_server, options):
    with pytest.raises(AccessDenied):
        check(zookeeper_server.url, lease=2, **options)


def test_standalone_servers_do_not_pass_for_an_ensemble(zookeeper_server, folder):
    with ZooKeeper(folder) as other, pytest.raises(ConfigurationError, match="standalone"):
        check(f"{zookeeper_server.url},127.0.0.1:{other.port}")
