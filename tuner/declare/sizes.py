"""The sizes by which a kernel can be tuned, as its `inputs` and its `shape` name them."""

from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats.shapes import DTYPE, DeclaredSizes
from veritune.tuner.declare.call import required_names
from veritune.tuner.declare.declaration import Declaration, Function

_KINDS = (bool, int, float, str)


def sizes_of(declaration: Declaration) -> DeclaredSizes:
    """The names, defaults and types of a kernel's sizes. Raises if it has no `inputs`."""
    if declaration.inputs is None:
        raise InputError(
            f"{declaration.name} declares no `inputs`, so it cannot be tuned by sizes. "
            "Give it real arguments."
        )
    taken, returned = declaration.size_parameters(), declaration.shape_names
    parameters = taken or []
    names = tuple(n for n in dict.fromkeys([*(p.name for p in parameters), *(returned or ())]) if n != DTYPE)
    return DeclaredSizes(
        declaration.name,
        None if taken is None and not returned else names,
        required=tuple(p.name for p in parameters if p.default is Parameter.empty),
        defaults={p.name: p.default for p in parameters if p.default is not Parameter.empty},
        kinds={p.name: kind for p in parameters if (kind := _kind(p))},
        bucketed=[name for name, rule in declaration.buckets.named.items() if rule != "exact"],
        is_closed=taken is not None,
    )


def sizes_among(arguments: Mapping[str, Any], inputs: Function) -> dict[str, int]:
    """The sizes that `inputs` needs and a call passes as ints, such as a length that its shape leaves out."""
    return {name: arguments[name] for name in required_names(inputs) if type(arguments.get(name)) is int}


def refuse_arguments(declaration: Declaration, given: Iterable[str]) -> None:
    """Raises if a given size is really an argument of the kernel, such as a flag, that `inputs` lacks."""
    if (sizes := sizes_of(declaration)).is_closed:
        for name in given:
            if name != DTYPE and name in declaration.signature.names and sizes.meaning(name) is None:
                raise InputError(
                    f'"{name}" is an argument of {declaration.name} that its `inputs` does not take. '
                    f'Give `inputs` a parameter "{name}", or tune the real calls with '
                    "`veritune tune --misses`."
                )


def _kind(parameter: Parameter) -> type | None:
    """A size's type, from its annotation, or from a default that is a float or a bool.

    An int default says nothing: `padding=0` may also take "same", and `p=0` may take 0.5.
    """
    for kind in _KINDS:
        if parameter.annotation is kind or parameter.annotation == kind.__name__:
            return kind
    default_tells = parameter.annotation is Parameter.empty and isinstance(parameter.default, bool | float)
    return type(parameter.default) if default_tells else None
