"""What a fresh interpreter does when it imports the package."""

import subprocess
import sys

from harness.terminal import Terminal


def test_a_missing_extra_is_named():
    program = (
        "import sys; sys.modules['kazoo'] = None\n"
        "from celery_dlock.stores import open_store; open_store('zookeeper://host', {}, 'p', 30)"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'celery-dlock[zookeeper]'" in ended.stderr.splitlines()[-1]


def test_importing_opens_no_connection_and_starts_no_thread():
    program = (
        "import celery, celery_dlock, psutil\n"
        "app = celery.Celery(broker='redis://host')\n"
        "@app.task(base=celery_dlock.LockedTask)\ndef task(): pass\napp.finalize()\n"
        "print(psutil.Process().num_threads(), psutil.Process().net_connections('all'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 []\n"


def test_in_django_a_locked_task_is_a_django_task(folder):
    (folder / "settings.py").touch()
    script = (
        "from celery import Celery; from celery_dlock import LockedTask; import os;"
        "print(*type(Celery().task(base=LockedTask, lazy=False)(os.makedirs)).__mro__)"
    )
    with Terminal(folder, DJANGO_SETTINGS_MODULE="settings") as terminal:
        classes = terminal.run(f"python -c '{script}'")
    assert classes.index("DjangoTask") < classes.index("LockedTask")
