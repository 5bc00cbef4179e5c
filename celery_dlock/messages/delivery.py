"""What a message tells of its call: where it comes from, and whether it may have been here."""

from collections.abc import Mapping
from typing import Any

from celery import Celery

from celery_dlock.config.options import checked_policy
from celery_dlock.keys import Headers, digest
from celery_dlock.leases.label import label_id
from celery_dlock.messages.context import custom_headers, running_headers
from celery_dlock.messages.header import NO_HEADER, Header, is_count, read_header, rejections


def has_dependents(canvas: Mapping[str, Any]) -> bool:
    """Whether a later link, a callback or a chord waits for the call."""
    return bool(canvas.get("chain") or canvas.get("callbacks") or canvas.get("chord"))


class Delivery:
    header = NO_HEADER
    custom_headers: Headers
    has_dependents = False
    parent_id = None
    identity = ""
    """What the copies of a message share."""
    redelivered = False
    has_tried = False
    """This worker or another has asked for the key before."""

    def __init__(self, id: str, retries: Any) -> None:
        self.id, self.retries = id, retries if is_count(retries) else 0

    @classmethod
    def of_message(cls, id: str, request: Mapping[str, Any]) -> "Delivery":
        self = cls(id, retries := request.get("retries") or 0)
        self.header = header = read_header(request)
        self.custom_headers = custom_headers(request)
        self.has_dependents = has_dependents(request)
        self.parent_id = request.get("parent_id")
        info = request.get("delivery_info")
        self.redelivered = bool(header.redelivered or (info and info.get("redelivered")))
        nesting, rejected = request.get("replaced_task_nesting"), rejections(request, header)
        self.identity = digest(f"{id} {header.send} {retries} {nesting or 0} {rejected}")
        return self

    @classmethod
    def of_local_call(cls, app: Celery, options: Mapping[str, Any]) -> "Delivery":
        """From the options of `apply()`. Such a call has no message, and so no copies."""
        self = cls(options.get("task_id", ""), options.get("retries"))
        self.custom_headers = running_headers(app)
        if headers := options.get("headers"):
            self.custom_headers = {**self.custom_headers, **custom_headers(headers)}
        if policy := options.get("on_contention"):
            self.header = Header(policy=checked_policy(policy))
        self.has_dependents = bool(options.get("link")) or has_dependents(options)
        return self

    def is_named(self, id_in_label: str) -> bool:
        return id_in_label == label_id(self.id)

    def succeeds(self, owner: str, id_in_label: str) -> bool:
        """Whether this call stems from the hold of that owner, or from that call."""
        lineage = [label_id(id) for id in (self.id, self.parent_id) if id]
        return owner in self.header.after or id_in_label in lineage
