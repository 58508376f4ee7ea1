"""Finding the author's own functions under decorators, in classes and in containers."""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from veritune.tuner import compilers
from veritune.tuner.declare.call import leaves
from veritune.tuner.scope import references, sources
from veritune.tuner.scope.references import is_platform


def snapshot_of(*functions: object) -> sources.Snapshot:
    """The files of these functions, and of the helpers and modules that they name, as they are now."""
    files = set()
    for function in (function for function in functions if isinstance(function, FunctionType)):
        named = [function.__globals__.get(name) for name in references.names(function.__code__, "LOAD")]
        for value in (function, *named):
            value = compilers.source_of(value)
            if isinstance(value, FunctionType) and not is_platform(value.__module__):
                files.add(value.__code__.co_filename)
            elif isinstance(value, ModuleType) and not is_platform(value.__name__):
                files |= {file for file in [attribute_of(value, "__file__")] if str(file).endswith(".py")}
    return {file: sources.read(file) for file in files}


def attribute_of(value: object, name: str) -> Any:
    try:
        return object.__getattribute__(value, name)  # Never a proxy's or a mock's __getattr__.
    except AttributeError:
        return None


def function_of(member: object) -> object:
    """What a static method, a property or the like stands for. Any other member of a class is itself."""
    return next(filter(None, (attribute_of(member, name) for name in ("__func__", "fget", "func"))), member)


def holds_tensors(value: object) -> bool:
    """Whether it is a tensor or an array, or has one now: as a part, as an attribute, or in its cache."""
    if attribute_of(value, "cache_info") is not None:
        value = gc.get_referents(value)
    elif isinstance(value, type):
        value = None if is_platform(value.__module__) else dict(vars(value))
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in leaves(value))


def _innermost(value: object) -> object:
    for _ in range(8):
        found = compilers.recognise(value)
        value = found.source if found else attribute_of(value, "__wrapped__") or value
    return value


def has_source(member: object, snapshot: sources.Snapshot | None) -> bool:
    function = _innermost(member)
    return (
        isinstance(function, FunctionType)
        and not is_platform(function.__globals__.get("__name__"))
        and sources.definition(function.__code__, snapshot) is not None
    )


def written_code_in(value: object, depth: int) -> Iterator[object]:
    """The functions and classes in a container that stand at the top level of a module."""
    if isinstance(value, list | tuple | dict):
        for part in list(value.values() if isinstance(value, dict) else value) if depth else ():
            yield from written_code_in(part, depth - 1)
    elif isinstance(inner := _innermost(value), FunctionType | type):
        is_authors = not is_platform(inner.__module__)
        yield from [value] if is_authors and "<locals>" not in inner.__qualname__ else ()
