"""A task's parameters, and a call's arguments by their names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, get_args, get_type_hints

from celery_dlock.compat.tasks import validates_models
from celery_dlock.errors import ConfigurationError
from celery_dlock.keys.decorators import parameters_for_callers

Arguments = dict[str, Any]
SURPLUS = "*"
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    """Binds several times faster than `inspect.Signature`, and leaves wrong calls to the task."""

    def __init__(self, function: Callable[..., Any], is_chosen_from: bool) -> None:
        # A key of all the arguments excludes under any names, and must stay as it is.
        declared = inspect.signature(function).parameters.values()
        parameters = parameters_for_callers(function) if is_chosen_from else declared
        kinds = {p.name: p.kind for p in parameters}
        self.names = list(kinds)
        self.named = [name for name in kinds if kinds[name] not in VARIADIC]
        self.positional = [name for name in self.named if kinds[name] != Parameter.KEYWORD_ONLY]
        by_kind = {kind: name for name, kind in kinds.items()}
        self.var_positional, self.var_keyword = map(by_kind.get, VARIADIC)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.models = _models(function) if validates_models(function) else {}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        arguments = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            arguments[SURPLUS] = args[len(self.positional) :]
        for name, value in kwargs.items():
            arguments["**" + name if name in arguments or name[:1] == SURPLUS else name] = value
        return arguments

    def with_defaults(self, arguments: Arguments) -> Arguments:
        values = self.defaults | arguments
        if self.var_positional:
            values[self.var_positional] = tuple(values.pop(SURPLUS, ()))
        return values

    def in_order(self, values: Arguments) -> list[Any]:
        surplus = values[self.var_positional] if self.var_positional else ()
        return [*(values[name] for name in self.positional), *surplus]

    def parameter_of(self, argument: str) -> str | None:
        if argument == SURPLUS:
            return self.var_positional
        return argument if argument in self.named else self.var_keyword

    def require(self, option: str, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.names and not (self.var_keyword and name.isidentifier()):
                raise ConfigurationError(
                    f"{option} names {name!r}, but the task's arguments are "
                    f"{', '.join(self.names) or 'none'}."
                )


def _models(function: Callable[..., Any]) -> dict[str, Any]:
    """The pydantic model of each parameter that is annotated with one, optional or not."""
    hints = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    with suppress(NameError):
        hints = get_type_hints(function)
    return {
        name: model
        for name, hint in hints.items()
        for model in (get_args(hint) if type(None) in get_args(hint) else [hint])
        if hasattr(model, "model_validate")
    }
