"""Options and settings as people write them, made exact or refused with the cause."""

import math
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from celery_dlock.errors import ConfigurationError

MAX_SECONDS = 10 * 365 * 86400
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "", "none"), False
)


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


def count(name: str, value: object) -> int:
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal() or not 1 <= int(text) <= 1_000_000:
        raise refuse(name, "a whole number from 1 to 1,000,000", value)
    return int(text)


def flag(name: str, value: object) -> bool:
    if (result := _FLAGS.get(str(value).strip().lower())) is None:
        raise refuse(name, "True or False", value)
    return result


def names(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(n, str) for n in value):
        return list(value)
    raise refuse(name, "a list of names", value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    text = value.strip().lower() if isinstance(value, str) else ""
    if text not in choices:
        raise refuse(name, "one of " + ", ".join(map(repr, choices)), value)
    return text


def urls(value: object) -> str:
    """Several are written with semicolons between them, or as a list."""
    return (";".join(value) if isinstance(value, list | tuple) else str(value or "")).strip()
