"""Copies of a call's arguments that keep strides, offsets, alignment and aliasing. `clone` keeps none."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from veritune.tuner.declare.call import Arguments, Path, map_leaves

Storage = torch.UntypedStorage
_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bytes_of(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every op takes and in which a NaN equals itself."""
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(
        _INTS[min(tensor.itemsize // (1 + tensor.is_complex()), 8)]
    )


def view_of(storage: Storage, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The view that `like` is of its own storage, of another."""
    view = torch.empty(0, dtype=dtype or like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be written: each broadcast axis is cut to one element."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def storage_from(data: torch.Tensor, device: torch.device, misalignment: int) -> Storage:
    """A new storage of these bytes that starts so far past a 16-byte boundary."""
    buffer = torch.empty(misalignment + data.numel(), dtype=torch.uint8, device=device)
    buffer[misalignment:].copy_(data)
    storage = buffer.untyped_storage()
    return storage[misalignment:] if misalignment else storage


def map_tensors(arguments: Arguments, move: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    """The arguments with each tensor moved, and each array or generator copied: once, wherever it appears."""
    moved: dict[int, Any] = {}

    def leaf(_: Path, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return moved.setdefault(id(value), value.copy("K"))
        if isinstance(value, torch.Generator):
            return moved.setdefault(id(value), value.clone_state())
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in moved:
            is_plain = value.layout is torch.strided and not (value.is_conj() or value.is_neg())
            copy = move(value.detach()) if is_plain else value.detach().clone()
            moved[id(value)] = copy.requires_grad_(value.requires_grad)
        return moved[id(value)]

    return map_leaves(leaf, arguments)  # type: ignore[no-any-return]


def placement(value: object) -> tuple[object, ...] | None:
    """Which memory a tensor is, and how it is viewed. None for what is no dense tensor, or an empty one."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def copy_arguments(
    arguments: Arguments, floats: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Arguments:
    """Copies. `floats` makes a new flat tensor from the flat contents of each floating-point storage."""
    storages: dict[tuple[int, torch.dtype | None], tuple[Storage, torch.dtype | None]] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.untyped_storage()
        changes = floats is not None and (tensor.is_floating_point() or tensor.is_complex())
        key = storage_key(tensor), tensor.dtype if changes else None
        if key not in storages and floats is not None and changes:
            flat = floats(tensor.as_strided((source.nbytes() // tensor.itemsize,), (1,), 0))
            storages[key] = flat.untyped_storage(), flat.dtype
        elif key not in storages:
            storages[key] = storage_from(bytes_of(source), tensor.device, source.data_ptr() % 16), None
        storage, dtype = storages[key]
        return view_of(storage, tensor, dtype)

    return map_tensors(arguments, move)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = bits_of(one), bits_of(other)
    if one.numel() and one.is_contiguous() and other.is_contiguous() and one.nbytes % 8 == 0:
        offsets = (n for t in (one, other) for n in (t.data_ptr(), t.storage_offset() * t.itemsize))
        if not any(offset % 8 for offset in offsets):
            one, other = one.view(-1).view(torch.int64), other.view(-1).view(torch.int64)
    return torch.equal(one, other)
