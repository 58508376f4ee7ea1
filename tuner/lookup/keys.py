"""The key under which a kernel caches a call. Equal keys imply the same scope and shape.

Every call computes one, so the function is generated for the kernel's own signature, and has no loop.
"""

import enum
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from types import BuiltinFunctionType
from typing import Any

import torch

from veritune.tuner.declare.call import parameters_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.symbols import is_traced
from veritune.tuner.scope.tensors import inner_tensors

KeyFunction = Callable[..., Hashable]
_BY_VALUE = (int, str, torch.dtype, enum.Enum, BuiltinFunctionType)
# The code for one argument, {0}. The common cases are inline: a call for each would double the cost.
# Names start with two underscores, so that they cannot clash with the kernel's parameters.
_PART = (
    "({0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() & 15,"
    " {0}.requires_grad and __is_grad_enabled())"
    " if (__kind := __type({0})) is __Tensor or __kind is __Parameter else {1}"
    " {0} if __kind in __OWN_KEYS else (__kind, {0}) if __kind is __bool else __part({0})"
)


class _NoKey(Exception):
    """An argument has no cheap key, so its call is planned each time."""


def key_function(declaration: Declaration, *, every_number: bool) -> KeyFunction:
    """Makes a function that takes the kernel's arguments and returns their key, or raises if they have none.

    Unless `every_number`, the key leaves out numbers that the shape cannot depend on, like a learning rate.
    """
    parameters = declaration.signature.parameters
    # A config may decline in deterministic mode, and must run again when that mode ends.
    parts = ["__is_deterministic()"]
    for name in (parameter.name for parameter in parameters):
        ignored = "" if every_number else _ignored_types(declaration, name)
        parts.append(_PART.format(name, ignored and f"__kind if __kind in {ignored} else"))
    bare = Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    names: dict[str, Any] = dict(_NAMES)
    exec(f"def key{bare}: return ({', '.join(parts)},)", names)  # Only the names of parameters get in.
    key, optional = names["key"], [p for p in parameters if p.default is not p.empty]
    key.__defaults__ = tuple(p.default for p in optional if p.kind is not Parameter.KEYWORD_ONLY)
    key.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is Parameter.KEYWORD_ONLY}
    return key  # type: ignore[no-any-return]


def _ignored_types(declaration: Declaration, name: str) -> str:
    """The name, in `_NAMES`, of the types whose values this parameter's key leaves out. Empty for none."""
    if declaration.shape is None:
        return "__FLOATS"
    read = parameters_of(declaration.shape)
    return "" if read is None or any(parameter.name == name for parameter in read) else "__NUMBERS"


def _part(value: Any) -> object:
    """The key of any argument. It holds the type too, since 1, 1.0 and True are equal."""
    kind = type(value)
    if kind is tuple or kind is list or isinstance(value, tuple | list):
        return kind, *map(_part, value)
    if value is None or isinstance(value, _BY_VALUE):
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()  # NaN equals nothing, and -0.0 equals 0.0.
    if isinstance(value, torch.Tensor) and not is_traced(value):
        layout = value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        return kind, layout, needs_gradient, *map(_part, inner_tensors(value).values())
    if kind is dict:
        return kind, *map(_part, value), *map(_part, value.values())
    if kind is torch.device:
        return value, torch.cuda.current_device() if value.type == "cuda" and value.index is None else None
    raise _NoKey


_NAMES = {
    "__type": type,
    "__bool": bool,
    "__part": _part,
    "__Tensor": torch.Tensor,
    "__Parameter": torch.nn.Parameter,
    "__OWN_KEYS": frozenset([int, str, type(None)]),
    "__NUMBERS": (int, float),
    "__FLOATS": (float,),
    "__is_grad_enabled": torch.is_grad_enabled,
    "__is_deterministic": torch._C._get_deterministic_algorithms,
}
