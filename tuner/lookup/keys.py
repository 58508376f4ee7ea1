"""The key under which a kernel caches a call. Equal keys imply the same scope, shape and conditions.

Every call computes one, so the function is generated for the kernel's own signature, and has no loop. It
covers only the kinds of condition that this kernel has.
"""

import enum
import functools
import itertools
import os
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.tuner.declare.call import parameters_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope import modes
from veritune.tuner.scope.overlaps import describe_overlaps, extent
from veritune.tuner.scope.probes import PLAIN_TENSORS, Probe, tensor_key
from veritune.tuner.scope.symbols import is_traced
from veritune.tuner.scope.tensors import every_tensor

KeyFunction = Callable[..., Hashable]
_BY_VALUE = (int, str, torch.dtype, enum.Enum, BuiltinFunctionType, np.integer)
_NEVER_OBJECTS = (*_BY_VALUE, torch.Tensor, float, type(None), torch.device, torch.SymInt, torch.SymFloat)
# The code for one argument, {0}. The common cases are inline: a call for each would double the cost.
# Names start with two underscores, so that they cannot clash with the kernel's parameters.
_IS_TENSOR = "((__kind := __type({0})) is __Tensor or __kind is __Parameter)"
_TENSOR = (
    "{0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.dtype, {0}.device, ({1}{0}.data_ptr()) & 15,"
    " {0}.requires_grad and __is_grad_enabled()"
)
_OTHER = "{1} {0} if __kind in __OWN_KEYS else (__kind, {0}) if __kind is __bool else __part({0})"
_MODES = "__mode[1] if (__mode := __latest[0])[0]() else __renewed_key()"


class KeyParts(NamedTuple):
    """What a kernel's keys must cover beyond its arguments themselves, as far as its calls have shown.

    Attributes:
        objects: The parameters that have held objects. `probes` take these.
        tensors: Those that have held tensors.
        probes: Those of the kernel's readings.
        modes: The getters of `ModeUse`. None if torch's modes cannot reach the kernel.
        variables: The environment variables that entries name.
    """

    objects: tuple[str, ...] = ()
    tensors: frozenset[str] = frozenset()
    probes: tuple[Probe, ...] = ()
    modes: tuple[Callable[[], str], ...] | None = None
    variables: frozenset[str] = frozenset()


class _NoKey(Exception):
    """A call has no cheap key, so it is planned each time."""


def no_key(*args: object, **kwargs: object) -> Hashable:
    raise _NoKey


def key_function(declaration: Declaration, covered: KeyParts, *, every_number: bool) -> KeyFunction:
    """Makes a function that takes the kernel's arguments and returns their key, or raises if they have none.

    Unless `every_number`, the key leaves out numbers that the shape cannot depend on, like a learning rate.
    """
    parameters, names = declaration.signature.parameters, dict(_NAMES)
    nested, flat = list[str](), list[str]()
    for name in declaration.signature.names:
        ignored = "" if every_number else _ignored_types(declaration, name)
        tensor = _TENSOR.format(name, f"__at_{name} := " if declaration.written else "")
        other = _OTHER.format(name, ignored and f"__kind if __kind in {ignored} else")
        nested.append(f"({tensor}) if {_IS_TENSOR.format(name)} else {other}")
        flat.append(tensor if name in covered.tensors else nested[-1])
    # While the parameters that have held tensors still do, the key is one flat tuple, which is quicker.
    rest = ", ".join(_condition_parts(declaration, covered, names))
    is_usual = " and ".join(map(_IS_TENSOR.format, sorted(covered.tensors))) or "True"
    code = f"({', '.join([*flat, rest])},) if {is_usual} else (None, ({', '.join([*nested, rest])},))"
    body = (
        _with_overlaps(declaration, sorted(covered.tensors), code, names)
        if declaration.written
        else f"return {code}"
    )
    bare = Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    exec(f"def key{bare}:\n {body}", names)  # Only the names of parameters get in, and quoted strings.
    key, optional = names["key"], [p for p in parameters if p.default is not p.empty]
    key.__defaults__ = tuple(p.default for p in optional if p.kind is not Parameter.KEYWORD_ONLY)
    key.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is Parameter.KEYWORD_ONLY}
    return key  # type: ignore[no-any-return]


def holds_objects(value: object) -> bool:
    """Whether an argument is or holds an object or a function, whose key needs a probe."""
    if type(value) in (tuple, list, dict, torch.Size):
        return any(map(holds_objects, value.values() if isinstance(value, dict) else value))  # type: ignore[call-overload]
    return not isinstance(value, _NEVER_OBJECTS)


