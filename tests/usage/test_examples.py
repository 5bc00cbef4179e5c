"""All of examples/, with real workers, and the other ways to set a task up."""

import re
from xml.etree import ElementTree

import pytest
from celery import Celery

from celery_dlock import Lock, LockedTask, TaskSkipped, key_status
from celery_dlock.config import runtime
from harness.processes import ask, free_port, python_path, until
from harness.terminal import ROOT, Terminal, fetch, wait_for_log

EXAMPLES = ROOT / "examples"


@pytest.fixture
def terminal(folder, redis_server):
    with Terminal(folder, REDIS_URL=redis_server.url, PYTHONPATH=EXAMPLES) as terminal:
        yield terminal


@pytest.fixture
def onlooker(redis_server):
    """Another app on the example's Redis."""
    app = Celery(broker=redis_server.url, set_as_current=False)
    yield app
    runtime.close(app)


@pytest.mark.parametrize("store", ["memory", "redis", "zookeeper"])
def test_the_demo_draws_each_policy(folder, store):
    with Terminal(folder, PYTHONPATH=ROOT / "tests") as terminal:
        output = terminal.run(f"python '{EXAMPLES}/demo.py' --store {store} --svg run.svg")
    title, skip, retry, wait, _ = output.split("\n\n")
    assert store in title
    assert len(re.findall("█+|x skipped", skip)) == 5
    assert [len(re.findall("█+", lines)) for lines in (retry, wait)] == [5, 5]
    assert {"skip", "retry", "wait"} <= set(
        ElementTree.parse(folder / "run.svg").getroot().itertext()
    )


def test_two_beats_share_the_ticks_and_one_carries_on(terminal):
    beats = [terminal.launch(f"celery -A singleton_beat beat -l INFO -s {name}") for name in "ab"]
    (worker,) = terminal.workers("singleton_beat")
    until(lambda: any("another beat has sent" in beat.logs() for beat in beats), 90)
    beats.sort(key=lambda beat: beat.logs().count("another beat has sent"))
    beats[0].kill()
    wait_for_log(worker, "Refreshing", worker.logs().count("received") + 1)
    assert "ERROR" not in worker.logs() + beats[1].logs()


def test_a_duplicate_is_skipped_during_the_back_off(terminal):
    terminal.env["RETRY_DELAY"] = 600
    terminal.workers("deduplicated_retry")
    script = terminal.launch("python -m deduplicated_retry")
    wait_for_log(script, "duplicate:")
    assert "first call: RETRY\nduplicate: deduplicated_retry.deliver was skipped" in script.logs()


def test_the_retry_runs(terminal):
    terminal.env["RETRY_DELAY"] = 0
    terminal.workers("deduplicated_retry")
    assert "first call: invoice 7 delivered on attempt 2" in terminal.run(
        "python -m deduplicated_retry"
    )


def test_django_sends_on_commit_and_its_view_shares_the_key(terminal, onlooker):
    project, port = EXAMPLES / "django_bank", free_port()
    terminal.env["PYTHONPATH"] = python_path(project)
    terminal.run(f"python '{project}/manage.py' migrate --run-syncdb")
    terminal.launch(f"python '{project}/manage.py' runserver --noreload 127.0.0.1:{port}")
    (worker,) = terminal.workers("bank")
    assert "prefix 'bank', lease 15 s" in worker.logs()
    until(lambda: ask(port), 90)

    onlooker.conf.dlock_prefix = "bank"
    with Lock("account:1", app=onlooker):
        for cents in 5, 7:
            assert fetch(port, f"/accounts/1/deposit/{cents}", "POST")[0] == 200
        until(lambda: key_status("account:1", app=onlooker).waiting == 2)
        assert fetch(port, "/accounts/1/close", "POST")[0] == 409
        assert fetch(port, "/accounts/1")[1] == {"cents": 0}
    wait_for_log(worker, "succeeded", 2)
    assert fetch(port, "/accounts/1")[1] == {"cents": 12}
    until(lambda: not key_status("account:1", app=onlooker).holders)
    assert fetch(port, "/accounts/1/close", "POST") == (200, {"closed": 1})


def test_a_flask_task_has_both_the_lock_and_the_context(terminal, onlooker):
    port = free_port()
    terminal.launch(f"flask --app flask_app:flask_app run --host 127.0.0.1 --port {port}")
    terminal.workers("flask_app:app")
    until(lambda: ask(port), 90)
    with Lock("report:may", app=onlooker):
        path = f"/results/{fetch(port, '/reports/may', 'POST')[1]['id']}"
        until(lambda: key_status("report:may", app=onlooker).waiting == 1)
    until(lambda: fetch(port, path)[1]["state"] != "PENDING")
    assert fetch(port, path)[1]["result"] == "built in EUR while holding report:may"


@pytest.mark.parametrize("task_cls", [LockedTask, "celery_dlock:LockedTask"])
def test_task_cls_locks_the_apps_tasks_but_not_those_of_celery(dlock, task_cls):
    app = Celery(task_cls=task_cls, set_as_current=False)

    @app.task(shared=False)
    def sync(account): ...

    with dlock.held(sync.s(1)), pytest.raises(TaskSkipped):
        sync(1)
    locked = [name for name, task in app.tasks.items() if isinstance(task, LockedTask)]
    assert not [name for name in locked if name.startswith("celery.")]
