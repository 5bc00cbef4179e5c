"""django-tenants and tenant-schemas-celery on PostgreSQL, with tracing headers on every message."""

import json
from xmlrpc.client import ServerProxy

import pytest
from celery.states import READY_STATES

from harness.observer import Observer
from harness.postgresql import PostgreSQL
from harness.processes import ask, free_port, until
from harness.terminal import ROOT, Terminal

pytestmark = pytest.mark.xdist_group("postgresql")
TENANTS = ["acme", "globex", "initech"]


def terminal_in(folder, database, **env):
    env |= {"DJANGO_SETTINGS_MODULE": "tenants.settings", "DATABASE_PORT": database.port}
    return Terminal(folder, PYTHONPATH=ROOT / "tests", SITE=folder, **env)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with PostgreSQL() as server:
        with terminal_in(tmp_path_factory.mktemp("tenants"), server) as terminal:
            terminal.run(f"python -m tenants.create {' '.join(TENANTS)}")
        yield server


class Project(Observer):
    def __init__(self, terminal):
        super().__init__(terminal.folder)
        self.terminal = terminal

    def start(self, options=None, **settings):
        """A worker of two slots and a web process, with these options for `report`."""
        settings["task_annotations"] = {"report": options or {}}
        self.terminal.env["SETTINGS"], port = json.dumps(settings), free_port()
        self.terminal.launch(f"python -m tenants.web {port}")
        (self.worker,) = self.terminal.workers("tenants.celery")
        until(lambda: ask(port), 90, "the web process listens")
        self.web = ServerProxy(f"http://127.0.0.1:{port}")

    def hold(self, tenant):
        """Send a call that runs until the gate opens, and wait until it does run."""
        task_id = self.web.send(tenant)
        return until(lambda: self.seen("start", id=task_id), what=f"{tenant}'s call runs")[0]

    def outcome(self, tenant, task_id):
        until(lambda: self.web.outcome(tenant, task_id)[0] in READY_STATES, what="a result")
        return tuple(self.web.outcome(tenant, task_id))

    def assert_own_result(self, tenant, task_id):
        assert self.outcome(tenant, task_id) == ("SUCCESS", f"report 1 of {tenant}")


@pytest.fixture
def project(folder, database, redis_server):
    with terminal_in(folder, database, REDIS_URL=redis_server.url) as terminal:
        yield Project(terminal)


def test_a_locked_task_runs_in_its_tenants_schema(project):
    project.start()
    project.open("go")
    project.assert_own_result("acme", project.web.send("acme"))
    assert {"sentry-trace", "traceparent"} <= set(project.seen("start")[0].headers)
    assert project.web.apply("globex") == "report 1 of globex"


def test_skips_and_their_chords_end_in_the_tenants_schema_after_connections_are_closed(
    project, database
):
    project.start({"on_contention": "skip"})
    holder = project.hold("acme")
    for _ in range(2):
        assert project.outcome("acme", project.web.send("acme"))[0] == "REVOKED"
        database.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE pid <> ALL(%s) "
            "AND pid <> pg_backend_pid() AND backend_type = 'client backend'",
            [holder.backend, project.web.backend_pid()],
        )
    assert project.outcome("acme", project.web.send_chord("acme"))[0] == "FAILURE"
    assert until(lambda: project.seen("errback"))[0].schema == "acme"
    project.open("go")
    project.assert_own_result("acme", holder.id)


def test_under_skip_only_a_tenants_own_duplicate_is_skipped(project):
    project.start()
    first, other = project.hold("acme").id, project.web.send("globex")
    # With one free slot, the other tenant's call has had its try before this one.
    assert project.outcome("acme", project.web.send("acme"))[0] == "REVOKED"
    project.open("go")
    project.assert_own_result("acme", first)
    project.assert_own_result("globex", other)
    assert project.most_at_once() == 1
    assert project.worker.logs().count("'_schema_name'") == 1


def test_under_unique_only_a_tenants_own_duplicate_is_not_sent(project, redis_server):
    project.start({"unique": True})
    running, queued = project.hold("acme").id, project.web.send("globex")
    assert running != queued
    assert [project.web.send("acme"), project.web.send("globex")] == [running, queued]
    assert redis_server.client.info("commandstats")["cmdstat_lpush"]["calls"] == 2
    project.open("go")
    project.assert_own_result("acme", running)
    project.assert_own_result("globex", queued)


def test_a_send_that_is_dropped_leaves_no_span_open(project):
    project.start({"unique": True})
    assert project.hold("acme").id == project.web.send("acme")
    started, ended = (
        project.seen(f"span_{e}", name="apply_async/report") for e in ("start", "end")
    )
    assert len(started) == len(ended) > 0
    assert not project.web.is_in_a_span()


def test_with_the_header_in_the_key_tenants_run_side_by_side(project):
    project.start({"unique": True}, dlock_key_headers=["_schema_name"])
    running = {tenant: project.hold(tenant).id for tenant in TENANTS[:2]}
    assert project.most_at_once() == 2
    assert {tenant: project.web.send(tenant) for tenant in running} == running
    project.open("go")
    for tenant, task_id in running.items():
        project.assert_own_result(tenant, task_id)


@pytest.mark.parametrize("tenants", [None, TENANTS], ids=["all tenants", "named tenants"])
def test_two_beats_run_every_tenants_tick_once(project, tenants):
    entry = {"task": "report", "schedule": 3600, "args": [1], "tenant_schemas": tenants}
    project.start(beat_schedule={"tick": entry}, beat_max_loop_interval=0.1)
    line = "celery -A tenants.celery beat -l INFO -S tenants.beat:Overdue"
    beats = [project.terminal.launch(line) for _ in range(2)]

    def ticks_handled():
        assert [beat.status for beat in beats] == ["running"] * 2
        return len(project.seen("tick")) == 2 * (len(tenants) if tenants else 1)

    until(ticks_handled, 90)
    assert len(project.seen("span_end", name="apply_async/report")) == len(TENANTS)
    until(lambda: project.worker.logs().count("] received") == len(TENANTS))
    project.open("go")
    until(lambda: len(project.seen("end")) == len(TENANTS), what="each tenant has had a run")
    assert sorted(note.schema for note in project.seen("start")) == TENANTS
