"""A task's keys: its name and a digest of the arguments, or what its `lock_key` makes of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery_dlock.errors import ConfigurationError
from celery_dlock.keys.forms import Unstable, canonical, digest
from celery_dlock.keys.lock_key import Derive, Headers, from_function, from_template
from celery_dlock.keys.parameters import SURPLUS, Arguments, Parameters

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
