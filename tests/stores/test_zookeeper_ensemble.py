"""What only an ensemble can get wrong: a deposed leader, a frozen follower, a fatal transaction."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from celery_dlock import StoreUnavailable
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import ABSENT, AcquireRequest, Claim, Granted, QueueEntry, Removal
from harness.partitions import ProxiedEnsemble, url_of
from harness.processes import until
from harness.proxy import Proxy
from harness.store_suite import take

pytestmark = pytest.mark.xdist_group("proxied ensemble")

LEASE = 6


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    # A follower that tries to rejoin the old leader delays the election by initLimit.
    with ProxiedEnsemble(folder, tickTime=400, initLimit=8, syncLimit=100) as group:
        yield group


@pytest.fixture
def ensemble(servers):
    servers.heal()
    return servers


@pytest.fixture
def connect(site):
    with ExitStack() as stack:

        def connect(members, lease=LEASE, chroot=""):
            store = open_store(url_of(members) + chroot, {}, site.conf["dlock_prefix"], lease)
            return stack.enter_context(closing(store))

        yield connect


def answer_of(operation, *args):
    with suppress(StoreUnavailable):
        return operation(*args)


def take_when_free(store):
    request = AcquireRequest("k", new_id())
    until(
        lambda: isinstance(answer_of(store.acquire, request), Granted), what="the rival has the key"
    )


def start_stubborn_holder(site):
    return psutil.Process(site.started(site.send(carry_on=True)).pid)


def is_dead(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_holder_on_a_deposed_leader_is_killed_before_a_rival_has_the_key(site, ensemble, connect):
    leader, rival = ensemble.leader, connect(ensemble.followers)
    site.worker(slots=1, dlock_url=leader.url, dlock_lease=LEASE)
    holder = start_stubborn_holder(site)
    ensemble.isolate(leader)
    take_when_free(rival)
    assert is_dead(holder)
    assert leader.mode == "leader"


def test_a_deposed_leaders_old_view_drops_no_call(ensemble, connect):
    leader, current = ensemble.leader, connect(ensemble.followers)
    current.write("k", [Claim("queued", "first", 60)])
    # Each in its own session, where it waits behind no write of the others.
    reader, writer, caller = stale = [connect([leader]) for _ in range(3)]
    for store in stale * 2:
        assert store.read("k", ["queued"]).claims
    ensemble.isolate(leader)
    until(lambda: answer_of(current.write, "k", [Removal("queued")]))
    questions = [
        (reader.read, "k", ["queued"]),
        (writer.write, "k", [Claim("queued", "second", 60)], {"queued": ABSENT}),
        (caller.acquire, AcquireRequest("k", new_id(), conditions={"queued": ABSENT})),
    ]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda question: answer_of(*question), questions)) == [None] * 3


@pytest.mark.parametrize("was", ["idle", "stalled"])
def test_a_grant_lasts_its_lease_though_the_follower_freezes(ensemble, connect, was):
    follower = ensemble.followers[0]
    with Proxy(follower.port) as link:
        holder, rival = connect([link]), connect([ensemble.leader])
        for _ in range(2):
            holder.ticket()
        if was == "stalled":
            link.stall()
        # For an idle client, that is nearly until kazoo's next ping.
        time.sleep(LEASE / 2 if was == "stalled" else LEASE / 3 - 0.5)
        link.heal()
        asked = time.monotonic()
        take(holder)
        follower.kill("SIGSTOP")
        take_when_free(rival)
        assert time.monotonic() > asked + holder.lease
        follower.kill("SIGCONT")


def test_a_worker_that_was_paused_kills_in_time_though_the_follower_freezes(
    site, ensemble, connect
):
    follower, rival = ensemble.followers[0], connect([ensemble.leader])
    worker = site.worker(slots=1, dlock_url=follower.url, dlock_lease=LEASE)
    assert site.send("warm-up").get(30)
    worker.kill("SIGSTOP")
    result = site.send(carry_on=True)
    time.sleep(LEASE / 2)
    worker.kill("SIGCONT")
    pid = site.started(result).pid
    follower.kill("SIGSTOP")
    holder = psutil.Process(pid)
    take_when_free(rival)
    assert is_dead(holder)


@pytest.mark.parametrize("kind", ["holds", "entries"])
def test_the_servers_survive_the_end_of_megabytes_of_ephemeral_paths(ensemble, connect, kind):
    chroot, leader = "/" + "é" * 3000, ensemble.leader
    store, observer = (connect(ensemble.members, 30, chroot) for _ in range(2))
    keys = [f"{number:04}" + "ж" * 98 for number in range(400)]
    if kind == "holds":
        holds = [(key, take(store, key)[0]) for key in keys]
        assert store.renew(holds) == {owner: True for _, owner in holds}
    else:
        assert not any(store.enqueue(QueueEntry(key, "1")) for key in keys)
    assert len(list(observer.scan())) == len(keys)
    epoch = observer.ticket() >> 32
    store.close()
    until(lambda: not list(observer.scan()))
    assert observer.ticket() >> 32 == epoch
    assert ensemble.is_whole()
    assert ensemble.leader is leader
