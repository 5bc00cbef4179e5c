"""What an idle store still has, read with the servers' own clients and not through the library.

These may stay: Redis's token counter and epoch, and a finished call's record until its deadline.
"""

import time
from contextlib import contextmanager

from kazoo.client import KazooClient

from harness.clusters import Ensemble, SentinelGroup

LONGEST_SWEEP = 600


def leftovers(group, prefix, patience):
    """The names of all else that is there now, and still there after `patience` seconds."""
    kind = _in_zookeeper if isinstance(group, Ensemble) else _in_redis
    with kind(group, prefix) as (names, exists):
        give_up = time.monotonic() + patience
        while names and time.monotonic() < give_up:
            if exists(names[-1]):
                time.sleep(0.1)
            else:
                names.pop()
        return list(filter(exists, names))


@contextmanager
def _in_redis(group, prefix):
    servers = group.servers if isinstance(group, SentinelGroup) else group.members
    found = set()
    for server in servers:
        names = list(server.client.scan_iter(count=10_000))
        pipeline = server.client.pipeline(transaction=False)
        for name in names:
            pipeline.pttl(name)
        for name, ttl in zip(names, pipeline.execute(), strict=True):
            is_record = name.startswith(f"{prefix}:claim:done-") and ttl != -1
            if not is_record and name not in (f"{prefix}:token", f"{prefix}:epoch"):
                found.add(name)
    yield sorted(found), lambda name: any(server.client.exists(name) for server in servers)


@contextmanager
def _in_zookeeper(group, prefix):
    client = KazooClient(group.url.partition("://")[2])
    client.start(60)
    try:
        found = _children(client, f"/{prefix}/locks")
        for bucket in _children(client, f"/{prefix}/claims"):
            for path, request in [(p, client.get_async(p)) for p in _children(client, bucket)]:
                request.wait()
                if request.successful() and not _is_live_record(path, *request.get()):
                    found.append(path)
        _wait_for_a_sweep(client, [path for path in found if "/claims/" in path])
        yield found, client.exists
    finally:
        client.stop()
        client.close()


def _wait_for_a_sweep(client, claims):
    """ZooKeeper has no expiry. A lapsed claim of our own shows when a sweep has come by."""
    give_up = time.monotonic() + LONGEST_SWEEP
    buckets = {path.rpartition("/")[0] for path in claims}
    for marker in [client.create(f"{b}/marker:k", b"1 lapsed", makepath=True) for b in buckets]:
        while client.exists(marker) and time.monotonic() < give_up:
            time.sleep(0.1)


def _children(client, path):
    request = client.get_children_async(path)
    request.wait()
    return [f"{path}/{name}" for name in request.get()] if request.successful() else []


def _is_live_record(path, data, stat):
    deadline = (stat.mtime + int(data.split()[0])) / 1000
    return path.rpartition("/")[2].startswith("done-") and deadline > time.time()
