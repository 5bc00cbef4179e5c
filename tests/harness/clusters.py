"""Throwaway groups of servers on loopback, each with the `url` and `options` of its store."""

from contextlib import suppress

import redis

from harness.processes import ask, free_port, until
from harness.servers import Redis, ZooKeeper

QUICK_SYNC = ("--repl-diskless-sync-delay", 0, "--repl-diskless-load", "swapdb")
SLOTS = 16384
# Redis 6 cannot be given another.
CLUSTER_BUS_OFFSET = 10_000


class Group:
    def __init__(self, members, url, **options):
        self.members, self.url, self.options = members, url, options

    def form(self):
        """Introduce the members to each other."""

    def is_whole(self):
        return True

    def wait_until_whole(self):
        def is_whole():
            with suppress(redis.RedisError):
                return self.is_whole()

        until(is_whole, 90, f"{self.url} is whole")

    def heal(self):
        self.revive()
        self.wait_until_whole()

    def revive(self):
        """Thaw the frozen and start the dead."""
        for member in self.members:
            if member.status == "running":
                member.kill("SIGCONT")
            else:
                member.launch()
        for member in self.members:
            member.ready()

    def __enter__(self):
        try:
            for member in self.members:
                member.launch()
            for member in self.members:
                member.ready()
            self.form()
            self.wait_until_whole()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.teardown()


class Independent(Group):
    """Servers that know nothing of each other, for Redlock."""

    def __init__(self, folder, *options):
        servers = [Redis(folder / f"redlock{number}", *options) for number in range(3)]
        super().__init__(servers, "redlock+" + ";".join(server.url for server in servers))


class Sentinel(Redis):
    def __init__(self, folder, lines):
        super().__init__(folder)
        config = self.folder / f"{self.name}.conf"
        config.write_text("\n".join(["bind 127.0.0.1", f"port {self.port}", *lines, ""]))
        self.command = [self.command[0], str(config), "--sentinel"]

    def primary_port(self):
        return int(self.client.sentinel_master(SentinelGroup.NAME)["port"])


