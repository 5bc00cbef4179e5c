"""Options and settings as people write them, made exact or refused with the cause.

A check takes the name of an option or setting and the value that was given for it.
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, get_type_hints

from celery_dlock.errors import ConfigurationError

Check = Callable[[str, Any], Any]

MAX_SECONDS = 10 * 365 * 86400
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "", "none"), False
)


def checks_of(declarations: type) -> dict[str, Check]:
    """For each attribute that is declared as `Annotated[type, check]`."""
    hints = get_type_hints(declarations, include_extras=True).items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def refuse(name: str, allowed: str, value: object) -> ConfigurationError:
    return ConfigurationError(f"{name} must be {allowed}, not {value!r}.")


def seconds(name: str, value: Any, least: float = 0) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not least <= number <= MAX_SECONDS:
        raise refuse(name, f"seconds or a timedelta, from {least:g} s to ten years", value)
    return number


def at_least(least: float) -> Check:
    return lambda name, value: seconds(name, value, least)


def seconds_or_off(name: str, value: Any) -> float:
    return seconds(name, value or 0)


def count(name: str, value: object) -> int:
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal() or not 1 <= int(text) <= 1_000_000:
        raise refuse(name, "a whole number from 1 to 1,000,000", value)
    return int(text)


def flag_or_key(name: str, value: object) -> bool | str:
    text = str(value).strip().lower()
    if text != "key" and text not in _FLAGS:
        raise refuse(name, "True, False or 'key'", value)
    return _FLAGS.get(text, "key")


def names(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(n, str) for n in value):
        return list(value)
    raise refuse(name, "a list of names", value)


def one_of(*choices: str) -> Check:
    def check(name: str, value: object) -> str:
        text = value.strip().lower() if isinstance(value, str) else ""
        if text not in choices:
            raise refuse(name, "one of " + ", ".join(map(repr, choices)), value)
        return text

    return check


def short_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > 100:
        raise refuse(name, "printable text of up to 100 characters", value)
    return value


def template_or_function(name: str, value: object) -> object:
    if callable(value) or (isinstance(value, str) and value):
        return value
    raise refuse(name, "a format string or a function", value)


def mapping(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        # The value is not shown, because it may have a password.
        raise ConfigurationError(f"{name} must be a dict, or a JSON object as text.")
    return dict(value)


def urls(name: str, value: object) -> str:
    """Several are written with semicolons between them, or as a list."""
    return (";".join(value) if isinstance(value, list | tuple) else str(value or "")).strip()
