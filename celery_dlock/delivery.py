"""What a message tells of its call: where it comes from, and whether it may have been here."""

from collections.abc import Mapping
from typing import Any

from celery_dlock.headers import NO_HEADER, read_header, rejections
from celery_dlock.keys import digest


class Delivery:
    """Without a request it is that of a local call, which has no message and no copies."""

    header = NO_HEADER
    parent_id = None
    identity = ""
    """What the copies of a message share."""
    redelivered = False
    has_tried = False
    """This worker or another has asked for the key before."""

    def __init__(self, id: str, request: Mapping[str, Any] | None = None, retries: int = 0) -> None:
        self.id, self.retries = id, retries
        if request:
            self.header = header = read_header(request)
            self.retries = retries = request.get("retries") or 0
            self.parent_id = request.get("parent_id")
            info = request.get("delivery_info")
            self.redelivered = bool(header.redelivered or (info and info.get("redelivered")))
            nesting, rejected = request.get("replaced_task_nesting"), rejections(request, header)
            self.identity = digest(f"{id} {header.send} {retries} {nesting or 0} {rejected}")

    def succeeds(self, owner: str, task_id: str) -> bool:
        """Whether this call stems from the hold of that owner, or from that call."""
        return owner in self.header.after or (
            bool(task_id) and task_id in (self.id, self.parent_id)
        )
