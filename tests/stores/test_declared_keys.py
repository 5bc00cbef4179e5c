"""A script is given every key that it touches. Dragonfly and some proxies refuse any other."""

from contextlib import closing
from itertools import takewhile

from celery_dlock.stores import open_store
from celery_dlock.stores.base import ABSENT, Claim, QueueEntry
from celery_dlock.stores.redis.link import _SCRIPTS
from harness.processes import until
from harness.store_suite import is_refused, take


def use_every_script(server, dead, store):
    def leave_a_lapsed_hold():
        take(dead, "lapsed")
        until(lambda: not store.read("lapsed").holders)

    store.weaknesses()
    leave_a_lapsed_hold()
    store.sweep()
    assert not server.client.exists("p:lock:lapsed")
    leave_a_lapsed_hold()
    until(lambda: store.release("k", "nobody") or not server.client.exists("p:lock:lapsed"))

    claims = [Claim("c", "v", 30)]
    owner, token = take(store, conditions={"b": ABSENT}, claims=claims)
    assert is_refused(store, conditions={"c": ABSENT})
    store.enqueue(QueueEntry("k", "1"))
    store.relabel("k", owner, "label")
    store.adopt_token("k", owner, token + 1)
    store.write("k", claims, {"c": "v"})
    list(store.scan())
    server.client.flushall()
    assert store.renew([("k", owner)]) == {owner: True}
    store.release("k", owner, claims)


def test_no_script_touches_a_key_that_it_was_not_given(redis_server):
    dead, store = (open_store(redis_server.url, {}, "p", lease) for lease in (0.2, 30))
    with closing(dead), closing(store), redis_server.client.monitor() as monitor:
        use_every_script(redis_server, dead, store)
        redis_server.client.echo("end")
        seen = list(takewhile(lambda each: each["command"] != "ECHO end", monitor.listen()))

    names = {digest: name for name, (digest, _) in _SCRIPTS.items()}
    ran, declared, undeclared = set(), [], set()
    for each in seen:
        command, *words = each["command"].split(" ")
        if command == "EVALSHA":
            # A script that the server lacks is sent again whole, with the same keys.
            script, declared = names[words[0]], words[2 : 2 + int(words[1])]
            ran.add(script)
        elif each["client_type"] == "lua" and command != "PUBLISH":
            keys = words if command in ("EXISTS", "DEL") else words[:1]
            undeclared |= {(script, key) for key in keys if key not in declared}
    assert ran == set(_SCRIPTS)
    assert not undeclared
