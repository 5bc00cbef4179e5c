"""The package as a user gets it: installed far from the checkout, with only what it asks for."""

import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from harness.terminal import ROOT, Terminal, wait_for_log

TASKS = """
import pathlib, sys, time
from celery import Celery
import celery_dlock

assert celery_dlock.__file__.startswith(sys.prefix)
app = Celery("tasks", broker={url!r})

@app.task(base=celery_dlock.LockedTask)
def sync(account):
    print("syncing", account)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
"""


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def uv(*arguments, folder):
    run(sys.executable, "-m", "uv", *arguments, "--python", sys.executable, folder=folder)


@pytest.fixture
def source(folder):
    """A copy, so that what is tested is the working tree and not its last commit."""
    source = folder / "source"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "celery_dlock", source / "celery_dlock", ignore=ignore)
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    return source


def wheel(source):
    uv("build", "--wheel", folder=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Add"]:
        run(*git, *command, folder=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_fresh_install_locks_across_two_workers(folder, source, redis_server, package):
    home = folder / "home"
    home.mkdir()
    uv("venv", ".venv", folder=home)
    python = home / ".venv/bin/python"
    wanted = [package(source), f"celery=={version('celery')}"]
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *wanted, folder=home)
    shutil.rmtree(source)
    (home / "tasks.py").write_text(TASKS.format(url=redis_server.url))

    with Terminal(home, python, PYTHONPATH="", PYTHONDONTWRITEBYTECODE="") as terminal:
        line = "celery -A tasks worker -c 1 -l INFO --without-mingle --without-gossip"
        first, second = (terminal.launch(f"{line} -Q {name} -n {name}") for name in "ab")
        terminal.run("celery -A tasks call tasks.sync --args [1] --queue a")
        wait_for_log(first, "syncing")
        terminal.run("celery -A tasks call tasks.sync --args [1] --queue b")
        wait_for_log(second, "skipped")
        assert "held by tasks.sync" in terminal.run("celery -A tasks dlock list")
        (home / "go").touch()
        wait_for_log(first, "succeeded")
        assert "syncing" not in second.logs()
