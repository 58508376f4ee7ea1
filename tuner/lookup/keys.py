"""Cheap keys that are equal only for calls of one scope and shape, by a function made for each signature."""

import enum
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from types import BuiltinFunctionType
from typing import Any

import torch

from veritune.tuner.declare.call import parameters_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.symbols import is_traced

KeyFunction = Callable[..., Hashable]
_BY_VALUE = (int, str, torch.dtype, enum.Enum, BuiltinFunctionType)
# Inline, as a call for each argument would cost as much again. Names start with __ to avoid the kernel's.
_PART = (
    "({0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() & 15)"
    " if (__kind := __type({0})) is __Tensor or __kind is __Parameter else {1}"
    " {0} if __kind in __ALONE else (__kind, {0}) if __kind is __bool else __part({0})"
)


class NoKey(Exception):
    """An argument has nothing cheap that stands for it."""


def key_function(declaration: Declaration, *, every_number: bool) -> KeyFunction:
    """It takes the kernel's arguments, and raises if there is no key.

    Unless `every_number`, it leaves out those that the shape cannot depend on, such as a learning rate.
    """
    parameters = declaration.signature.parameters
    # A config may decline in deterministic mode, and must come back when that ends.
    parts = ["__is_deterministic()"]
    for name in (parameter.name for parameter in parameters):
        unread = "" if every_number else _unread_numbers(declaration, name)
        parts.append(_PART.format(name, unread and f"__kind if __kind in {unread} else"))
    bare = Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    names: dict[str, Any] = dict(_NAMES)
    exec(f"def key{bare}: return ({', '.join(parts)},)", names)  # Only the names of parameters get in.
    key, optional = names["key"], [p for p in parameters if p.default is not p.empty]
    key.__defaults__ = tuple(p.default for p in optional if p.kind is not Parameter.KEYWORD_ONLY)
    key.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is Parameter.KEYWORD_ONLY}
    return key  # type: ignore[no-any-return]


def _unread_numbers(declaration: Declaration, name: str) -> str:
    if declaration.shape is None:
        return "__FLOATS"
    read = parameters_of(declaration.shape)
    return "" if read is None or any(parameter.name == name for parameter in read) else "__NUMBERS"


def _part(value: Any) -> object:
    """With its type, since 1, 1.0 and True are equal."""
    kind = type(value)
    if kind is tuple or kind is list or isinstance(value, tuple | list):
        return kind, *map(_part, value)
    if value is None or isinstance(value, _BY_VALUE):
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()  # NaN equals nothing, and -0.0 equals 0.0.
    if isinstance(value, torch.Tensor) and not is_traced(value):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
    if kind is dict:
        return kind, *map(_part, value), *map(_part, value.values())
    if kind is torch.device:
        return value, torch.cuda.current_device() if value.type == "cuda" and value.index is None else None
    raise NoKey


_NAMES = {
    "__type": type,
    "__bool": bool,
    "__part": _part,
    "__Tensor": torch.Tensor,
    "__Parameter": torch.nn.Parameter,
    "__ALONE": frozenset([int, str, type(None)]),
    "__NUMBERS": (int, float),
    "__FLOATS": (float,),
    "__is_deterministic": torch._C._get_deterministic_algorithms,
}
