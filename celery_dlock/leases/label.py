"""A label says who is behind a hold or a queue entry. It is JSON, and may gain fields later."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import NamedTuple

MAX_ID_LENGTH = 1000
_HOST = socket.gethostname()
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Label(NamedTuple):
    task: str = ""
    id: str = ""
    host: str = ""
    pid: int = 0
    attempt: str = ""
    """The delivery's `identity`, which is the same for all copies of one message."""
    call: str = ""
    """The same for all equal calls of a `unique` task."""
    finishing: bool = False
    """The body has ended, so its result may be visible."""
    waiting: int = 0
    """On a process's first queue entry: how many waiters that process has for the key."""
    next: tuple[tuple[str, str], ...] = ()
    """On the same entry: the task name and id of the first few of those waiters."""
    context: Mapping[str, str] = {}
    """A digest of each custom header. A call is not dropped for one whose headers differ."""


def label_id(task_id: object) -> str:
    """The sender chooses the task id, so it may be too long for the store, or invalid UTF-8."""
    return str(task_id)[:MAX_ID_LENGTH].encode(errors="replace").decode()


def write_label(
    task: str = "", id: str = "", attempt: str = "", call: str = "", context: Mapping[str, str] = {}
) -> str:
    more = f',"context":{_compact(context)}' if context else ""
    return (
        f'{{"task":{quoted(task)},"id":{quoted(label_id(id))},"host":{quoted(_HOST)},'
        f'"pid":{os.getpid()},"attempt":{quoted(attempt)},"call":{quoted(call)}{more}}}'
    )


def as_first(label: str, waiting: int, next: Sequence[tuple[str, str]]) -> str:
    named = _compact([(task, label_id(id)) for task, id in next])
    return f'{label[:-1]},"waiting":{waiting},"next":{named}}}'


def as_finishing(label: str) -> str:
    return label[:-1] + ',"finishing":true}'


def name_of(task: str | None, id: str | None) -> str:
    return f"{task}[{id}]" if id else task or "a Lock"


def read_label(label: str) -> Label:
    fields = json.loads(label or "{}")
    return Label(**{name: fields[name] for name in Label._fields if name in fields})
