"""The key under which a kernel caches a call. Equal keys imply the same scope, shape and conditions.

Every call computes one, so the function is generated for the kernel's own signature, and has no loop. It
covers only the kinds of condition that this kernel has. A call with a new key also gets a *form*, which is
the key less its sizes: equal forms imply the same scope and conditions.
"""

import enum
import functools
import itertools
import operator
import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from inspect import Parameter, Signature
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.storage.values import Shape
from veritune.tuner.declare.call import Arguments, parameters_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope import modes
from veritune.tuner.scope.arguments import Layout
from veritune.tuner.scope.overlaps import describe_overlaps, extent
from veritune.tuner.scope.probes import PLAIN_TENSORS, Probe, tensor_key
from veritune.tuner.scope.symbols import is_traced, never_trace
from veritune.tuner.scope.tensors import every_tensor

KeyFunction = Callable[..., Hashable]
FormFunction = Callable[..., tuple[Hashable, Arguments, Shape]]
_BY_VALUE = (int, str, torch.dtype, enum.Enum, BuiltinFunctionType, np.integer)
_FLAT = frozenset([*PLAIN_TENSORS, int, float, bool, str, type(None)])
_NEVER_OBJECTS = (*_BY_VALUE, torch.Tensor, float, type(None), torch.device, torch.SymInt, torch.SymFloat)
# The code for one argument, {0}. The common cases are inline: a call for each would double the cost.
# Names start with two underscores, so that they cannot clash with the kernel's parameters.
_IS_TENSOR = "((__kind := __type({0})) is __Tensor or __kind is __Parameter)"
_SIZES = "{0}.shape, {0}.is_contiguous() or {0}.stride()"
_LAYOUT = "{0}.is_contiguous() and {0}.numel() < 2**31 or __layout({0})"
_TENSOR = ", {0}.dtype, {2}{0}.device, ({1}{0}.data_ptr()) & 15, {0}.requires_grad and __is_grad_enabled()"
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


def no_key(*args: object, **kwargs: object) -> NoReturn:
    raise _NoKey


def key_function(
    declaration: Declaration, covered: KeyParts, *, every_number: bool, on_cpu: bool
) -> KeyFunction:
    """Makes a function that takes the kernel's arguments and returns their key, or raises if they have none.

    Unless `every_number`, the key leaves out numbers that the shape cannot depend on, like a learning rate.
    `on_cpu` makes it quicker for tensors on the CPU, and slower for others.
    """
    names, tensors = dict(_NAMES), sorted(covered.tensors)
    rest = _condition_parts(covered, names)
    if declaration.shape is not None and covered.objects:
        # A probe covers what the kernel reads of an object. What `shape` reads shows in its result.
        read = parameters_of(declaration.shape)
        if read is None or any(parameter.name in covered.objects for parameter in read):
            rest.append(f"(*{_sizes(declaration, names)}.items(),)")
    ignored = {n: "" if every_number else _ignored_types(declaration, n) for n in declaration.signature.names}
    key = _expression(declaration, covered, _SIZES, ignored, rest, on_cpu)
    if not declaration.written:
        return _compiled(declaration, [f"return {key}"], names)

    # The tensors' extents follow from the rest of the key, so they are worked out once for each, and a call
    # only compares addresses. A token then stands for that rest, so that it is not hashed twice.
    extents = Bounded[Hashable, tuple[Any, ...]]()

    def measure(key: Hashable, arguments: Arguments) -> tuple[Any, ...]:
        return extents.put(key, (object(), _is_nested(arguments), *[_extent(arguments[n]) for n in tensors]))

    names |= {"__extents": extents.get, "__measure": measure}
    arguments, sizes = _as_dict(declaration), "".join(f", __size_{name}" for name in tensors)
    lines = [
        "".join(f"__at_{name} = " for name in tensors) + "0",
        f"__key = {key}",
        f"__token, __nested{sizes} = __extents(__key) or __measure(__key, {arguments})",
        f"if __nested{_overlap_tests(declaration, tensors)}:",
        f" return __token, *__overlaps({arguments}).items()",
        "return __token",
    ]
    return _compiled(declaration, lines, names)


def form_function(declaration: Declaration, covered: KeyParts) -> FormFunction:
    """Like `key_function`, for a function that returns a call's form, its bound arguments and its sizes."""
    names, tensors = dict(_NAMES), sorted(covered.tensors)
    ignored = dict.fromkeys(declaration.signature.names, "__NUMBERS")
    form = _expression(declaration, covered, _LAYOUT, ignored, _condition_parts(covered, names))
    lines = [f"__arguments = {_as_dict(declaration)}", f"__form = {form}"]
    if declaration.written:
        lines[:0] = [f"__at_{name}, __size_{name} = 0, __extent({name})" for name in tensors]
        may_overlap = f"__is_nested(__arguments){_overlap_tests(declaration, tensors)}"
        lines.append(f"if {may_overlap}: __form = __form, *__overlaps(__arguments).items()")
    lines.append(f"return __form, __arguments, {_sizes(declaration, names)}")
    return _compiled(declaration, lines, names)