def _condition_parts(declaration: Declaration, covered: KeyParts, names: dict[str, Any]) -> list[str]:
    """The code for all but the arguments themselves. What it refers to is added to `names`."""

    def called(function: object, arguments: str = "") -> str:
        names[name := f"__call{len(names)}"] = function
        return f"{name}({arguments})"

    # A config may decline in deterministic mode, and must run again when that mode ends.
    parts = ["__is_deterministic()"] if covered.modes is None else [_MODES, *map(called, covered.modes)]
    parts += [called(settings.raw_variable, repr(os.fsencode(name))) for name in sorted(covered.variables)]
    if covered.probes:
        probed = (called(probe, ", ".join(covered.objects)) for probe in covered.probes)
        parts.append(" or ".join([*probed, called(no_key)]))
    if declaration.shape is not None and covered.objects:
        # A probe covers what the kernel reads of an object. What `shape` reads shows in its result.
        read = parameters_of(declaration.shape)
        if read is None or any(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in read):
            parts.append(f"(*{called(declaration.sizes_in, _as_dict(declaration))}.items(),)")
        elif any(parameter.name in covered.objects for parameter in read):
            given = ", ".join(f"{p.name}={p.name}" for p in read if p.name in declaration.signature.names)
            parts.append(f"(*{called(declaration.shape, given)}.items(),)")
    return parts


def _with_overlaps(declaration: Declaration, tensors: list[str], key: str, names: dict[str, Any]) -> str:
    """The body of the key function of a kernel that writes to its arguments.

    The tensors' extents follow from the rest of the key, so they are worked out once for each, and a call
    only compares addresses. A token then stands for that rest, so that it is not hashed twice.
    """
    extents = Bounded[Hashable, tuple[Any, ...]]()

    def measure(key: Hashable, arguments: dict[str, Any]) -> tuple[Any, ...]:
        is_direct = all(
            len(path) == 1 and type(each) in PLAIN_TENSORS for path, each in every_tensor(arguments)
        )
        return extents.put(key, (object(), not is_direct, *(extent(arguments[name]) for name in tensors)))

    overlaps = functools.partial(describe_overlaps, written=declaration.written)
    names |= {"__extents": extents.get, "__measure": measure, "__overlaps": overlaps}
    pairs = (pair for pair in itertools.combinations(tensors, 2) if declaration.written.intersection(pair))
    tests = (f"-__size_{b} < __at_{b} - __at_{a} < __size_{a}" for a, b in pairs)
    arguments, sizes = _as_dict(declaration), "".join(f", __size_{name}" for name in tensors)
    return "\n ".join(
        [
            "".join(f"__at_{name} = " for name in tensors) + "0",
            f"__key = {key}",
            f"__token, __is_nested{sizes} = __extents(__key) or __measure(__key, {arguments})",
            f"if {' or '.join(['__is_nested', *tests])}: return __token, *__overlaps({arguments}).items()",
            "return __token",
        ]
    )


def _as_dict(declaration: Declaration) -> str:
    return f"{{{', '.join(f'{name!r}: {name}' for name in declaration.signature.names)}}}"


def _ignored_types(declaration: Declaration, name: str) -> str:
    """The name, in `_NAMES`, of the types whose values this parameter's key leaves out. Empty for none."""
    if declaration.shape is None:
        return "__FLOATS"
    read = parameters_of(declaration.shape)
    return "" if read is None or any(parameter.name == name for parameter in read) else "__NUMBERS"


def _part(value: Any) -> object:
    """The key of any argument. It holds the type too, since 1, 1.0 and True are equal."""
    kind = type(value)
    if kind in _object_types:
        return kind  # A probe has the rest.
    if kind is FunctionType:
        return kind, value.__name__
    if kind is tuple or kind is list or isinstance(value, tuple | list):
        return kind, *map(_part, value)
    if value is None or isinstance(value, _BY_VALUE):
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()  # NaN equals nothing, and -0.0 equals 0.0.
    if is_traced(value):
        raise _NoKey
    if isinstance(value, torch.Tensor):
        return tensor_key(value)
    if kind is dict:
        return kind, *map(_part, value), *map(_part, value.values())
    if kind is torch.device:
        return value, torch.cuda.current_device() if value.type == "cuda" and value.index is None else None
    return _object_types.put(kind, kind)


_object_types = Bounded[type, type](1024)  # Knowing them saves an object all the other tests.
_NAMES: dict[str, Any] = {
    "__type": type,
    "__bool": bool,
    "__part": _part,
    "__Tensor": torch.Tensor,
    "__Parameter": torch.nn.Parameter,
    "__OWN_KEYS": frozenset([int, str, type(None)]),
    "__NUMBERS": (int, float),
    "__FLOATS": (float,),
    "__is_deterministic": torch._C._get_deterministic_algorithms,
    "__is_grad_enabled": torch.is_grad_enabled,
    "__latest": modes.latest,
    "__renewed_key": modes.renewed_key,
}
