"""The faults. They come one at a time, and each ends with the deployment whole again."""

import signal
import time
from contextlib import contextmanager, suppress

import psutil

from harness.clusters import Ensemble, Independent, SentinelGroup
from harness.processes import until
from soak.traffic import BURST, HOT_KEYS, KEYS
from soak.workers import SLOTS


class Faults:
    """Each name in `deck` is a method."""

    deck = (
        *["kill_child"] * 3,
        *["kill_worker", "freeze_worker", "cut_links", "stall_links", "drop_connections"] * 2,
        *["freeze_child", "freeze_main", "copy_messages"],
    )

    def __init__(self, group, workers, traffic, history, random):
        self.group, self.workers, self.traffic = group, workers, traffic
        self.history, self.random = history, random
        self.lease = traffic.lease
        self.mortal = workers[0]
        """The others' main processes live through the whole soak, so that a leak would show."""

    def schedule(self):
        """The whole deck, shuffled, again and again."""
        while True:
            yield from self.random.sample(self.deck, len(self.deck))

    def inflict(self, name):
        self.history.note("fault", name=name)
        getattr(self, name)()

    def _linger(self):
        """From a moment that nobody should notice to well over a lease."""
        time.sleep(self.random.uniform(0.1, 1.5) * self.lease)

    def _busy(self, leases=1.5):
        """Long calls with a waiter each, then a burst: the fault meets holds and releases."""
        for key in [self.random.randrange(HOT_KEYS), *self.random.sample(range(KEYS), 2)]:
            self.traffic.send("wait", f"key{key}", seconds=leases * self.lease)
            self.traffic.send("wait", f"key{key}")
        time.sleep(0.3)
        self.traffic.send_early(BURST)

    def _child(self):
        worker = self.random.choice([each for each in self.workers if each.pool == "prefork"])
        until(lambda: len(worker.children()) >= SLOTS)
        return worker.children()[self.random.randrange(SLOTS) - SLOTS]

    def kill_child(self):
        self._busy(0.3)
        with suppress(psutil.NoSuchProcess):
            self._child().kill()

    def kill_worker(self):
        self._busy(0.3)
        self.mortal.restart()

    @contextmanager
    def _frozen_machine(self, worker):
        since = time.monotonic()
        yield
        self.history.note("frozen", worker=worker.name, since=since)

    def freeze_worker(self):
        self._busy()
        worker = self.random.choice(self.workers)
        with self._frozen_machine(worker):
            worker.kill("SIGSTOP")
            self._linger()
            worker.kill("SIGCONT")

    def freeze_child(self):
        self._busy()
        self._freeze(self._child())

    def freeze_main(self):
        self._busy()
        worker = self.random.choice([each for each in self.workers if each.pool == "prefork"])
        self._freeze(psutil.Process(worker.pid))

    def _freeze(self, process):
        """One process of a prefork worker. The others still run, so this excuses nothing."""
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
            self._linger()
            process.send_signal(signal.SIGCONT)

    def cut_links(self):
        self._sever("cut")

    def stall_links(self):
        self._sever("stall")

    def _sever(self, how):
        self._busy()
        links = self.random.choice(self.workers).links
        for link in links:
            getattr(link, how)()
        self._linger()
        for link in links:
            link.heal()

    def drop_connections(self):
        self.traffic.send_early(BURST)
        for worker in self.workers:
            for link in worker.links:
                link.drop()

    def copy_messages(self):
        """As a broker may: a copy right behind each original, and another after it has ended.

        Only of calls that are acknowledged late, because the others leave no record.
        """
        with self.traffic.copied() as publish_again:
            ids = [self.traffic.send_any() for _ in range(40)]
            publish_again()
        self.traffic.wait_for(ids)
        publish_again()

    def _restart(self, server):
        self._busy()
        server.kill()
        self._linger()
        self.group.heal()

    def _pause(self, server):
        self._busy()
        server.kill("SIGSTOP")
        self._linger()
        self.group.heal()

    def _empty(self, servers):
        """Only under long holds, because an emptied Redis forgets which calls have finished."""
        with self.traffic.paused():
            self.traffic.wait_for()
            time.sleep(self.lease / 2)
            keys = [f"key{key}" for key in self.random.sample(range(KEYS), 2)]
            runs = self.traffic.runs
            for key in keys:
                self.traffic.send("wait", key, seconds=2 * self.lease)
            until(lambda: self.traffic.follow() and self.traffic.runs >= runs + len(keys))
            for server in servers:
                server.client.flushall()
            for key in keys:
                self.traffic.send("wait", key)


class SentinelFaults(Faults):
    deck = (
        *Faults.deck,
        *["kill_primary", "kill_primary", "freeze_primary", "order_failover", "restart_replica"],
        *["restart_sentinel", "empty_store", "fail_over_twice", "fail_over_twice"],
        "order_two_failovers",
    )

    @staticmethod
    def servers(folder):
        return SentinelGroup(folder)

    def kill_primary(self):
        self._replace_primary(self._kill)

    def freeze_primary(self):
        self._replace_primary(lambda old: old.kill("SIGSTOP"))

    def order_failover(self):
        self._replace_primary(self._depose)

    def fail_over_twice(self):
        """The first primary comes back just as the second is replaced, which stays alive."""
        self._replace_primary(self._kill, self._depose)

    def order_two_failovers(self):
        self._replace_primary(self._depose, self._depose)

    def _kill(self, primary):
        primary.kill()

    def _depose(self, _):
        self.group.order_failover()

    def _replace_primary(self, *ways):
        self._busy()
        for how in ways:
            old = self.group.primary
            how(old)
            self.group.wait_for_successor(old)
            self.group.revive()
        self.group.heal()

    def restart_replica(self):
        self._restart(self.random.choice(self.group.replicas))

    def restart_sentinel(self):
        self._restart(self.random.choice(self.group.sentinels))

    def empty_store(self):
        self._empty([self.group.primary])


class RedlockFaults(Faults):
    deck = (
        *Faults.deck,
        *["restart_server", "freeze_server"] * 3,
        *["restart_two_servers"] * 2,
        "empty_store",
    )

    @staticmethod
    def servers(folder):
        # A killed process loses nothing that it has written, so no fsync is needed here.
        return Independent(folder, "--appendonly", "yes", "--appendfsync", "no")

    def restart_server(self):
        self._restart(self.random.choice(self.group.members))

    def restart_two_servers(self):
        first, second = self.random.sample(self.group.members, 2)
        self._busy()
        first.kill()
        self._linger()
        first.start()
        second.kill()
        self._linger()
        self.group.heal()

    def freeze_server(self):
        self._pause(self.random.choice(self.group.members))

    def empty_store(self):
        self._empty(self.group.members)


class EnsembleFaults(Faults):
    deck = (
        *Faults.deck,
        *["kill_leader", "restart_member", "freeze_member"] * 2,
        *["freeze_leader", "kill_two_leaders", "kill_two_leaders"],
    )

    @staticmethod
    def servers(folder):
        return Ensemble(folder)

    def kill_leader(self):
        self._restart(self.group.leader)

    def kill_two_leaders(self):
        """The second dies as soon as it leads, while the first is starting again."""
        self._busy()
        first = self.group.leader
        first.kill()
        second = self.group.leader
        first.launch()
        second.kill()
        self.group.heal()

    def freeze_leader(self):
        self._pause(self.group.leader)

    def restart_member(self):
        self._restart(self.random.choice(self.group.members))

    def freeze_member(self):
        self._pause(self.random.choice(self.group.members))


STORES = {"sentinel": SentinelFaults, "redlock": RedlockFaults, "ensemble": EnsembleFaults}
