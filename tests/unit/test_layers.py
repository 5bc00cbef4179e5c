import ast
from pathlib import Path

import pytest

import celery_dlock

ROOT = Path(celery_dlock.__file__).parent
BOTTOM = ("celery_dlock.errors", "celery_dlock.compat.threads", "celery_dlock.stores")


def imports(pattern):
    for path in ROOT.glob(pattern):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (package + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ("stores/**/*.py", BOTTOM),
        ("leases/*.py", (*BOTTOM, "celery_dlock.leases", "celery.utils.dispatch")),
    ],
)
def test_imports_point_down(files, allowed):
    ours = {name for name in imports(files) if name.startswith(("celery", "kombu"))}
    assert ours
    assert {name for name in ours if not name.startswith(allowed)} == set()


@pytest.mark.parametrize("files", ["*.py", "keys/*.py", "execution/*.py"])
def test_only_the_main_process_imports_the_worker(files):
    ours = {name for name in imports(files) if name.startswith("celery_dlock")}
    assert ours
    assert {name for name in ours if name.startswith("celery_dlock.worker")} == set()
