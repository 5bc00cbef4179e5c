"""The two forms of `lock_key`. Their own errors may quote an argument, so those are not shown."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from inspect import Parameter
from string import Formatter
from typing import Any
from uuid import UUID

from kombu.utils.json import dumps, loads

from celery_dlock.errors import ConfigurationError
from celery_dlock.keys.forms import as_received, canonical
from celery_dlock.keys.parameters import VARIADIC, Arguments, Parameters

Headers = Mapping[str, Any]
Derive = Callable[[Arguments, Headers], object]
HEADERS = "headers"
"""In a `lock_key`, the message's custom headers, unless the task has an argument of that name."""


class _StableFormatter(Formatter):
    """Formats a value as the worker will receive it, and never as an address in memory."""

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if type(value) not in (str, int) and not isinstance(value, date | time | Decimal | UUID):
            text = canonical(value)
            value = text if text[0] in "[{" else as_received(value)
        return super().convert_field(value, conversion)


def _as_in_the_body(parameters: Parameters, name: str, value: Any, as_json: bool) -> Any:
    """A sender and a direct call must see what a worker sees."""
    if type(value) in (str, int) or value is parameters.defaults.get(name):
        return value
    if model := parameters.models.get(name):
        return model.model_validate(value)
    if as_json:
        with suppress(TypeError, ValueError):
            return loads(dumps(value))
    return value


def from_template(task: str, parameters: Parameters, template: str) -> Derive:
    formatter = _StableFormatter()
    try:
        fields = [field for _, field, _, _ in formatter.parse(template) if field is not None]
    except ValueError as error:
        raise ConfigurationError(f"lock_key is not a format string: {error}.") from None
    roots = [re.split(r"[.\[]", field)[0] for field in fields]
    by_position = [root for root in roots if not root or root.isdecimal()]
    parameters.require("lock_key", [root for root in roots if root not in (*by_position, HEADERS)])
    last = max([by_position.count("") - 1, *(int(root or 0) for root in by_position)])
    if last >= len(parameters.positional) and not parameters.var_positional:
        raise ConfigurationError("lock_key names more positional arguments than the task has.")

    def derive(arguments: Arguments, headers: Headers) -> str:
        values = parameters.with_defaults(arguments)
        values.setdefault(HEADERS, headers)
        if (name := parameters.var_keyword) and name in roots:
            values[name] = {
                n: v for n, v in arguments.items() if parameters.parameter_of(n) == name
            }
        try:
            for name in parameters.models.keys() & values.keys():
                values[name] = _as_in_the_body(parameters, name, values[name], as_json=False)
            ordered = parameters.in_order(values) if by_position else ()
            return formatter.vformat(template, ordered, values)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ConfigurationError(
                f"The lock_key of {task}, {template!r}, does not fit the arguments or "
                f"headers of this call ({type(error).__name__})."
            ) from None

    return derive


def from_function(
    task: str, parameters: Parameters, function: Callable[..., Any], as_json: bool
) -> Derive:
    """Arguments go by name if the function names only those of the task, else by position."""
    try:
        own = inspect.signature(function).parameters.values()
    except ValueError:
        raise ConfigurationError("lock_key must be a function that names its arguments.") from None
    kinds = {p.kind for p in own}
    wanted = {p.name for p in own if p.kind not in VARIADIC}
    wants_headers = HEADERS in wanted and HEADERS not in parameters.names
    if wants_headers:
        wanted.remove(HEADERS)
    needed = {p.name for p in own if p.name in wanted and p.default is p.empty}
    by_position = bool(kinds & {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL})
    if not by_position and not needed <= set(parameters.named):
        by_position = bool(parameters.var_positional) or len(wanted) == len(parameters.positional)
        if not by_position:
            parameters.require("lock_key", sorted(needed))
    not_named = {parameters.var_positional, *(parameters.positional if by_position else ())}

    def derive(arguments: Arguments, headers: Headers) -> object:
        values = parameters.with_defaults(arguments)
        names = values.keys() if Parameter.VAR_KEYWORD in kinds else values.keys() & wanted
        try:
            for name in values if by_position else names:
                values[name] = _as_in_the_body(parameters, name, values[name], as_json)
            ordered = parameters.in_order(values) if by_position else ()
            named = {name: values[name] for name in names - not_named}
            if wants_headers:
                named[HEADERS] = values.get(HEADERS, headers)
            key = function(*ordered, **named)
        except Exception as error:
            raise ConfigurationError(
                f"The lock_key function of {task} raised {type(error).__name__}."
            ) from None
        return str(key) if type(key) in (int, UUID) else key

    return derive
