"""One text for all the ways of writing a value. Keys depend on it: it must never change."""

import hashlib
import json
import re
from json.encoder import encode_basestring_ascii as quoted
from types import TracebackType
from typing import Any

from celery.app.task import Context
from kombu.utils.json import JSONEncoder


class Unstable(Exception):
    """Carries the name of a type that has no stable form, and never the value."""


class _Encoder(JSONEncoder):
    def default(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return {"__type__": "set", "__value__": sorted(canonical(v, False) for v in value)}
        # Celery calls an errback directly, with these three.
        if isinstance(value, Context):
            return {"__type__": "request", "__value__": value.id}
        if isinstance(value, BaseException | TracebackType):
            return {"__type__": type(value).__name__, "__value__": str(getattr(value, "args", ""))}
        try:
            return super().default(value)  # type: ignore[no-untyped-call]
        except TypeError:
            if hasattr(value, "model_dump"):
                return value.model_dump(mode="json")
            raise Unstable(type(value).__name__) from None


_sorted = _Encoder(sort_keys=True, separators=(",", ":")).encode
_unsorted = _Encoder().encode
# What a dict's key looks like if it was a number, a boolean or None, which sort otherwise.
_may_have_been_no_text = re.compile(r'"(?:[-\d][^",]{0,400}|true|false|null|NaN|Infinity)":')


def canonical(value: Any, as_json: bool = True) -> str:
    """With `as_json`, a dict's keys count as the text that JSON would turn them into."""
    if type(value) is str:
        return quoted(value)
    if type(value) is int:
        return str(value)
    try:
        if not as_json:
            return _sorted(_with_typed_keys(value))
        try:
            text = _sorted(value)
            if not _may_have_been_no_text.search(text):
                return text
        except TypeError:
            pass
        return _sorted(as_received(value))
    except (TypeError, ValueError, RecursionError):
        raise Unstable(type(value).__name__) from None


def as_received(value: Any) -> Any:
    return json.loads(_unsorted(value))


def _with_typed_keys(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_typed_keys(item) for item in value]
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else "\0" + canonical(key, False): _with_typed_keys(item)
            for key, item in value.items()
        }
    return value


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
