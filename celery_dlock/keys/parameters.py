"""A task's parameters as its callers see them, and a call's arguments by their names.

`functools.wraps` shows the parameters of the inner function, also if the wrapper supplies the
first of them. Only the wrapper's source tells, so we read how it calls the function that it wraps.
"""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from types import FunctionType
from typing import Any, get_args, get_type_hints

from celery_dlock.compat.tasks import validates_models
from celery_dlock.errors import ConfigurationError

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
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


def parameters_for_callers(function: Callable[..., Any]) -> list[Parameter]:
    """As `inspect.signature` has them, unless a wrapper is seen to move its arguments."""
    if inspect.ismethod(function):
        parameters = parameters_for_callers(function.__func__)
        return parameters[1:] if parameters and parameters[0].kind in POSITIONAL else parameters
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None or hasattr(function, "__signature__"):
        return list(inspect.signature(function).parameters.values())
    inner = parameters_for_callers(wrapped)
    if not inspect.isfunction(function) or not (names := _names_for(wrapped, function)):
        return inner
    if not (definition := _definition(function)):
        return inner
    own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    readings = [
        _through(passed, call.keywords, own, inner)
        for call in ast.walk(definition)
        if isinstance(call, ast.Call) and ast.unparse(call.func) in names
        for passed in _positional_arguments(call, definition)
    ]
    if len({tuple(p.name for p in reading) for reading in readings}) > 1:
        return _by_keyword_only(inner)
    return readings[0] if readings else inner


def _names_for(wrapped: object, wrapper: FunctionType) -> list[str]:
    names = []
    for name, cell in zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True):
        with suppress(ValueError):
            if cell.cell_contents is wrapped:
                names.append(name)
    return names


def _definition(wrapper: FunctionType) -> ast.FunctionDef | None:
    with suppress(OSError, SyntaxError):
        source = inspect.getsource(wrapper.__code__)
        # Dedenting would fail at a comment or a line of text that starts further left.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == wrapper.__code__.co_name:
                return node
    return None


def _positional_arguments(call: ast.Call, wrapper: ast.FunctionDef) -> list[list[str]]:
    """Each list that the call may pass, as source text. Empty if there is no telling."""
    passed = _flattened(ast.Tuple(call.args))
    star = wrapper.args.vararg and wrapper.args.vararg.arg
    stored = (n for n in ast.walk(wrapper) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    if not any(name.id == star for name in stored):
        return [passed]
    for node in ast.walk(wrapper):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == star:
            longer = _flattened(node.value)
            if f"*{star}" in longer[1:]:
                # The assignment may be under a condition.
                return [passed, [*passed[:-1], *longer]]
    return []


def _flattened(sequence: ast.expr) -> list[str]:
    """`(a,) + args` and `(a, *args)` both become `["a", "*args"]`."""
    if isinstance(sequence, ast.BinOp) and isinstance(sequence.op, ast.Add):
        return _flattened(sequence.left) + _flattened(sequence.right)
    if not isinstance(sequence, ast.Tuple | ast.List):
        return [f"*{ast.unparse(sequence)}"]
    return [
        text
        for item in sequence.elts
        for text in (_flattened(item.value) if type(item) is ast.Starred else [ast.unparse(item)])
    ]


def _through(
    passed: list[str], keywords: list[ast.keyword], own: list[Parameter], inner: list[Parameter]
) -> list[Parameter]:
    """The parameters for callers of a wrapper that has `own`, and passes these to `inner`."""
    leading = [p for p in own if p.kind in POSITIONAL]
    slots = [p for p in inner if p.kind in POSITIONAL]
    star_at = next((i for i, text in enumerate(passed) if text[0] == "*"), len(passed))
    stars = [f"*{p.name}" for p in own if p.kind is Parameter.VAR_POSITIONAL]
    if passed[star_at : star_at + 1] != stars:
        return inner
    by_name = {p.name: p for p in slots}
    named = [(k.value, by_name[k.arg]) for k in keywords if k.arg in by_name]
    # An argument that is converted on its way, as in `account=load(id)`, stands for its result.
    lands = {n.id: p for value, p in named for n in ast.walk(value) if isinstance(n, ast.Name)}
    lands |= {ast.unparse(value): p for value, p in named}
    lands |= zip(passed[:star_at], slots, strict=False)
    in_place = all(lands.get(p.name, slot) is slot for p, slot in zip(leading, slots, strict=False))
    if in_place and (not stars or star_at == len(leading)):
        return inner
    first = [lands.get(p.name, p) for p in leading]
    used = {p.name for p in first + slots[:star_at]}
    return first + [p for p in inner if p.name not in used]


def _by_keyword_only(parameters: list[Parameter]) -> list[Parameter]:
    """A key that needs one of these then refuses a call that does not name it."""
    if not any(p.kind is Parameter.VAR_POSITIONAL for p in parameters):
        parameters = [Parameter("_positional", Parameter.VAR_POSITIONAL), *parameters]
    return [
        Parameter(p.name, Parameter.KEYWORD_ONLY) if p.kind in POSITIONAL else p for p in parameters
    ]
