"""A task's keys: its name and a digest of the arguments, or what its `lock_key` makes of them."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from inspect import Parameter
from string import Formatter
from typing import Any
from uuid import UUID

from kombu.utils.json import dumps, loads

from celery_dlock.errors import ConfigurationError
from celery_dlock.keys.forms import Unstable, as_received, canonical, digest
from celery_dlock.keys.parameters import SURPLUS, VARIADIC, Arguments, Parameters

Headers = Mapping[str, Any]
Derive = Callable[[Arguments, Headers], object]
HEADERS = "headers"
"""In a `lock_key`, the message's custom headers, unless the task has an argument of that name."""
MAX_KEY_BYTES = 200


def checked_key(key: object) -> str:
    """Keys of any length are welcome: a long one becomes its start and a digest."""
    if not isinstance(key, str) or not key:
        found = "empty text" if isinstance(key, str) else type(key).__name__
        raise ConfigurationError(f"A lock's key must be text that is not empty, not {found}.")
    if len(key) <= MAX_KEY_BYTES and key.isascii():
        return str.__str__(key)
    start = key[:MAX_KEY_BYTES].encode(errors="replace")[:MAX_KEY_BYTES].decode(errors="ignore")
    if start == key:
        return start
    return f"{start.encode()[: MAX_KEY_BYTES - 33].decode(errors='ignore')}~{digest(key)}"


class Keys:
    """All that can be worked out from a task's signature, worked out once."""

    def __init__(
        self,
        task: str,
        function: Callable[..., Any],
        lock_args: Sequence[str] | None,
        lock_key: str | Callable[..., Any] | None,
        as_json: bool,
        key_headers: Collection[str] = (),
    ) -> None:
        """`key_headers` are in lower case."""
        self._task, self._as_json, self._key_headers = task, as_json, key_headers
        self._parameters = parameters = Parameters(function, bool(lock_args or lock_key))
        self._default_forms = {}
        for name, default in parameters.defaults.items():
            with suppress(Unstable):
                self._default_forms[name] = canonical(default, as_json)

        parameters.require("lock_args", lock_args or ())
        self._chosen = None if lock_args is None else set(lock_args)
        left_out = set() if lock_args is None else set(parameters.names) - set(lock_args)
        self.is_shared = lock_key is not None or bool(left_out)
        """Unequal calls can have the same key."""
        self._derive: Derive = self._name_and_digest
        if isinstance(lock_key, str):
            self._derive = from_template(task, parameters, lock_key)
        elif lock_key is not None:
            self._derive = from_function(task, parameters, lock_key, as_json)

    def key(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], headers: Headers | None = None
    ) -> str:
        try:
            return checked_key(self._derive(self._parameters.bind(args, kwargs), headers or {}))
        except Unstable as error:
            raise ConfigurationError(
                f"{self._task} got an argument with no stable form ({error}), so it has no key. "
                "Give the task a lock_key that names what identifies the call."
            ) from None

    def fingerprint(self, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The same for calls whose arguments are all equal. Raises Unstable."""
        return self._text(self._parameters.bind(args, kwargs)) if self.is_shared else key

    def _text(self, arguments: Arguments) -> str:
        # Leaving defaults out keeps a key the same when the task gains a parameter.
        parts, defaults = [], self._parameters.defaults
        for name in sorted(arguments):
            if name not in defaults or arguments[name] is not defaults[name]:
                form = canonical(arguments[name], self._as_json)
                if form != self._default_forms.get(name):
                    parts.append(f"{canonical(name)}:{form}")
        return ",".join(parts)

    def _require_chosen(self, chosen: set[str], arguments: Arguments) -> None:
        """A decorator can hide the signature, and calls for different things would share a key."""
        parameters = self._parameters
        for name in chosen - arguments.keys() - parameters.defaults.keys():
            if name in parameters.named or (name not in parameters.names and SURPLUS in arguments):
                raise ConfigurationError(
                    f"lock_args of {self._task} names {name!r}, which this call does not give. "
                    "If a decorator changes the task's signature, pass it by keyword."
                )

    def _name_and_digest(self, arguments: Arguments, headers: Headers) -> str:
        if self.is_shared and (chosen := self._chosen) is not None:
            self._require_chosen(chosen, arguments)
            parameter_of = self._parameters.parameter_of
            arguments = {n: v for n, v in arguments.items() if chosen & {n, parameter_of(n)}}
        text = self._text(arguments)
        if self._key_headers:
            in_key = {
                n.lower(): headers[n] for n in sorted(headers) if n.lower() in self._key_headers
            }
            text += f";{canonical(in_key)}" if in_key else ""
        return f"{self._task}:{digest(text)}" if text else self._task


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
