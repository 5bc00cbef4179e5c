"""The first release, taken from the history, for workers to run beside those of this one."""

import os
import subprocess
import sys

import pytest

from harness.terminal import ROOT

FIRST_RELEASE = "3a9fed9"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment of a process that imports the first release."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "celery_dlock"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    env = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "tests")])}
    where = [sys.executable, "-c", "import celery_dlock; print(celery_dlock.__file__)"]
    assert subprocess.check_output(where, cwd="/", env=env, text=True).startswith(str(folder))
    return env
