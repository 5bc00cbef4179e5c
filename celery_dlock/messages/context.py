"""A call's context: the custom headers, such as a tenant's, that tell it from an equal call."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from celery import Celery
from celery.app.task import Context

from celery_dlock.errors import ConfigurationError
from celery_dlock.keys import Headers, Unstable, canonical, digest
from celery_dlock.leases.events import logger

CallContext = Mapping[str, str]
"""A digest of each header that counts, so that no value reaches the store."""

MAX_NAMED_BYTES = 500
ALL_HEADERS = "*"
ANY_CONTEXT = {ALL_HEADERS: "any"}
"""Matches every context. It is that of an inline call without headers, and of a test's holder."""

DISPATCH_FIELD = "dlock_orders"
"""Where a request carries its dispatch context. Format 1 may leave it in a republished message."""
_CELERYS_OWN = {
    *vars(Context),
    *("task", "meth", "argsrepr", "kwargsrepr", "compression", "redelivered"),
    *("time_limit", "soft_time_limit", "dlock", DISPATCH_FIELD),
}
# Celery's `lang` names the sender's programming language, but an app may put a locale there.
_SENDERS_LANGUAGES = ("py", "js", "go", "rust", "java", "php", "c")
_BROKERS_OWN = re.compile(
    r"x-((first-|last-)?death.*|delivery-count|acquired-count|delay|received-from|shovelled.*)"
)
# In lower case, and with dashes for underscores.
_NOT_CONTEXT = re.compile(
    # Brokers and schedulers.
    rf"{_BROKERS_OWN.pattern}|celery-beat-task|periodic-task-name|redbeat.*|-all-tenants-only"
    # Tracing.
    r"|traceparent|tracestate|baggage|b3|uber-trace-id|uberctx-.*|ot-(tracer|baggage)-.*|sw8.*"
    r"|x-(b3-.*|datadog-.*|instana-.*|amzn-trace-id|cloud-trace-context|honeycomb-trace)"
    r"|sentry-.*|newrelic.*|elasticapm|elastic-apm-traceparent|scout-task-start"
    # Logging.
    r"|--django-structlog--|(x-)?(correlation|request)-id|celery-parent-id"
)
_NAMES_A_TIME = re.compile(r"(?i)(time|stamp|(\b|_)(at|ts))([-_]?[mun]?s)?$")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.,]*(Z|[+-][\d:]+)?")
# Seconds, or their thousandths down to nanoseconds, from 2017 to 2065.
_EPOCH_TIME = re.compile(r"(1[5-9]|2\d)\d{8}(\d{3}){0,3}(\.\d+)?")
_warned: set[str] = set()


def custom_headers(request: Headers) -> Headers:
    """Those of a request, or of a message's headers, that are not Celery's."""
    # Inline calls, message protocol 1 and Sentry keep headers one level down.
    if isinstance(nested := request.get("headers"), dict):
        request = {**nested, **request}
    names = set(request).difference(_CELERYS_OWN)
    if request.get("lang") in _SENDERS_LANGUAGES:
        names.remove("lang")
    return {n: request[n] for n in names if isinstance(n, str) and request[n] is not None}


def restore_custom_headers(headers: dict[str, Any], original: Headers) -> None:
    """Make those of a message that is published again what they were, and leave Celery's."""
    for name in headers.keys() - _CELERYS_OWN | {"headers"}:
        headers.pop(name, None)
    for name in original.keys() - (_CELERYS_OWN - {"headers"}):
        if not _BROKERS_OWN.fullmatch(str(name)):
            headers[name] = original[name]


def running_headers(app: Celery) -> Headers:
    """An inline call has no message, and belongs to the task that makes it."""
    return custom_headers(vars(task.request)) if (task := app.current_worker_task) else {}


class HeaderRules:
    """The settings `dlock_key_headers` and `dlock_ignore_headers`."""

    def __init__(self, in_key: Iterable[str], ignored: Iterable[str]) -> None:
        self.in_key, self._ignored = set(map(str.lower, in_key)), set(map(str.lower, ignored))
        if taken := sorted(self.in_key & _CELERYS_OWN):
            raise ConfigurationError(
                f"dlock_key_headers must be free of Celery's own headers, not {taken}."
            )
        if both := sorted(self.in_key & self._ignored):
            raise ConfigurationError(
                f"dlock_ignore_headers must be free of dlock_key_headers, not {both}."
            )

    def context_of(self, headers: Headers) -> CallContext:
        if not headers:
            return {}
        context = {
            n: _digest_of(headers[n]) for n in sorted(headers) if self._counts(n, headers[n])
        }
        if sum(len(name) + 16 for name in context) > MAX_NAMED_BYTES:
            return {ALL_HEADERS: _digest_of(context)}
        return context

    def _counts(self, name: str, value: Any) -> bool:
        if (lower := name.lower()) in self.in_key:
            return True
        is_ignored = lower in self._ignored or _NOT_CONTEXT.fullmatch(lower.replace("_", "-"))
        return not (is_ignored or _is_time(name, value))


def _is_time(name: str, value: Any) -> bool:
    if isinstance(value, datetime) or (isinstance(value, str) and _ISO_TIME.fullmatch(value)):
        return True
    # A whole number of that size may be an id, unless its name says otherwise.
    if isinstance(value, float) or (isinstance(value, int | str) and _NAMES_A_TIME.search(name)):
        return _EPOCH_TIME.fullmatch(str(value)) is not None
    return False


def _digest_of(value: Any) -> str:
    try:
        return digest(canonical(value))[:16]
    except Unstable:
        return digest(repr(value))[:16]


def differences(one: CallContext, other: CallContext) -> list[str]:
    """The names of the headers in which two contexts differ."""
    if ANY_CONTEXT in (one, other):
        return []
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))


def warn_once(task: str, names: Iterable[str]) -> None:
    if task not in _warned:
        _warned.add(task)
        logger.warning(
            "Calls of %s differ in the header %s, so none is dropped for another. Name it in "
            "dlock_key_headers to run such calls side by side, or in dlock_ignore_headers if "
            "they are duplicates all the same.",
            task,
            " and ".join(map(repr, names)),
        )