class SentinelGroup(Group):
    NAME = "locks"

    def __init__(self, folder, replicas=2, sentinels=3, down_after=1.0, options=()):
        self.servers = [Redis(folder, *QUICK_SYNC, *options) for _ in range(1 + replicas)]
        self._follow(self.servers[0])
        lines = [
            f"sentinel monitor {self.NAME} 127.0.0.1 {self.servers[0].port} {sentinels // 2 + 1}",
            f"sentinel down-after-milliseconds {self.NAME} {int(down_after * 1000)}",
            f"sentinel failover-timeout {self.NAME} 2000",
            f"sentinel parallel-syncs {self.NAME} 2",
            # Otherwise Sentinel takes up to ten seconds to find them.
            *(f"sentinel known-replica {self.NAME} 127.0.0.1 {s.port}" for s in self.servers[1:]),
        ]
        self.sentinels = [Sentinel(folder, lines) for _ in range(sentinels)]
        url = ";".join(f"sentinel://127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        super().__init__(self.servers, url, master_name=self.NAME)

    def form(self):
        until(lambda: len(online_replicas(self.servers[0])) == len(self.servers) - 1)
        self.members = self.servers + self.sentinels
        for sentinel in self.sentinels:
            sentinel.start()

    def _follow(self, primary):
        """Started again, a server is a replica and not an empty rival."""
        for server in self.servers:
            if "--replicaof" in server.command:
                del server.command[-3:]
            if server is not primary:
                server.command += ["--replicaof", "127.0.0.1", str(primary.port)]

    @property
    def primary(self):
        sentinel = next(each for each in self.sentinels if each.status == "running")
        port = sentinel.primary_port()
        return next(server for server in self.servers if server.port == port)

    @property
    def replicas(self):
        primary = self.primary
        return [server for server in self.servers if server is not primary]

    def wait_for_successor(self, old):
        until(lambda: self.primary is not old, 90, "Sentinel has failed over")

    def order_failover(self):
        """Replace a primary that is alive and well."""

        def is_accepted():
            with suppress(redis.ResponseError):
                return self.sentinels[0].client.execute_command("SENTINEL", "FAILOVER", self.NAME)

        until(is_accepted)

    def revive(self):
        self._follow(self.primary)
        super().revive()

    def is_whole(self):
        primary = self.primary
        for sentinel in self.sentinels:
            state = sentinel.client.sentinel_master(self.NAME)
            replicas = sentinel.client.sentinel_slaves(self.NAME)
            if (
                (state["port"], state["flags"]) != (primary.port, "master")
                or state["num-other-sentinels"] < len(self.sentinels) - 1
                or {(r["flags"], r["master-link-status"]) for r in replicas} != {("slave", "ok")}
            ):
                return False
        return len(online_replicas(primary)) == len(self.servers) - 1


def online_replicas(server):
    replicas = server.client.info("replication").values()
    return [r for r in replicas if isinstance(r, dict) and r.get("state") == "online"]


class Cluster(Group):
    """Three shards, each with `replicas` replicas."""

    def __init__(self, folder, replicas=0, node_timeout=1.5):
        ports = [free_port((0, CLUSTER_BUS_OFFSET)) for _ in range(3 * (1 + replicas))]
        options = ["--cluster-enabled", "yes", "--cluster-node-timeout", int(node_timeout * 1000)]
        options += ["--cluster-require-full-coverage", "no", "--repl-ping-replica-period", 1]
        options += ["--cluster-replica-validity-factor", 0, *QUICK_SYNC]
        nodes = [
            Redis(folder, *options, "--cluster-config-file", f"{port}.conf", port=port)
            for port in ports
        ]
        self._replicas = replicas
        super().__init__(nodes, f"redis+cluster://127.0.0.1:{nodes[0].port}")

    def form(self):
        for number, node in enumerate(self.members):
            tell(node, "SET-CONFIG-EPOCH", number + 1)
            if number < 3:
                tell(node, "ADDSLOTS", *range(SLOTS * number // 3, SLOTS * (number + 1) // 3))
        for number, node in enumerate(self.members):
            for other in self.members[:number]:
                tell(node, "MEET", "127.0.0.1", other.port)
        for number, node in enumerate(self.members[3:]):
            primary = tell(self.members[number % 3], "MYID")
            until(lambda node=node, primary=primary: primary in tell(node, "NODES"))
            tell(node, "REPLICATE", primary)

    def is_whole(self):
        return all(
            "cluster_state:ok" in tell(node, "INFO")
            and "cluster_slots_ok:16384" in tell(node, "INFO")
            and tell(node, "NODES").count("slave") == 3 * self._replicas
            for node in self.members
        ) and 3 * self._replicas == sum(len(online_replicas(node)) for node in self.members)

    def owner_of(self, name):
        """The primary that has the Redis key of this name."""
        running = next(node for node in self.members if node.status == "running")
        slot = tell(running, "KEYSLOT", name)
        port = next(at[1] for low, high, at, *_ in tell(running, "SLOTS") if low <= slot <= high)
        return next(node for node in self.members if node.port == port)

    def move_slot(self, name):
        """Move the slot of this Redis key to another shard, and yield after each step."""
        source = self.owner_of(name)
        primaries = [node for node in self.members if node.client.role()[0] == "master"]
        target = next(node for node in primaries if node is not source)
        slot = tell(source, "KEYSLOT", name)
        tell(target, "SETSLOT", slot, "IMPORTING", tell(source, "MYID"))
        tell(source, "SETSLOT", slot, "MIGRATING", tell(target, "MYID"))
        yield
        while names := tell(source, "GETKEYSINSLOT", slot, 1):
            source.client.migrate("127.0.0.1", target.port, names, 0, 30_000)
            yield
        for node in sorted(primaries, key=lambda node: node is not target):
            tell(node, "SETSLOT", slot, "NODE", tell(target, "MYID"))


def tell(node, *words):
    """A CLUSTER command, with its reply as the server sent it."""
    return node.client.execute_command("CLUSTER", *words)


class Member(ZooKeeper):
    main_class = "org.apache.zookeeper.server.quorum.QuorumPeerMain"

    def __init__(self, folder, number, **settings):
        super().__init__(folder, **settings)
        (self.data / "myid").write_text(str(number))

    def is_ready(self):
        return ask(self.port, b"ruok")

    @property
    def mode(self):
        return (ask(self.port, b"srvr") or b"").partition(b"Mode: ")[2].split(b"\n")[0].decode()


class Ensemble(Group):
    def __init__(self, folder):
        peers = {f"server.{n}": f"127.0.0.1:{free_port()}:{free_port()}" for n in range(3)}
        members = [Member(folder, n, initLimit=50, syncLimit=15, **peers) for n in range(3)]
        super().__init__(members, "zookeeper://" + ",".join(f"127.0.0.1:{m.port}" for m in members))

    @property
    def leader(self):
        return until(lambda: next((m for m in self.members if m.mode == "leader"), None))

    def is_whole(self):
        return sorted(member.mode for member in self.members) == ["follower", "follower", "leader"]
