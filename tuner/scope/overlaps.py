"""Which of a call's tensors share memory with one that the kernel writes, as in `kernel(x, out=x)`.

A scope lists each such pair with the call's arguments, and with the distance between their first elements.
"""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from veritune.tuner.declare.call import Arguments, Path, label, leaves, map_leaves
from veritune.tuner.scope.symbols import hint, is_traced
from veritune.tuner.scope.tensors import every_tensor, inner_tensors

_OVERLAPS = " overlaps "
_DISTANCE = re.compile(r"at (-?\d{1,12}) bytes")


def describe_overlaps(arguments: Arguments, written: Collection[str]) -> dict[str, str]:
    """For example `{"out overlaps x": "at 0 bytes"}`. Tensors that are only read may overlap freely."""
    tensors = (
        [(path, tensor) for path, tensor in every_tensor(arguments) if extent(tensor)] if written else []
    )
    return {
        f"{label(path)}{_OVERLAPS}{label(earlier)}": f"at {distance} bytes"
        for (earlier, one), (path, other) in itertools.combinations(tensors, 2)
        if (path[0] in written or earlier[0] in written) and (distance := _distance(one, other)) is not None
    }


def is_overlap(name: str) -> bool:
    """Whether a name in a scope's `arguments` is that of a pair."""
    return _OVERLAPS in name


def extent(value: object) -> int:
    """The bytes from a tensor's first element to the end of its last. 0 for a wrapper or any other value."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return 0
    return 0 if inner_tensors(value) else _extent(_axes(value), value.itemsize)


def with_overlaps(arguments: Arguments, described: Mapping[str, str]) -> Arguments:
    """Moves tensors into shared memory, so that they overlap as a scope's `arguments` say.

    Where they overlap, the values are those of the earlier argument.
    """
    tensors = {label(path): leaf for path, leaf in leaves(arguments) if extent(leaf)}
    groups: dict[str, dict[str, int]] = {}  # For each tensor, where it and those that it overlaps start.
    for name, text in described.items():
        later, _, earlier = name.partition(_OVERLAPS)
        if {later, earlier} <= tensors.keys() and (match := _DISTANCE.fullmatch(text)):
            distance = int(match[1])
            if -extent(tensors[later]) < distance < extent(tensors[earlier]):
                group, other = (groups.get(each, {each: 0}) for each in (earlier, later))
                shift = group[earlier] + distance - other[later]
                group = {each: start + shift for each, start in other.items()} | group
                groups |= dict.fromkeys(group, group)
    moved: dict[str, torch.Tensor] = {}
    for name, group in groups.items():
        if name not in moved:
            moved |= _in_one_buffer({each: tensors[each] for each in tensors if each in group}, group)

    def leaf(path: Path, value: Any) -> Any:
        return moved.get(label(path), value)

    return map_leaves(leaf, arguments) if moved else arguments


def _in_one_buffer(tensors: dict[str, torch.Tensor], starts: dict[str, int]) -> dict[str, torch.Tensor]:
    name, first = next(iter(tensors.items()))
    # The first tensor keeps its alignment, and the others then have theirs.
    shift = -min(starts.values())
    shift += (first.data_ptr() - starts[name] - shift) % 16
    size = max(shift + starts[name] + extent(tensor) for name, tensor in tensors.items())
    memory = torch.zeros(size + -size % 16, dtype=torch.uint8, device=first.device)
    views = {}
    for name, tensor in reversed(tensors.items()):
        flat, length = memory.view(tensor.dtype), extent(tensor) // tensor.itemsize
        offset = (shift + starts[name]) // tensor.itemsize
        flat[offset : offset + length] = tensor.detach().as_strided((length,), (1,))
        views[name] = flat.as_strided(tensor.shape, tensor.stride(), offset).requires_grad_(
            tensor.requires_grad
        )
    return views


def _distance(one: torch.Tensor, other: torch.Tensor) -> int | None:
    """The bytes from the first element of `one` to that of `other`. None if they share no memory."""
    (memory, start), (other_memory, other_start) = _address(one), _address(other)
    distance = other_start - start
    if memory != other_memory or not -extent(other) < distance < extent(one):
        return None
    # Columns of one matrix, such as q and k of a fused projection, take turns in each row and never meet.
    both = (_axes(one), one.itemsize), (_axes(other), other.itemsize)
    for row in {stride for axes, _ in both for _, stride in axes if stride}:
        first, second = (_extent([axis for axis in axes if axis[1] % row], size) for axes, size in both)
        if first <= distance % row <= row - second:
            return None
    return distance


def _address(tensor: torch.Tensor) -> tuple[object, int]:
    """A memory, and a place in it. A fake or meta tensor has no address, but still knows its storage."""
    try:
        if is_traced(tensor) or tensor.is_meta:
            return tensor.untyped_storage()._cdata, hint(tensor.storage_offset()) * tensor.itemsize
        return tensor.device, tensor.data_ptr()
    except RuntimeError:  # Under vmap or grad, it has neither.
        return id(tensor), 0


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Each axis's size, and its stride in bytes."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(hint(size), hint(stride) * tensor.itemsize) for size, stride in pairs]


def _extent(axes: list[tuple[int, int]], itemsize: int) -> int:
    is_empty = any(size == 0 for size, _ in axes)
    return 0 if is_empty else itemsize + sum((size - 1) * stride for size, stride in axes)
