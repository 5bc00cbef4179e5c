"""The `dlock` header: what a message carries from its sender, and when it is republished."""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from itertools import islice
from typing import Annotated, Any, NamedTuple

from celery.signals import before_task_publish

from celery_dlock.leases.hold import held_here
from celery_dlock.leases.ids import new_id

NAME = "dlock"
MAX_PREDECESSORS = 16
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)


def _is_id(value: object) -> bool:
    return isinstance(value, str) and _ID.fullmatch(value) is not None


def is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 2**31


class Header(NamedTuple):
    """Anyone can write a message, so a field that fails its check counts as absent."""

    send: Annotated[str, _is_id] = ""
    """Made anew for each publish, and kept by the broker's copies and by retries."""
    after: Annotated[tuple[str, ...], lambda v: isinstance(v, list) and all(map(_is_id, v))] = ()
    """The owners of the holds that the sender had."""
    call: Annotated[str, _is_id] = ""
    """The digest of a unique call."""
    key: Annotated[str, lambda v: isinstance(v, str)] = ""
    """The key under which the sender of a unique call has made its claims."""
    rank: Annotated[str, _is_id] = ""
    """This field and the next four are set when a worker republishes a waiting call."""
    waited: Annotated[float, lambda v: isinstance(v, int | float) and 0 <= v < 2**31] = 0
    tries: Annotated[int, is_count] = 0
    redelivered: Annotated[bool, lambda v: isinstance(v, bool)] = False
    rejections: Annotated[int, is_count] = 0
    policy: Annotated[str, _is_id] = ""
    """The `on_contention` that this call was sent with."""


_IS_VALID = {name: hint.__metadata__[0] for name, hint in Header.__annotations__.items()}
chosen: ContextVar[tuple[str, Header] | None] = ContextVar("dlock_header", default=None)
"""The header for the publish of this task id that is under way."""


def read_header(request: Mapping[str, Any]) -> Header:
    fields = request.get(NAME)
    # Message protocol 1 nests the headers.
    if not fields and isinstance(nested := request.get("headers"), dict):
        fields = nested.get(NAME)
    if not isinstance(fields, dict):
        return Header()
    if len(fields) == 1 and _is_id(send := fields.get("send")):
        return Header(str(send))
    header = Header(**{n: v for n, v in fields.items() if n in _IS_VALID and _IS_VALID[n](v)})
    return header._replace(call="") if header.call and not header.key else header


def rejections(request: Mapping[str, Any], header: Header) -> int:
    """A message that comes back from a dead-letter queue is meant to run again."""
    if not isinstance(deaths := request.get("x-death"), list):
        return header.rejections
    rejected = [d for d in deaths if isinstance(d, dict) and d.get("reason") == "rejected"]
    counts: list[int] = [death.get("count", 1) for death in rejected]
    return sum(filter(is_count, counts)) + header.rejections


def fields_of(header: Header) -> dict[str, Any]:
    fields = {name: value for name, value in header._asdict().items() if value}
    return fields | {"after": list(header.after)} if header.after else fields


def publish_with(header: Header, task_id: str, publish: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = chosen.set((task_id, header))
    try:
        return publish(*args, **kwargs)
    finally:
        chosen.reset(token)


def _stamp(
    headers: dict[str, Any], body: Any, properties: dict[str, Any] | None = None, **_: object
) -> None:
    """Any task may be a locked one where it runs, so every message gets the header."""
    choice = chosen.get()
    if choice and choice[0] == (headers.get("id") or body["id"]):
        fields = fields_of(choice[1])
    else:
        fields = {"send": new_id()}
    if held := held_here():
        fields["after"] = [hold.owner for hold in islice(reversed(held.values()), MAX_PREDECESSORS)]
    # Celery makes a property of any option that it does not know, also in `send_task`.
    if properties and (policy := properties.pop("on_contention", None)):
        fields["policy"] = str(policy).strip().lower()
    headers[NAME] = fields


before_task_publish.connect(_stamp, weak=False, dispatch_uid=__name__)
