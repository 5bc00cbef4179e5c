"""From a call to its key. Old and new workers must agree on this: see docs/formats.md."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from inspect import Parameter
from string import Formatter
from typing import Any
from uuid import UUID

from celery_dlock.canonical import Unstable, as_received, canonical, digest
from celery_dlock.errors import ConfigurationError

MAX_KEY_BYTES = 200
Arguments = dict[str, Any]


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
    ) -> None:
        self._task, self._as_json = task, as_json
        parameters = inspect.signature(function).parameters.values()
        kinds = {p.name: p.kind for p in parameters}
        self._named = [n for n, kind in kinds.items() if kind not in _VARIADIC]
        self._positional = [n for n in self._named if kinds[n] != Parameter.KEYWORD_ONLY]
        self._rest, self._options = (
            next((n for n, kind in kinds.items() if kind == variadic), None)
            for variadic in _VARIADIC
        )
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._default_forms = {}
        for name, default in self._defaults.items():
            with suppress(Unstable):
                self._default_forms[name] = canonical(default, as_json)

        self._chosen = None if lock_args is None else self._known("lock_args", lock_args)
        left_out = set() if lock_args is None else set(kinds) - set(lock_args)
        self.is_shared = lock_key is not None or bool(left_out)
        """Unequal calls can have the same key."""
        self._derive: Callable[[Arguments], object] = self._name_and_digest
        if isinstance(lock_key, str):
            self._derive = self._formatted(lock_key)
        elif lock_key is not None:
            self._derive = self._computed(lock_key)

    def key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        try:
            return checked_key(self._derive(self._bind(args, kwargs)))
        except Unstable as error:
            raise ConfigurationError(
                f"{self._task} got an argument with no stable form ({error}), so it has no key. "
                "Give the task a lock_key that names what identifies the call."
            ) from None

    def fingerprint(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The same for calls whose arguments are all equal. Raises Unstable."""
        return self._text(self._bind(args, kwargs))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """The given arguments by name. Surplus positional ones go under `*`."""
        arguments = dict(zip(self._positional, args, strict=False))
        if len(args) > len(self._positional):
            arguments["*"] = args[len(self._positional) :]
        for name, value in kwargs.items():
            arguments["**" + name if name in arguments or name[:1] == "*" else name] = value
        return arguments

    def _text(self, arguments: Arguments) -> str:
        # Leaving defaults out keeps a key the same when the task gains a parameter.
        parts = []
        for name in sorted(arguments):
            value = arguments[name]
            if value is not self._defaults.get(name, arguments):
                form = canonical(value, self._as_json)
                if form != self._default_forms.get(name):
                    parts.append(f"{canonical(name)}:{form}")
        return ",".join(parts)

    def _name_and_digest(self, arguments: Arguments) -> str:
        if (chosen := self._chosen) is not None:
            arguments = {n: v for n, v in arguments.items() if self._is_chosen(n, chosen)}
        text = self._text(arguments)
        return f"{self._task}:{digest(text)}" if text else self._task

    def _is_chosen(self, name: str, chosen: Sequence[str]) -> bool:
        if name == "*":
            return self._rest in chosen
        return name in chosen or (name not in self._named and self._options in chosen)

    def _known(self, option: str, names: Sequence[str]) -> Sequence[str]:
        allowed = [*self._named, *filter(None, [self._rest, self._options])]
        for name in names:
            if name not in allowed and not (self._options and name.isidentifier()):
                raise ConfigurationError(
                    f"{option} names {name!r}, but the task's arguments are "
                    f"{', '.join(allowed) or 'none'}."
                )
        return names

    def _values(self, arguments: Arguments) -> Arguments:
        values = self._defaults | arguments
        if self._rest:
            values[self._rest] = tuple(values.pop("*", ()))
        return values

    def _formatted(self, template: str) -> Callable[[Arguments], str]:
        try:
            fields = [field for _, field, _, _ in _FORMATTER.parse(template) if field is not None]
        except ValueError as error:
            raise ConfigurationError(f"lock_key is not a format string: {error}.") from None
        roots = [re.split(r"[.\[]", field)[0] for field in fields]
        by_position = [root for root in roots if not root or root.isdecimal()]
        self._known("lock_key", [root for root in roots if root not in by_position])
        last = max([by_position.count("") - 1, *(int(root or 0) for root in by_position)])
        if last >= len(self._positional) and not self._rest:
            raise ConfigurationError("lock_key names more positional arguments than the task has.")

        def derive(arguments: Arguments) -> str:
            values = self._values(arguments)
            if self._options:
                values[self._options] = {n: v for n, v in arguments.items() if n not in self._named}
            try:
                ordered = self._ordered(values) if by_position else ()
                return _FORMATTER.vformat(template, ordered, values)
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                # The error's own message may quote an argument.
                raise ConfigurationError(
                    f"The lock_key of {self._task}, {template!r}, does not fit the arguments "
                    f"of this call ({type(error).__name__})."
                ) from None

        return derive

    def _ordered(self, values: Arguments) -> list[Any]:
        return [values[name] for name in self._positional] + list(values.get(self._rest or "", ()))

    def _computed(self, function: Callable[..., Any]) -> Callable[[Arguments], object]:
        """Arguments go by name if the function names only those of the task, else as given."""
        signature = inspect.signature(function)
        wanted = {n for n, p in signature.parameters.items() if p.kind not in _VARIADIC}
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        needed = {n for n in wanted if signature.parameters[n].default is Parameter.empty}
        by_position = bool(kinds & {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL})
        if not by_position and not needed <= set(self._named):
            by_position = bool(self._rest) or len(wanted) == len(self._positional)
            if not by_position:
                self._known("lock_key", sorted(needed))

        def derive(arguments: Arguments) -> object:
            values = self._values(arguments)
            try:
                ordered = self._ordered(values) if by_position else []
                taken = {self._rest, *(self._positional if by_position else ())}
                named = {n: v for n, v in values.items() if n not in taken}
                if Parameter.VAR_KEYWORD not in kinds:
                    named = {n: v for n, v in named.items() if n in wanted}
                key = function(*ordered, **named)
            except Exception as error:
                raise ConfigurationError(
                    f"The lock_key function of {self._task} raised {type(error).__name__}."
                ) from None
            return str(key) if type(key) in (int, UUID) else key

        return derive


_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _StableFormatter(Formatter):
    """Formats a value as the worker will receive it, and never as an address in memory."""

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if type(value) not in (str, int) and not isinstance(value, date | time | Decimal | UUID):
            text = canonical(value)
            value = text if text[0] in "[{" else as_received(value)
        return super().convert_field(value, conversion)


_FORMATTER = _StableFormatter()