def holds_objects(value: object) -> bool:
    """Whether an argument is or holds an object or a function, whose key needs a probe."""
    if type(value) in (tuple, list, dict, torch.Size):
        return any(map(holds_objects, value.values() if isinstance(value, dict) else value))  # type: ignore[call-overload]
    return not isinstance(value, _NEVER_OBJECTS)


def _expression(
    declaration: Declaration,
    covered: KeyParts,
    geometry: str,
    ignored: dict[str, str],
    rest: list[str],
    on_cpu: bool = False,
) -> str:
    """The code for a key. `geometry` is what it holds of a tensor's sizes and strides."""
    nested, flat = list[str](), list[str]()
    for name in declaration.signature.names:
        address = f"__at_{name} := " if declaration.written else ""
        tensor = (geometry + _TENSOR).format(name, address, f"{name}.is_cpu or " * on_cpu)
        other = _OTHER.format(name, ignored[name] and f"__kind if __kind in {ignored[name]} else")
        nested.append(f"({tensor}) if {_IS_TENSOR.format(name)} else {other}")
        flat.append(tensor if name in covered.tensors else nested[-1])
    # While the parameters that have held tensors still do, the key is one flat tuple, which is quicker.
    is_usual = " and ".join(map(_IS_TENSOR.format, sorted(covered.tensors))) or "True"
    return f"({', '.join(flat + rest)},) if {is_usual} else (None, ({', '.join(nested + rest)},))"


def _compiled(declaration: Declaration, lines: list[str], names: dict[str, Any]) -> Callable[..., Any]:
    """A function with the kernel's parameters, their defaults, and this body."""
    parameters = declaration.signature.parameters
    bare = Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    names["__overlaps"] = functools.partial(describe_overlaps, written=declaration.written)
    exec("\n ".join([f"def key{bare}:", *lines]), names)  # Only parameters' names get in, and quoted strings.
    key, optional = names["key"], [p for p in parameters if p.default is not p.empty]
    key.__defaults__ = tuple(p.default for p in optional if p.kind is not Parameter.KEYWORD_ONLY)
    key.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is Parameter.KEYWORD_ONLY}
    return never_trace(key)  # type: ignore[no-any-return]


def _called(names: dict[str, Any], function: object, arguments: str = "") -> str:
    """The code for a call. The function is added to `names`."""
    names[name := f"__call{len(names)}"] = function
    return f"{name}({arguments})"


def _condition_parts(covered: KeyParts, names: dict[str, Any]) -> list[str]:
    """The code for all but the arguments themselves."""
    called = functools.partial(_called, names)
    # A config may decline in deterministic mode, and must run again when that mode ends.
    parts = ["__is_deterministic()"] if covered.modes is None else [_MODES, *map(called, covered.modes)]
    parts += [called(settings.raw_variable, repr(os.fsencode(name))) for name in sorted(covered.variables)]
    if covered.probes:
        probed = (called(probe, ", ".join(covered.objects)) for probe in covered.probes)
        parts.append(" or ".join([*probed, called(no_key)]))
    return parts


def _sizes(declaration: Declaration, names: dict[str, Any]) -> str:
    """The code for `Declaration.sizes_in`. Where it can, it calls `shape` directly."""
    read = None if declaration.shape is None else parameters_of(declaration.shape)
    if read is None or any(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in read):
        return _called(names, declaration.sizes_in, _as_dict(declaration))
    given = ", ".join(f"{p.name}={p.name}" for p in read if p.name in declaration.signature.names)
    return _called(names, declaration.shape, given)


def _overlap_tests(declaration: Declaration, tensors: list[str]) -> str:
    """The code, with an `or` before each test, for whether a tensor that is written may overlap another."""
    pairs = (pair for pair in itertools.combinations(tensors, 2) if declaration.written.intersection(pair))
    return "".join(f" or -__size_{b} < __at_{b} - __at_{a} < __size_{a}" for a, b in pairs)


def _is_nested(arguments: Arguments) -> bool:
    """Whether a call has a tensor inside another argument, or one of a subclass."""
    return not _FLAT.issuperset(map(type, arguments.values())) and not all(
        len(path) == 1 and type(each) in PLAIN_TENSORS for path, each in every_tensor(arguments)
    )


def _layout(tensor: torch.Tensor) -> Hashable:
    """A tensor's layout. While it is far from large, the size of its outermost axis matters only up to 2."""
    sizes, strides = tensor.shape, tensor.stride()
    if strides[0] < max(strides) or tensor.numel() + sum(map(operator.mul, sizes, strides)) >= 2**31:
        return Layout.of(tensor)
    key = min(sizes[0], 2), sizes[1:], strides
    # A form holds the alignment apart.
    return _layouts.get(key) or _layouts.put(key, replace(Layout.of(tensor), aligned=True))


def _extent(value: Any) -> int:
    return value.nbytes if type(value) in PLAIN_TENSORS and value.is_contiguous() else extent(value)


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


_layouts = Bounded[Hashable, Hashable](1024)
_object_types = Bounded[type, type](1024)  # Knowing them saves an object all the other tests.
_NAMES: dict[str, Any] = {
    "__type": type,
    "__bool": bool,
    "__part": _part,
    "__layout": _layout,
    "__extent": _extent,
    "__is_nested": _is_nested,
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
