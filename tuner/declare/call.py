"""The arguments of one call, and walking the containers that they and results come in."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch


class Call:
    """The arguments of one call to a kernel, for when some are given by keyword: `Call(x, k=8)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


Path = tuple[Any, ...]
_WHOLE = (torch.Tensor, type, ModuleType)


def children(value: object) -> Mapping[Any, Any] | None:
    """The parts of a tuple, list, dict or dataclass, or another object's own tensors; else None."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, _WHOLE) or not hasattr(value, "__dict__"):
        return None
    return {name: part for name, part in vars(value).items() if _is_tensors(part)} or None


def _is_tensors(value: object) -> bool:
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    )
    return any(isinstance(part, torch.Tensor) for part in parts)


def leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = children(value)
    if parts is None:
        yield path, value
    else:
        for key, part in parts.items():
            yield from leaves(part, (*path, key))


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors among the leaves of `value`, in order."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(change: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """`value` in new containers of the same types, with each leaf changed."""
    parts = children(value)
    if parts is None:
        return change(path, value)
    changed = {key: map_leaves(change, part, (*path, key)) for key, part in parts.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(list(changed.values()))
    if isinstance(value, Mapping):
        return _like(value, changed)
    other = copy.copy(value)
    for name, part in changed.items():
        object.__setattr__(other, name, part)
    return other


def _like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """A subclass of dict keeps its type if it can, as one whose items are also its attributes must."""
    if isinstance(model, dict) and type(model) is not dict:
        with contextlib.suppress(Exception):
            other = copy.copy(model)
            if getattr(model, "__dict__", None) is model:
                other.__dict__ = other
            for key, item in items.items():
                other[key] = item
            return other
    return items


def label(path: Path) -> str:
    """`xs[0]` for the path ("xs", 0)."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
