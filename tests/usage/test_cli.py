"""`celery dlock` and `key_status`."""

import json
import os
import socket

import pytest
from celery import Celery
from celery.bin.celery import celery
from click.testing import CliRunner

from celery_dlock import ConfigurationError, Lock, LockLost, key_status
from celery_dlock.config import runtime
from celery_dlock.stores.base import Claim
from harness.marks import on_both_stores, on_zookeeper
from harness.processes import free_port, until
from harness.servers import Redis

under_test = Celery(set_as_current=False)


@pytest.fixture
def dlock(site, monkeypatch):
    """Runs the command in this process, where it starts much sooner."""

    def run(*arguments, answer=None):
        monkeypatch.setitem(globals(), "under_test", site.app)
        command = ["-A", f"{__name__}:under_test", "dlock", *arguments]
        return CliRunner().invoke(celery, command, input=answer, catch_exceptions=False)

    return run


@on_both_stores
def test_list_says_why_a_task_is_not_running(site, dlock):
    site.options("class_based", on_contention="wait", lock_key="{key}")
    assert dlock("list").output == "No key is in use.\n"
    assert json.loads(dlock("list", "--json").output) == []
    site.worker()
    holder = site.hold("account:1")
    waiters = [site.app.tasks["class_based"].delay("account:1") for _ in range(3)]
    site.wait_for_waiters(3, "account:1")
    retrying = site.send("backing off", retry=[600])
    site.started(retrying)
    site.wait_until_free("backing off")
    start = site.started(holder)

    text = dlock("list").output
    assert f"account:1\n  held by work[{holder.id}] on {socket.gethostname()}" in text
    assert f"(pid {start.pid})" in text
    assert f"3 waiting, first class_based[{waiters[0].id}]" in text
    assert f"backing off\n  kept for the retry of {retrying.id}" in text

    held, kept = json.loads(dlock("list", "--json").output)
    assert (held["key"], held["waiting"], kept["key"]) == ("account:1", 3, "backing off")
    assert set(held["holders"][0]) == {"task", "id", "host", "pid", "token", "age", "lease_left"}
    assert [(claim["kind"], claim["id"]) for claim in kept["claims"]] == [("retry", retrying.id)]

    for pattern in "account:*", "count", "class_based", holder.id, waiters[2].id:
        assert [s["key"] for s in json.loads(dlock("list", pattern, "--json").output)] == [
            "account:1"
        ]
    assert dlock("list", "nothing").output == "No key in use matches 'nothing'.\n"

    status = key_status(site.work.s("account:1"))
    assert [(h.id, h.token) for h in status.holders] == [(holder.id, start.token)]
    assert [waiter.id for waiter in status.waiters] == [waiter.id for waiter in waiters]
    assert [claim.id for claim in key_status(site.work.s("backing off")).claims] == [retrying.id]


def test_keys_with_only_records_are_summed_up_and_never_released(site, dlock):
    for key in "ab":
        site.store.write(key, [Claim("done-1", "original", 600)])
    assert dlock("list").output == "Free keys with records of finished attempts: 2\n"
    assert dlock("release", "a", "--yes").exit_code == 1
    assert [status["key"] for status in json.loads(dlock("list", "--json").output)] == ["a", "b"]


@on_both_stores
def test_release_asks_first_and_then_the_holder_is_told(site, dlock):
    site.worker()
    holder = site.hold()
    refused = dlock("release", "k", answer="n\n")
    assert (refused.exit_code, holder.id in refused.output) == (1, True)
    assert site.status().holders

    assert dlock("release", "k", answer="y\n").exit_code == 0
    with pytest.raises(LockLost):
        holder.get(30)

    retrying = site.send(retry=[600])
    site.started(retrying)
    site.wait_until_free()
    assert f"kept for the retry of {retrying.id}" in dlock("release", "k", "--yes").output
    assert site.send().get(30)

    missing = dlock("release", "never used", "--yes")
    assert (missing.exit_code, "Nothing holds 'never used'" in missing.output) == (1, True)


@on_both_stores
def test_release_lets_a_purged_unique_call_be_sent_again(site, dlock):
    site.options(unique=True)
    first = site.send()
    assert site.send().id == first.id
    assert dlock("list").output.startswith(f"k\n  {first.id} is queued")
    assert dlock("release", "k", "--yes").exit_code == 0
    assert site.send().id != first.id


@on_both_stores
def test_odd_keys_are_listed_safely_and_can_be_released(site, dlock):
    locks = [Lock(key, app=site.app) for key in ("a\n\x1b[2Jb", "żółć/*[", "x" * 300)]
    for lock in locks:
        lock.acquire()
    text = dlock("list").output
    assert "a\\n\\x1b[2Jb\n  held by a Lock" in text
    assert f"(pid {os.getpid()})" in text
    for status in json.loads(dlock("list", "--json").output):
        assert dlock("release", status["key"], "--yes").exit_code == 0
    for lock in locks:
        until(lambda lock=lock: lock.lost)
        with pytest.raises(LockLost):
            lock.release()


@on_both_stores
def test_celery_finds_the_command_and_check_passes(site, store_server):
    check = site.celery("dlock", "check")
    assert check.wait(90) == 0
    assert f"store       {store_server.url}\n" in check.logs()
    assert "round trip" in check.logs()
    assert "warning" not in check.logs()
    assert not list(site.store.scan())


def test_check_warns_of_eviction_and_shows_no_password(site, dlock, folder):
    with Redis(folder, "--requirepass", "sesame", "--maxmemory-policy", "allkeys-lru") as server:
        site.configure(dlock_url=server.url.replace("//", "//:sesame@"))
        result = dlock("check")
        assert (result.exit_code, "sesame" in result.output) == (0, False)
        assert "allkeys-lru" in result.output

        runtime.close(site.app)
        site.app.conf.dlock_url = server.url.replace("//", "//:barley@")
        result = dlock("check")
        assert (result.exit_code, "barley" in result.output) == (1, False)
        assert "password" in result.output


@on_zookeeper
def test_check_warns_of_a_clamped_session(site, dlock):
    site.configure(dlock_lease=600)
    assert "the lease is 60 s and not the 600 s" in dlock("check").output


def test_check_fails_on_a_wrong_option(site, dlock):
    site.options(lock_limit=0)
    result = dlock("check")
    assert (result.exit_code, "Task work: lock_limit must be" in result.output) == (1, True)


@pytest.mark.parametrize("arguments", [["check"], ["list"], ["release", "k", "--yes"]])
def test_an_outage_is_one_line_and_a_failure(site, dlock, arguments):
    site.configure(dlock_url=f"redis://127.0.0.1:{free_port()}/0")
    result = dlock(*arguments)
    assert result.exit_code == 1
    assert result.output.splitlines()[-1].startswith("Error: Redis at redis://127.0.0.1")


def test_key_status_refuses_a_task_that_is_not_locked(site):
    for call in site.app.tasks["plain"].s(), site.work, None:
        with pytest.raises(ConfigurationError, match="Give a key as text"):
            key_status(call)
