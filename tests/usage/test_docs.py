"""Follows each page of the manual from top to bottom.

A `python` block is added to the file that its first line names, or to the quickstart's tasks.py.
One that names a file in examples/ must be a part of it. `pycon` and `console` blocks are run, and
must print what they show.
"""

import doctest
import re

import pytest

import celery_dlock
from celery_dlock import signals
from celery_dlock.cli import dlock
from celery_dlock.config import options, settings
from harness.terminal import ROOT, Terminal, wait_for_log

DOCS = ROOT / "docs"
TOPICS = ["quickstart", "choosing", "guarantees", "operations", "reference", "migrating"]
MANUAL = [ROOT / "README.md", *(DOCS / f"{t}.md" for t in TOPICS), *sorted(DOCS.glob("how-to/*"))]
REDIS = "redis://localhost:6379/0"


def blocks(page):
    return re.findall(r"^```(python|pycon|console)\n(.*?)^```$", page.read_text(), re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def write(folder, code):
    name, rest = re.fullmatch(r"(?:# (\S+\.py)\n)?(.*)", code, re.S).groups()
    if name and name.startswith("examples/"):
        assert rest in (ROOT / name).read_text()
        return
    with (folder / (name or "tasks.py")).open("w" if "Celery(" in rest else "a") as file:
        file.write(rest)


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page)], ids=name_of)
def test_the_page_works_as_it_says(page, folder, redis_server):
    flags, is_tried = "", False
    with Terminal(folder, PYTHONPATH=ROOT / "tests") as terminal:
        for kind, text in [blocks(DOCS / "quickstart.md")[0], *blocks(page)]:
            text = text.replace(REDIS, redis_server.url)
            assert "localhost" not in text
            if kind == "python":
                write(folder, text)
                is_tried = text.startswith("# examples/")
                continue
            is_tried = True
            if kind == "pycon":
                (folder / "session.txt").write_text(text)
                terminal.run(f"python -m harness.doc_session session.txt {flags}")
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
                if " worker" in command:
                    wait_for_log(terminal.launch(f"{command} --without-mingle"), " ready.")
                    flags = "--with-worker"
                else:
                    output = terminal.run(command)
                    assert doctest.OutputChecker().check_output(shown, output, doctest.ELLIPSIS)
        if not is_tried:
            assert "Locking works." in terminal.run("celery -A tasks dlock check")


def test_the_readmes_task_runs_on_a_worker(folder, redis_server):
    write(folder, blocks(ROOT / "README.md")[0][1].replace(REDIS, redis_server.url))
    assert redis_server.url in (folder / "tasks.py").read_text()
    with Terminal(folder) as terminal:
        terminal.run("celery -A tasks call tasks.sync --args [42]")
        wait_for_log(terminal.workers("tasks", slots=1)[0], "succeeded")


def test_the_reference_has_every_public_name():
    names = [*celery_dlock.__all__, *signals.__all__, *options.CHECKS, *dlock.commands]
    names += [f"dlock_{name}" for name in settings.CHECKS]
    reference = (DOCS / "reference.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_every_link_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
