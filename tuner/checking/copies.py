"""Copies of a call's arguments that keep their strides, offsets, alignment and aliasing, unlike `clone`.

The helpers for viewing a tensor's raw memory, on which the copies are built, are here too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from veritune.tuner.declare.call import Arguments, Path, map_leaves

Storage = torch.UntypedStorage
_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_arguments(
    arguments: Arguments, convert_floats: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Arguments:
    """Copies each storage once, and gives every tensor the same view of the copy.

    If given, `convert_floats` makes the copy of each float storage, from its contents as a flat tensor.
    """
    storages: dict[tuple[int, torch.dtype | None], tuple[Storage, torch.dtype | None]] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.untyped_storage()
        convert = convert_floats if tensor.is_floating_point() or tensor.is_complex() else None
        key = storage_key(tensor), tensor.dtype if convert else None
        if key not in storages and convert:
            flat = convert(tensor.as_strided((source.nbytes() // tensor.itemsize,), (1,), 0))
            storages[key] = flat.untyped_storage(), flat.dtype
        elif key not in storages:
            storages[key] = storage_from(bytes_of(source), tensor.device, source.data_ptr() % 16), None
        storage, dtype = storages[key]
        return view_of(storage, tensor, dtype)

    return map_tensors(arguments, copy)


def map_tensors(arguments: Arguments, replace: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    """The arguments with `replace` applied to each dense tensor.

    Other tensors, NumPy arrays and generators are copied. An object that appears twice is still one object.
    """
    copies: dict[int, Any] = {}

    def leaf(_: Path, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return copies.setdefault(id(value), value.copy("K"))
        if isinstance(value, torch.Generator):
            return copies.setdefault(id(value), value.clone_state())
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            is_plain = value.layout is torch.strided and not (value.is_conj() or value.is_neg())
            copy = replace(value.detach()) if is_plain else value.detach().clone()
            copies[id(value)] = copy.requires_grad_(value.requires_grad)
        return copies[id(value)]

    return map_leaves(leaf, arguments)  # type: ignore[no-any-return]


def storage_from(data: torch.Tensor, device: torch.device, misalignment: int) -> Storage:
    """A new storage with these bytes, which starts `misalignment` bytes past a 16-byte boundary."""
    buffer = torch.empty(misalignment + data.numel(), dtype=torch.uint8, device=device)
    buffer[misalignment:].copy_(data)
    storage = buffer.untyped_storage()
    return storage[misalignment:] if misalignment else storage


def storage_key(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors which share a storage."""
    return int(tensor.untyped_storage()._cdata)


def placement(value: object) -> tuple[object, ...] | None:
    """A tensor's address, sizes, strides and dtype. None unless it is a dense tensor with elements."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None


def view_of(storage: Storage, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A view of `storage` with the offset, sizes and strides of `like`."""
    view = torch.empty(0, dtype=dtype or like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view with each broadcast axis cut to one element, so that it can be written to."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def bytes_of(storage: Storage) -> torch.Tensor:
    """A view of a whole storage as uint8."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a tensor as integers. Every op accepts those, and a NaN's bits equal themselves."""
    tensor = tensor.detach()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTS[min(real.itemsize, 8)])


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors have the same shape, dtype and bits."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = bits_of(one), bits_of(other)
    # Comparing eight bytes at a time is faster, where the layout allows it.
    if one.numel() and one.is_contiguous() and other.is_contiguous() and one.nbytes % 8 == 0:
        offsets = (n for t in (one, other) for n in (t.data_ptr(), t.storage_offset() * t.itemsize))
        if not any(offset % 8 for offset in offsets):
            one, other = one.view(-1).view(torch.int64), other.view(-1).view(torch.int64)
    return torch.equal(one, other)
