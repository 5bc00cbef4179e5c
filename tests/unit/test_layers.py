"""The shape of the package: which way imports point, where private names are, and its words."""

import ast
import re
from pathlib import Path

import pytest

import celery_dlock

ROOT = Path(celery_dlock.__file__).parent
LAYERS = ["features", "worker", "execution", "prefork", "config", "messages", "keys"]
LAYERS += ["leases", "stores", "compat"]
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_field_defaults"}
OF_PYTHON = {"_getframe", "_current_frames"}


def nodes(pattern):
    found = [(p, node) for p in ROOT.glob(pattern) for node in ast.walk(ast.parse(p.read_text()))]
    assert found
    return found


def imports(pattern):
    for _, node in nodes(pattern):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    ours = {n.split(".")[1] for n in imports(f"{layer}/**/*.py") if n.startswith("celery_dlock.")}
    assert ours - {"errors", *LAYERS[LAYERS.index(layer) :]} == set()


@pytest.mark.parametrize(
    ("layer", "allowed"), [("stores", ()), ("leases", ("celery.utils.dispatch",))]
)
def test_leases_and_stores_know_nothing_of_celery(layer, allowed):
    celerys = {
        name for name in imports(f"{layer}/**/*.py") if name.startswith(("celery.", "kombu"))
    }
    assert {name for name in celerys if not name.startswith(allowed)} == set()


def test_the_state_machine_can_reach_no_clock_and_no_io():
    modules = {name.partition(".")[0] for name in imports("worker/states.py")}
    assert modules <= {"collections", "enum", "functools", "typing"}


def test_private_names_of_other_libraries_are_in_compat():
    own, used = OF_NAMED_TUPLES | OF_PYTHON, set()
    for path, node in nodes("**/*.py"):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and path.parent.name != "compat":
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own |= {node.attr} if ast.unparse(node.value) == "self" else set()
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        if isinstance(node, ast.Attribute) and path.parent.name != "compat":
            used.add(node.attr)
    used |= {part for name in imports("[!c]*/**/*.py") for part in name.split(".")[1:]}
    assert {name for name in used - own if re.match("_[a-zA-Z]", name)} == set()


RETIRED = re.compile(
    r"\b(bids?|bidd(er|ing)|verdicts?|barriers?|gate|launch\w*|orders|lanes?|park\w*"
    r"|(stands?|waits?|place|are) in line"
    r"|courier|go(es)? round|put off|owed|keeper|witness|wards?|vouch\w*|relay\w*|scout|usher"
    r"|errands|bell|guide|pace|orphans?|custody|sheltered|invitation|entrance|census)\b"
)
"""Words for which the glossary in docs/architecture.md has a plainer one."""
FIXED_NAMES = ('"dlock_orders"', "scout-task-start", "ZooKeeper", "KeeperState")


def test_the_source_keeps_to_the_glossary():
    found = set()
    for path in [*ROOT.rglob("*.py"), *ROOT.rglob("*.lua")]:
        text = re.sub("|".join(FIXED_NAMES), "", path.read_text())
        words = re.sub("_|(?<=[a-z])(?=[A-Z])", " ", text).lower()
        found |= {(path.name, match[0]) for match in RETIRED.finditer(words)}
    assert found == set()
