"""What a message tells of its call: where it comes from, and whether it may have been here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from celery import Celery

from celery_dlock.keys import Headers, digest
from celery_dlock.leases.label import label_id
from celery_dlock.messages.context import custom_headers, running_headers
from celery_dlock.messages.header import Header, is_count, read_header, rejections


def has_dependents(canvas: Mapping[str, Any]) -> bool:
    """Whether a later link, a callback or a chord waits for the call."""
    return bool(canvas.get("chain") or canvas.get("callbacks") or canvas.get("chord"))


class Delivery(NamedTuple):
    id: str
    retries: int
    header: Header
    custom_headers: Headers
    has_dependents: bool
    identity: str = ""
    """What the copies of a message share. Empty for an inline call, which has no message."""
    parent_id: str | None = None
    has_eta: bool = False
    redelivered: bool = False
    has_tried: bool = False
    """It has been refused or has waited before, in this worker or another."""
    in_pool_queue: float = 0
    """The seconds between its dispatch and this attempt."""

    @classmethod
    def of_message(
        cls, id: str, request: Mapping[str, Any], has_tried: bool = False, in_pool_queue: float = 0
    ) -> "Delivery":
        header, retries = read_header(request), request.get("retries") or 0
        nesting, rejected = request.get("replaced_task_nesting"), rejections(request, header)
        info = request.get("delivery_info")
        return cls(
            id,
            retries if is_count(retries) else 0,
            header,
            custom_headers(request),
            has_dependents(request),
            digest(f"{id} {header.send} {retries} {nesting or 0} {rejected}"),
            request.get("parent_id"),
            bool(request.get("eta")),
            bool(header.redelivered or (info and info.get("redelivered"))),
            has_tried,
            in_pool_queue,
        )

    @classmethod
    def of_inline_call(cls, app: Celery, options: Mapping[str, Any]) -> "Delivery":
        """From the options of `apply()`."""
        headers = running_headers(app)
        if given := options.get("headers"):
            headers = {**headers, **custom_headers(given)}
        return cls(
            options.get("task_id", ""),
            options["retries"] if is_count(options.get("retries")) else 0,
            Header(policy=options.get("on_contention") or ""),
            headers,
            bool(options.get("link")) or has_dependents(options),
        )

    def is_successor_of(self, owner: str, id_in_label: str) -> bool:
        """Whether this call stems from the hold of that owner, or from that call."""
        lineage = [label_id(id) for id in (self.id, self.parent_id) if id]
        return owner in self.header.after or id_in_label in lineage
