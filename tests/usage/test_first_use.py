"""The first thing that a process does with a task, done by eight threads at once."""

import pytest

from harness.terminal import Terminal

SCRIPT = """
import os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

from celery import Celery, Task
from celery_dlock import Lock, LockedTask, key_status

class SlowAnnotations:
    def annotate(self, task):
        time.sleep(0.02)
        return {"lock_key": "account:{account}", "on_contention": "wait", "unique": True}

app = Celery("first", broker=os.environ["REDIS_URL"], task_cls="slow:AppTask")
app.conf.update(task_annotations=[SlowAnnotations()], task_ignore_result=True)

@app.task(base=LockedTask, bind=True)
def sync(self, account):
    return self.lock.key

def send(account):
    result = sync.delay(account)
    assert sync.delay(account).id == result.id
    return result.id

def enter(account):
    with Lock(f"account:{account}", app=app) as lock:
        return lock.key

def use(account, start=threading.Barrier(8)):
    start.wait()
    return eval(sys.argv[1])

with ThreadPoolExecutor(8) as threads:
    print(*threads.map(use, range(8)))
assert app.tasks[sync.name] is sync._get_current_object()
print("instances:", len(type(sync._get_current_object()).made))
"""
SLOW_IMPORT = """
import time
from celery import Task

time.sleep(0.1)

class AppTask(Task):
    made = []

    def __init__(self):
        if self.name.endswith("sync"):
            self.made.append(self)
"""


@pytest.fixture
def first_use(folder, redis_server):
    (folder / "first.py").write_text(SCRIPT)
    (folder / "slow.py").write_text(SLOW_IMPORT)
    with Terminal(folder, REDIS_URL=redis_server.url) as terminal:
        yield lambda expression: terminal.run(f"python first.py '{expression}'").splitlines()


def test_all_calls_are_sent_with_the_tasks_settings(first_use, redis_server):
    ids, instances = first_use("send(account)")
    assert len(set(ids.split())) == redis_server.client.llen("celery") == 8
    assert instances == "instances: 1"


@pytest.mark.parametrize(
    "expression",
    [
        "sync(account)",
        "sync.apply([account]).get()",
        "key_status(sync.s(account)).key",
        "enter(account)",
    ],
)
def test_all_threads_get_the_right_key(first_use, expression):
    assert first_use(expression)[0].split() == [f"account:{account}" for account in range(8)]
