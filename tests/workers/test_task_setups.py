"""Tasks under a decorator or an app's own class, on real workers."""

from celery_dlock.keys import Keys
from harness.processes import until
from harness.terminal import Terminal


def plain(account, item=None):
    return account


TASKS = """
import os
from celery_dlock import LockedTask
from harness.app import app
from harness.decorators import prepends
from harness.observer import Observer
from harness.processes import until

@app.task(name="book", base=LockedTask, on_contention="wait", lock_args=["account"])
@prepends
def book(session, account, item=None):
    observer = Observer(os.environ["SITE"])
    observer.note("start", account=account)
    until(lambda: observer.is_open("go"), 90)
    observer.note("end", account=account)
"""


def test_calls_for_one_account_do_not_overlap_on_a_worker(site):
    (site.folder / "booking.py").write_text(TASKS)
    site.worker(imports=["booking"])
    calls = [site.app.send_task("book", [7, item]) for item in "ab"]
    right = Keys("book", plain, ["account"], None, True).key([7], {})
    until(lambda: site.status(right).waiting or len(site.seen("start")) == 2)
    site.open("go")
    assert [call.get(30) for call in calls] == [None, None]
    assert site.most_at_once(account=7) == 1


PROJECT = """
import os

import billiard
import psutil
from celery import Celery, Task, shared_task
from celery_dlock import LockedTask

class AppTask(Task):
    def __call__(self, *args, **kwargs):
        return ["app's class", *self.run(*args, **kwargs)]

url = os.environ["REDIS_URL"]
app = Celery("project", broker=url, backend=url, task_cls=AppTask)
app.conf.update(include=["project"], worker_proc_alive_timeout=60)
if "worker_pool_start_method" in app.conf:
    app.conf.worker_pool_start_method = "spawn"
else:
    billiard.set_start_method("spawn", force=True)
    os.environ["FORKED_BY_MULTIPROCESSING"] = "1"

def describe(task):
    return [task.lock.key, "spawn_main" in " ".join(psutil.Process().cmdline())]

@app.task(base=LockedTask, bind=True)
def own(self):
    return describe(self)

@shared_task(base=LockedTask, bind=True)
def shared(self):
    return describe(self)
"""


def test_both_apply_to_own_and_shared_tasks_in_a_spawned_child(folder, redis_server):
    (folder / "project.py").write_text(PROJECT)
    with Terminal(folder, REDIS_URL=redis_server.url) as terminal:
        terminal.workers("project", slots=1)
        script = "from project import *; print(own.delay().get(60), shared.delay().get(60))"
        output = terminal.run(f"python -c '{script}'")
    for name in "own", "shared":
        assert str(["app's class", f"project.{name}", True]) in output
