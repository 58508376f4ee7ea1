"""A call's arguments: binding them to a kernel's parameters, and walking the containers they come in."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from types import ModuleType
from typing import Any

import torch

from veritune.tuner.declare.errors import DeclarationError

Path = tuple[Any, ...]  # The keys that lead to a value inside containers, such as ("xs", 0).
Arguments = dict[str, Any]  # Every argument of a call, by the name of its parameter.
_PartsOf = Callable[[object], Mapping[Any, Any] | None]
_NEVER_CONTAINERS = (torch.Tensor, type, ModuleType)
PLAIN_LEAVES = frozenset({torch.Tensor, int, float, bool, str, type(None)})  # Most arguments, known at once.
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Call:
    """The arguments of one call to a kernel, for when some go by keyword: `Call(x, k=8)`.

    Args:
        *args: The positional arguments.
        **kwargs: The keyword arguments.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


class Signature:
    """A kernel's parameters, without `config`."""

    def __init__(self, function: Callable[..., Any], kernel: str) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in parameters]
        if "config" not in names or parameters[names.index("config")].kind is Parameter.POSITIONAL_ONLY:
            raise DeclarationError(f'{kernel} has no parameter "config". Declare it as `(..., *, config)`.')
        if any(p.kind is not Parameter.KEYWORD_ONLY and p.kind is not Parameter.VAR_KEYWORD
               for p in parameters[names.index("config") + 1 :]):  # fmt: skip
            raise DeclarationError(f'{kernel} has positional parameters after "config". Move it to the end.')
        # Annotations are dropped, because they may not be picklable for a job's child.
        plain = [p.replace(annotation=Parameter.empty) for p in parameters if p.name != "config"]
        self._signature, self._kernel = inspect.Signature(plain), kernel
        self.parameters, self.names = plain, tuple(self._signature.parameters)
        self.is_variadic = any(parameter.kind in _VARIADIC for parameter in plain)

    def bind(self, call: Call) -> Arguments:
        """Every argument by name, defaults included, so that two spellings of a call are one."""
        try:
            bound = self._signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(f"{self._kernel}{self._signature}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def unbind(self, arguments: Arguments) -> Call:
        """The inverse of `bind`."""
        bound = inspect.BoundArguments(self._signature, arguments)
        return Call(*bound.args, **bound.kwargs)

    def prepare(
        self, function: Callable[..., Any], arguments: Arguments, *, by_name: bool = False
    ) -> Callable[[], Any]:
        """Binds the kernel's arguments to another of the author's functions, such as `shape` or `reference`.

        If it names only parameters of the kernel, or with `by_name`, it gets those. Otherwise it gets all the
        arguments, as the kernel does.
        """
        declared = declared_parameters(function)
        named = [p for p in declared or () if p.kind not in _VARIADIC]
        kinds = {parameter.kind for parameter in declared or ()}
        is_by_name = by_name or all(parameter.name in self.names for parameter in named)
        if declared is not None and Parameter.VAR_POSITIONAL not in kinds and is_by_name:
            call = _by_name(named, arguments)
            if Parameter.VAR_KEYWORD in kinds:
                taken = {parameter.name for parameter in named}
                for name, value in arguments.items():
                    is_keywords = self._signature.parameters[name].kind is Parameter.VAR_KEYWORD
                    call.kwargs |= {} if name in taken else value if is_keywords else {name: value}
        else:
            # Trailing defaults are left out: `reference=torch.sum` does not take the kernel's own options.
            given = dict(arguments)
            for name, parameter in reversed([*self._signature.parameters.items()]):
                if given[name] is not parameter.default or len(given) <= len(named):
                    break
                del given[name]
            call = self.unbind(given)
        return functools.partial(function, *call.args, **call.kwargs)


def declared_parameters(function: Callable[..., Any]) -> list[Parameter] | None:
    """A function's parameters. None if it has no signature, like torch's built-in functions."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """Like `declared_parameters`, but also None for a function that takes `*args` or `**kwargs`."""
    parameters = declared_parameters(function)
    return None if any(parameter.kind in _VARIADIC for parameter in parameters or ()) else parameters


def required_names(function: Callable[..., Any] | None) -> list[str]:
    """The names of those of `parameters_of` a function that have no default."""
    parameters = parameters_of(function) if function else None
    return [parameter.name for parameter in parameters or () if parameter.default is Parameter.empty]


def call_by_name(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Calls a function with those of the arguments that it names, or with all if it takes any keyword."""
    parameters = parameters_of(function)
    call = Call(**arguments) if parameters is None else _by_name(parameters, arguments)
    return function(*call.args, **call.kwargs)


def _by_name(parameters: list[Parameter], arguments: Arguments) -> Call:
    given = [parameter for parameter in parameters if parameter.name in arguments]
    return Call(
        *(arguments[p.name] for p in given if p.kind is Parameter.POSITIONAL_ONLY),
        **{p.name: arguments[p.name] for p in given if p.kind is not Parameter.POSITIONAL_ONLY},
    )


def leaves(value: object, path: Path = (), parts_of: _PartsOf | None = None) -> Iterator[tuple[Path, Any]]:
    """Each value inside nested containers, with its path. `parts_of` takes the place of `children`."""
    parts = (parts_of or children)(value)
    if parts is None:
        yield path, value
    else:
        for key, part in parts.items():
            yield from leaves(part, (*path, key), parts_of)


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors among the leaves of `value`, in order."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(
    change: Callable[[Path, Any], Any], value: Any, path: Path = (), parts_of: _PartsOf | None = None
) -> Any:
    """`value` in new containers of the same types, with each leaf changed."""
    parts = (parts_of or children)(value)
    if parts is None:
        return change(path, value)
    changed = {key: map_leaves(change, part, (*path, key), parts_of) for key, part in parts.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(list(changed.values()))
    if isinstance(value, Mapping):
        return _rebuilt_mapping(value, changed)
    other = copy.copy(value)
    for name, part in changed.items():
        object.__setattr__(other, name, part)
    return other


def label(path: Path) -> str:
    """`xs[0]` for the path ("xs", 0)."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def children(value: object) -> Mapping[Any, Any] | None:
    """The parts of a tuple, list, dict or dataclass, or another object's own tensors; else None."""
    if type(value) in PLAIN_LEAVES:
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, _NEVER_CONTAINERS) or not hasattr(value, "__dict__"):
        return None
    return {name: part for name, part in vars(value).items() if _has_tensors(part)} or None


def _has_tensors(value: object) -> bool:
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return any(isinstance(part, torch.Tensor) for part in parts)
    return isinstance(value, torch.Tensor)


def _rebuilt_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """A subclass of dict keeps its type if it can, because a kernel may read its items as attributes."""
    if isinstance(original, dict) and type(original) is not dict:
        with contextlib.suppress(Exception):
            other = copy.copy(original)
            if getattr(original, "__dict__", None) is original:
                other.__dict__ = other
            for key, item in items.items():
                other[key] = item
            return other
    return items
