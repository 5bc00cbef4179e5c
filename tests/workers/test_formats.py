"""What workers of different releases must agree on. Changing a value here needs a migration."""

import json
import re
import socket
from contextlib import closing
from contextvars import Context
from hashlib import sha256

from celery.beat import Scheduler, Service
from celery.signals import beat_init
from kazoo.client import KazooClient

from celery_dlock.stores import open_store
from celery_dlock.stores.base import AcquireRequest, Claim, QueueEntry
from harness.processes import until


def digest(text):
    return sha256(text.encode()).hexdigest()[:32]


def fill(url):
    store = open_store(url, {}, "golden", 30)
    token = store.acquire(
        AcquireRequest("a/b", "owner", label="{}", claims=[Claim("name", "value", 60)])
    ).token
    store.enqueue(QueueEntry("a/b", "0123", 2, "{}", "inbox"))
    return store, token


def test_the_layout_on_redis(redis_server):
    store, token = fill(redis_server.url)
    client = redis_server.client
    names = ["golden:claim:name:a/b", "golden:deadlines", "golden:lock:a/b", "golden:token"]
    assert sorted(client.keys()) == sorted([*names, "golden:epoch"])
    assert re.fullmatch(r"[0-9a-f]{12}-0{12} \d{13} 0 0 0", client.get("golden:epoch"))
    assert [client.ttl(name) > 0 for name in names] == [True, False, False, False]
    assert client.mget(names[0], names[3]) == ["value", str(token)]
    assert client.zrange(names[1], 0, -1) == [names[2]]
    fields = client.hgetall(names[2])
    assert re.fullmatch(rf"\d{{13}} {token} \d{{13}} {{}}", fields.pop("howner"))
    assert re.fullmatch(r"\d{13} 2 golden:wake:inbox {}", fields.pop("p0123"))
    assert not fields
    store.close()


def test_the_layout_on_zookeeper(zookeeper_server):
    store, token = fill(zookeeper_server.url)
    client = KazooClient(f"127.0.0.1:{zookeeper_server.port}")
    client.start()
    with closing(store):
        assert sorted(client.get_children("/golden/locks/a%2Fb")) == ["hold-owner", "wait-0123"]
        label, hold = client.get("/golden/locks/a%2Fb/hold-owner")
        assert (label, hold.czxid, bool(hold.ephemeralOwner)) == (b"{}", token, True)
        assert client.get("/golden/claims/49/name:a%2Fb")[0] == b"60000 value"
    client.stop()
    client.close()


def test_headers_labels_and_claims_of_a_real_call(site):
    site.options(unique=True, acks_late=True, lock_min_hold=600)
    queue, tag = site.conf["task_default_queue"], digest("work")[:16]

    def claims():
        found = {(k, n): c.value for k, view in site.store.scan() for n, c in view.claims.items()}
        return {(key, name): value for (key, name), value in found.items() if name != "alive"}

    # In a context of its own, which holds no lock that another test left behind.
    result = Context().run(site.send, gate="go", retry=[600])
    header = json.loads(site.broker.client.lindex(queue, 0))["headers"]["dlock"]
    send = header["send"]
    call = digest(f"""work {[queue, None, None]} False "gate":"go","key":"k","retry":[600]""")
    assert header == {"send": send, "call": call, "key": "k"}
    assert claims() == {
        ("k", f"queued-{call}"): f"0 {result.id}",
        ("k", f"terms-{call}"): f'{{"epoch": "{site.store.epoch("k")}"}} {result.id}',
        (f"id:{result.id}", "pointer"): json.dumps(
            ["k", f"sending-{send}", f"queued-{call}", f"terms-{call}"]
        ),
    }

    site.worker()
    pid = site.started(result).pid
    (holder,) = site.store.read("k").holders
    attempt = digest(f"{result.id} {send} 0 0 0")
    where = {"host": socket.gethostname(), "pid": pid}
    who = {"task": "work", "id": result.id, "attempt": attempt, "call": call}
    assert json.loads(holder.label) == where | who

    site.open("go")
    until(lambda: not site.store.read("k").holders)
    assert claims() == {
        ("k", f"done-{attempt}"): "original",
        ("k", f"closed-{tag}"): f"{holder.owner} {holder.label}",
        ("k", f"retry-{tag}"): f"{holder.owner} {holder.label}",
        (f"id:{result.id}", "pointer"): json.dumps(["k", f"retry-{tag}"]),
    }


def test_a_queued_claim_without_terms_stands_for_equal_sends(site):
    site.options(unique=True)
    call = digest(f"""work {[site.conf["task_default_queue"], None, None]} False "key":"k\"""")
    site.store.write("k", [Claim(f"queued-{call}", "0 original", 60)])
    assert site.send().id == "original"


def test_the_claim_of_a_tick(site):
    service = Service(site.app, scheduler_cls=Scheduler)
    beat_init.send(sender=service)
    entry = Scheduler.Entry("tick", "work", schedule=60, args=["k"], app=site.app)
    service.scheduler.apply_entry(entry)
    identity = digest('"tick" [60.0] null null null ["\\"k\\""]')
    assert {key: list(view.claims) for key, view in site.store.scan()} == {
        f"beat:work:{identity}": ["tick"]
    }
