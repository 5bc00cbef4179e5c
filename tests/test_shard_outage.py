"""A cluster's dead shard holds up only its own keys."""

import pytest

from harness.clusters import Cluster
from harness.processes import until
from harness.store_suite import take


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_calls_on_healthy_shards_run_and_wait_their_turn(site, folder, fault):
    with Cluster(folder, node_timeout=600) as cluster:
        site.configure(dlock_url=cluster.url, dlock_lease=6)
        site.options(on_contention="wait")
        worker = site.worker(slots=3)
        layout = site.store._client.layout
        dead = cluster.owner_of(layout.space("").index)
        keys = {True: [], False: []}
        for key in map(str, range(40)):
            keys[cluster.owner_of(layout.space(key).index) is dead].append(key)
        lost, healthy = keys[True][:8], keys[False][:8]
        take(site.store, lost[0])
        put_off = [site.send(lost[0]), site.send(lost[0])]
        site.wait_for_line(2, lost[0])
        dead.kill(fault)
        put_off.append(site.send(lost[1]))
        until(lambda: "lock store is unavailable" in worker.logs())
        put_off += map(site.send, lost[2:])

        holder = site.hold(healthy[0])
        calls = [site.send(key, tag=number) for number in range(3) for key in healthy]
        site.wait_for_line(3, healthy[0])
        site.open("go")
        assert all(call.get(30) for call in [holder, *calls])
        assert site.tags(key=healthy[0]) == [None, 0, 1, 2]
        assert not any(call.ready() for call in put_off)
        cluster.heal()
        assert all(call.get(60) for call in put_off)
