"""Supervision needs no file, fails safely, and ends what a dead child's body started."""

import ctypes
import os
import signal
import socket
import tempfile
from contextlib import closing, suppress

import psutil
import pytest
from celery.exceptions import TimeLimitExceeded

from celery_dlock import Lock, LockLost
from celery_dlock.leases.hold import Hold
from celery_dlock.leases.ids import new_id
from celery_dlock.prefork.ledger import LedgerReader, LedgerWriter
from celery_dlock.stores import descriptors
from harness.faults import LONG_LEASE, is_dead, remove_hold
from harness.marks import on_both_stores, on_zookeeper
from harness.processes import until


def assert_a_killed_childs_key_is_freed(site):
    os.kill(site.started(site.hold()).pid, signal.SIGKILL)
    assert Lock("k", app=site.app).acquire(timeout=20)


@on_both_stores
def test_nothing_notices_that_the_temporary_folder_is_deleted(site):
    (temporary := site.folder / "tmp").mkdir()
    site.configure(dlock_lease=LONG_LEASE)
    worker = site.worker(slots=1, env={"TMPDIR": temporary})
    assert site.send("first", empty_tmpdir=True).get(20)
    assert_a_killed_childs_key_is_freed(site)
    assert site.send("in the new child").get(20)
    assert "supervisor failed" not in worker.logs()


@on_zookeeper
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_makes_no_file_and_no_socket_that_has_a_name(site, pool):
    (too_long_for_a_socket := site.folder / ("t" * 120)).mkdir()
    worker = site.worker(pool, env={"TMPDIR": too_long_for_a_socket})
    site.hold()
    # billiard has a folder of its own.
    assert all(path.name.startswith("pymp-") for path in too_long_for_a_socket.iterdir())
    assert {each.laddr for each in psutil.Process(worker.pid).net_connections("unix")} == {""}


def test_holds_lapse_when_the_supervisor_fails(site):
    worker = site.worker(env={"BREAK": "pread"})
    holder = site.hold()
    assert not Lock("k", app=site.app).acquire(timeout=0.5)
    site.open("broken-in-main")
    site.wait_for("failed")
    os.kill(site.started(holder).pid, signal.SIGKILL)
    assert Lock("k", app=site.app).acquire(timeout=20)
    assert worker.logs().count("supervisor failed") == 1


@pytest.mark.parametrize(
    ("function", "is_first_call"),
    [("getsid", True), ("pwrite", True), ("write", False)],
    ids=["its ledger", "its hold", "its start"],
)
def test_a_call_is_deferred_while_its_child_cannot_report(site, function, is_first_call):
    site.options(max_retries=0)
    site.worker(slots=1, env={"BREAK": function})
    if not is_first_call:
        assert site.send("first").get(20)
    site.open("broken-in-children")
    call = site.send()
    site.wait_for("failed", 2)
    assert not site.seen("start", id=call.id)
    (site.folder / "gate-broken-in-children").unlink()
    assert call.get(20)


def test_the_main_process_does_not_renew_a_hold_that_its_child_has_lost(site, proxy):
    site.options(on_lock_lost="continue")
    site.worker(dlock_url=proxy.url, dlock_lease=8)
    site.started(site.send(until_lost=True, send_plain=True, gate="never"))
    proxy.cut()
    site.wait_for("sending")
    proxy.heal()
    assert Lock("k", app=site.app).acquire(timeout=20)


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_ledger_grows_and_carries_renewals(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
        monkeypatch.setattr(tempfile, "tempdir", "/deleted")
    sender, receiver = socket.socketpair()
    writer = LedgerWriter(sender)
    holds = [Hold(f"{number:0200}", new_id(), "", "", writer) for number in range(100)]
    with sender, receiver:
        for hold in holds:
            writer.add(hold)
        with closing(LedgerReader(descriptors.receive(receiver))) as reader:
            assert sorted(row.key for row in reader.rows()) == [hold.key for hold in holds]
            for row in reader.rows():
                reader.write_renewal(row, int(row.key) + 1)
    assert [writer.renewed_until(hold) for hold in holds] == list(range(1, 101))
    writer.remove(holds[0])
    writer.add(successor := Hold("k", new_id(), "", "", writer))
    assert writer.renewed_until(successor) == 0


class TestProcessesOfABody:
    @pytest.fixture(autouse=True)
    def _end_survivors(self, site):
        site.configure(dlock_lease=LONG_LEASE)
        yield
        for note in site.seen("detached"):
            with suppress(ProcessLookupError):
                os.kill(note.pid, signal.SIGKILL)

    @staticmethod
    def assert_ended_before_the_key_is_free(site, program):
        assert Lock("k", app=site.app).acquire(timeout=20)
        assert is_dead(program.pid)

    @pytest.mark.parametrize("env", [{}, {"SPAWN_CHILDREN": 1}], ids=["forked", "spawned"])
    def test_end_with_a_killed_child_unless_they_are_meant_to_stay(self, site, env):
        site.worker(env=env, slots=1, worker_proc_alive_timeout=60)
        assert site.send(leave_program="left").get(20)
        holder = site.send(detach_program="detached", run_program="program")
        left, detached, program = map(site.wait_for, ["left", "detached", "program"])
        os.kill(site.started(holder).pid, signal.SIGKILL)
        self.assert_ended_before_the_key_is_free(site, program)
        assert not is_dead(left.pid)
        assert not is_dead(detached.pid)

    def test_end_at_a_hard_time_limit(self, site):
        site.worker()
        holder = site.work.apply_async(["k"], {"run_program": "program"}, time_limit=3)
        self.assert_ended_before_the_key_is_free(site, site.wait_for("program"))
        with pytest.raises(TimeLimitExceeded):
            holder.get(20)

    def test_end_at_a_terminate_and_those_of_other_children_do_not(self, site):
        site.worker()
        site.send("other", run_program="other")
        holder = site.send(run_program="program")
        other, program = site.wait_for("other"), site.wait_for("program")
        holder.revoke(terminate=True)
        self.assert_ended_before_the_key_is_free(site, program)
        assert not is_dead(other.pid)

    def test_end_when_the_lock_is_lost(self, site):
        site.worker(dlock_lease=8)
        holder = site.send(run_program="program")
        program = site.wait_for("program")
        remove_hold(site)
        with pytest.raises(LockLost):
            holder.get(20)
        until(lambda: is_dead(program.pid), 20)

    def test_end_with_a_child_that_is_killed_for_a_lost_lock(self, site, proxy):
        site.worker(dlock_url=proxy.url, dlock_lease=4)
        site.send(carry_on_after={"run_program": "program"})
        program = site.wait_for("program")
        proxy.stall()
        self.assert_ended_before_the_key_is_free(site, program)

    def test_still_get_the_signals_of_the_workers_group(self, site):
        worker = site.worker()
        site.send(run_program="program")
        program = site.wait_for("program")
        worker.kill()
        until(lambda: is_dead(program.pid), 20)
