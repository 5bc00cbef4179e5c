"""The `dlock` header: what a message carries from its sender, and round through the broker."""

from collections.abc import Mapping
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

from celery.signals import before_task_publish

from celery_dlock.locking.hold import held_here
from celery_dlock.locking.ids import new_id

NAME = "dlock"
MAX_PREDECESSORS = 16


class Header(NamedTuple):
    send: str = ""
    """Made anew for each publish, and kept by the broker's copies and by retries."""
    after: tuple[str, ...] = ()
    """The owners of the holds that the sender had."""
    call: str = ""
    """The digest of a unique call."""
    key: str = ""
    """The key under which the sender of a unique call has made its claims."""
    rank: str = ""
    waited: float = 0
    tries: int = 0
    redelivered: bool = False
    rejections: int = 0


NO_HEADER = Header()
_TYPES = (str, list, str, str, str, int | float, int, bool, int)
chosen: ContextVar[tuple[str, Header] | None] = ContextVar("dlock_header", default=None)
"""The header for the publish of this task id that is under way."""


def read_header(request: Mapping[str, Any]) -> Header:
    # Message protocol 1 nests the headers.
    fields = request.get(NAME) or (request.get("headers") or {}).get(NAME)
    if not isinstance(fields, dict):
        return NO_HEADER
    if len(fields) == 1 and isinstance(fields.get("send"), str):
        return Header(fields["send"])
    known = zip(Header._fields, _TYPES, strict=True)
    return Header(**{n: fields[n] for n, kind in known if isinstance(fields.get(n), kind)})


def rejections(request: Mapping[str, Any], header: Header) -> int:
    """A message that comes back from a dead-letter queue is meant to run again."""
    if not (deaths := request.get("x-death")):
        return header.rejections
    count: int = sum(death.get("count", 1) for death in deaths if death.get("reason") == "rejected")
    return count + header.rejections


def publish_with(header: Header, task_id: str, publish: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = chosen.set((task_id, header))
    try:
        return publish(*args, **kwargs)
    finally:
        chosen.reset(token)


def _stamp(headers: dict[str, Any], body: Any, **_: object) -> None:
    """Any task may be a locked one where it runs, so every message gets the header."""
    choice = chosen.get()
    if choice and choice[0] == (headers.get("id") or body["id"]):
        fields = {name: value for name, value in choice[1]._asdict().items() if value}
        if "after" in fields:
            fields["after"] = list(fields["after"])
    else:
        fields = {"send": new_id()}
    if held := held_here():
        fields["after"] = [hold.owner for hold in islice(reversed(held.values()), MAX_PREDECESSORS)]
    headers[NAME] = fields


before_task_publish.connect(_stamp, weak=False, dispatch_uid=__name__)
