import ast
from pathlib import Path

import pytest

import celery_dlock

ROOT = Path(celery_dlock.__file__).parent
BOTTOM = ("celery_dlock.errors", "celery_dlock.native", "celery_dlock.stores")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (package + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("stores", BOTTOM), ("locking", (*BOTTOM, "celery_dlock.locking", "celery.utils.dispatch"))],
)
def test_imports_point_down(folder, allowed):
    ours = {name for name in imports(folder) if name.startswith(("celery", "kombu"))}
    assert ours
    assert {name for name in ours if not name.startswith(allowed)} == set()
