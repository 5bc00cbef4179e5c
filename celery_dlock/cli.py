"""`celery -A proj dlock ...`. Celery imports this for every command, so it starts nothing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from statistics import median
from time import perf_counter
from typing import Any

import click
from celery import Celery

from celery_dlock.compat.control import after_purge_command
from celery_dlock.config.runtime import check_tasks, runtime_of
from celery_dlock.errors import LockError
from celery_dlock.execution.feature import kind_of, wording_of
from celery_dlock.features.redelivery import DONE
from celery_dlock.features.unique import queued
from celery_dlock.keys import checked_key
from celery_dlock.leases.ids import new_id
from celery_dlock.leases.label import name_of
from celery_dlock.lock import Lock
from celery_dlock.status import KeyStatus, all_keys, status_of
from celery_dlock.stores.base import Removal


@click.group()
def dlock() -> None:
    """Inspect and free the locks of celery-dlock."""


@contextmanager
def _app() -> Iterator[Celery]:
    try:
        yield click.get_current_context().obj.app
    except LockError as error:
        raise click.ClickException(str(error)) from None


@dlock.command("list")
@click.argument("pattern", default="*")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of objects.")
def list_keys(pattern: str, as_json: bool) -> None:
    """Show each key in use: holders, waiters and claims.

    PATTERN is a glob or a piece of text, and matches keys, task names and task ids.
    """
    with _app() as app:
        found = sorted((s for s in all_keys(app) if _matches(s, pattern)), key=lambda s: s.key)
    if as_json:
        # A key to a line: with `indent`, json takes ten times as long.
        click.echo("[" + ",\n".join(map(json.JSONEncoder(default=vars).encode, found)) + "]")
    else:
        # Keys with only records can be many, and are in no fresh call's way.
        lines = [_render(status) for status in found if _is_in_the_way(status)]
        if others := len(found) - len(lines):
            lines.append(f"Free keys with records of finished attempts: {others}")
        nothing = "No key is in use." if pattern == "*" else f"No key in use matches {pattern!r}."
        click.echo("\n".join(lines) or nothing)


@dlock.command()
@click.argument("key")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def release(key: str, yes: bool) -> None:
    """Free a key that is stuck.

    Its holder gets LockLost at its next renewal, and runs on until then.
    """
    with _app() as app:
        store, key = runtime_of(app).leases.store, checked_key(key)
        snapshot = dict(store.scan(only=key)).get(key)
        claims = [n for n in (snapshot.claims if snapshot else ()) if kind_of(n) != DONE]
        if not snapshot or not (snapshot.holders or claims):
            raise click.ClickException(f"Nothing holds {key!r}. `dlock list` shows the keys.")
        click.echo(_render(status_of(key, snapshot)))
        if not yes:
            click.confirm("Free this key? The next run may overlap its holder", abort=True)
        # Only the holders that were shown: the key may have changed hands during the question.
        store.write(key, [Removal(name) for name in claims])
        for holder in snapshot.holders:
            store.release(key, holder.owner)
    click.echo("Released.")


@dlock.command()
def check() -> None:
    """Take and release a lock, and report what weakens the guarantees."""
    with _app() as app:
        app.loader.import_default_modules()
        check_tasks(app)
        settings, leases = runtime_of(app)
        click.echo(f"store       {leases.store.address}\nprefix      {settings.prefix}")
        weaknesses, times = leases.store.weaknesses(), []
        for _ in range(5):
            started = perf_counter()
            with Lock(f"dlock-check:{new_id()}", app=app):
                pass
            times.append(perf_counter() - started)
        click.echo(f"lease       {leases.store.lease:g} s")
    click.echo(f"round trip  {median(times) * 1000:.2f} ms to take and release a lock")
    for weakness in weaknesses:
        click.echo(f"warning     {weakness}")
    click.echo("Locking works.")


def _free_purged() -> None:
    with _app() as app:
        app.loader.import_default_modules()
        queued.remove_all(app)


after_purge_command(_free_purged)


def _matches(status: KeyStatus, pattern: str) -> bool:
    people: list[Any] = [*status.holders, *status.waiters, *status.claims]
    names = [status.key, *(p.task for p in people), *(p.id for p in people)]
    return any(name and (pattern in name or fnmatchcase(name, pattern)) for name in names)


def _is_in_the_way(status: KeyStatus) -> bool:
    return bool(status.holders or status.waiting) or any(c.kind != DONE for c in status.claims)


def _render(status: KeyStatus) -> str:
    lines = []
    for holder in status.holders:
        left = "" if holder.lease_left is None else f", lease left {_time(holder.lease_left)}"
        where = f"on {holder.host} (pid {holder.pid}) for {_time(holder.age)}{left}"
        lines.append(f"held by {name_of(holder.task, holder.id)} {where}")
    for first in status.waiters[:1]:
        lines.append(
            f"{status.waiting} waiting, first {name_of(first.task, first.id)} on {first.host}"
        )
    for claim in status.claims:
        if claim.kind != DONE:
            lines.append(wording_of(claim.kind).format(id=claim.id, time=_time(claim.expires_in)))
    if finished := sum(claim.kind == DONE for claim in status.claims):
        lines.append(f"records of finished attempts: {finished}")
    return "\n  ".join(map(_printable, [status.key, *dict.fromkeys(lines)]))


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
