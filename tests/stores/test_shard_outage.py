"""A cluster's dead shard holds up only its own keys."""

import pytest

from celery_dlock.stores import open_store
from harness.clusters import Cluster
from harness.processes import until
from harness.store_suite import take


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_calls_on_healthy_shards_run_and_wait_their_turn(site, folder, fault):
    with Cluster(folder, node_timeout=600) as cluster:
        site.configure(dlock_url=cluster.url, dlock_lease=6)
        site.options(on_contention="wait")
        worker = site.worker(slots=3)
        other = open_store(cluster.url, {}, site.conf["dlock_prefix"], 600)
        layout = other._client.layout
        dead = cluster.owner_of(layout.space("").index)
        keys = {True: [], False: []}
        for key in map(str, range(300)):
            keys[cluster.owner_of(layout.space(key).index) is dead].append(key)
        with_lines, without, healthy = keys[True][:20], keys[True][20:], keys[False][:8]
        holds = [(key, take(other, key)[0]) for key in with_lines]
        put_off = [site.send(key) for key in with_lines]
        for key in with_lines:
            site.wait_for_waiters(1, key)
        dead.kill(fault)
        put_off.append(site.send(without[0]))
        until(lambda: "lock store is unavailable" in worker.logs())
        put_off += map(site.send, without[1:])

        holder = site.hold(healthy[0])
        calls = [site.send(key, tag=number) for number in range(3) for key in healthy]
        site.wait_for_waiters(3, healthy[0])
        site.open("go")
        assert all(call.get(30) for call in [holder, *calls])
        assert site.tags(key=healthy[0]) == [None, 0, 1, 2]
        assert not any(call.ready() for call in put_off)
        cluster.heal()
        for hold in holds if fault == "SIGSTOP" else ():
            other.release(*hold)
        other.close()
        assert all(call.get(60) for call in put_off)
