"""Copies of a call's arguments that keep their strides, offsets, alignment and aliasing, unlike `clone`.

The helpers for viewing a tensor's raw memory, on which the copies are built, are here too.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from veritune.tuner.declare.call import Arguments, Path, label, leaves, map_leaves
from veritune.tuner.scope.tensors import children_and_modules, inner_tensors

Storage = torch.UntypedStorage
_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Floats that are only a format for storage. Torch has no arithmetic for them, and one step is a large change.
CODED_FLOATS = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)

_Tree = TypeVar("_Tree")


def is_float(tensor: torch.Tensor) -> bool:
    """Whether it holds floats, real or complex."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether arithmetic is done in a dtype, and rounds."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype not in CODED_FLOATS


def is_foreign_array(value: object) -> bool:
    """Whether a value is another library's array on a GPU, such as CuPy's."""
    return hasattr(type(value), "__cuda_array_interface__") and not isinstance(value, torch.Tensor)


def copy_arguments(
    arguments: Arguments, convert_floats: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Arguments:
    """Copies each storage once, and gives every tensor the same view of the copy.

    If given, `convert_floats` makes the copy of each float storage, from its contents as a flat tensor.
    """
    storages: dict[tuple[int, torch.dtype | None], tuple[Storage, torch.dtype | None]] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.untyped_storage()
        convert = convert_floats if is_inexact(tensor.dtype) else None
        key = storage_key(tensor), tensor.dtype if convert else None
        if key not in storages and convert:
            flat = convert(tensor.as_strided((source.nbytes() // tensor.itemsize,), (1,), 0))
            storages[key] = flat.untyped_storage(), flat.dtype
        elif key not in storages:
            storages[key] = storage_from(bytes_of(source), tensor.device, source.data_ptr() % 16), None
        storage, dtype = storages[key]
        return view_of(storage, tensor, dtype)

    return map_tensors(arguments, copy)


def map_tensors(
    tree: _Tree,
    replace: Callable[[torch.Tensor], torch.Tensor],
    requiring_grad: Collection[str] | None = None,
) -> _Tree:
    """`tree` with `replace` applied to each dense tensor, also inside subclasses and submodules.

    Other tensors, NumPy arrays and generators are copied. An object that appears twice is still one object.
    The new tensors require grad if their labels are in `requiring_grad`, or with None, if the old ones did.
    """
    copier = _LeafCopier(replace, requiring_grad)
    return map_leaves(copier, tree, (), children_and_modules)  # type: ignore[no-any-return]


@dataclass
class _LeafCopier:
    """Copies a leaf for `map_tensors`. A closure that called itself would hold the copies in a cycle."""

    replace: Callable[[torch.Tensor], torch.Tensor]
    requiring_grad: Collection[str] | None
    copies: dict[int, Any] = field(default_factory=dict)

    def __call__(self, path: Path, value: Any) -> Any:
        copies, wanted = self.copies, self.requiring_grad
        if isinstance(value, np.ndarray):
            return copies.setdefault(id(value), value.copy("K"))
        if isinstance(value, torch.Generator):
            return copies.setdefault(id(value), value.clone_state())
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            contents, wrap = unwrap(value)
            if isinstance(contents, dict):
                copy = wrap(map_leaves(self, contents, path))
            elif contents.layout is torch.strided and not (contents.is_conj() or contents.is_neg()):
                copy = wrap(self.replace(contents))
            else:
                copy = wrap(contents.clone())
            add_attributes(copy, vars(value))
            is_wanted = label(path) in wanted if wanted else False
            copies[id(value)] = copy.requires_grad_(value.requires_grad if wanted is None else is_wanted)
        return copies[id(value)]


def dense_tensors(tree: object, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Plain views of the dense tensors in `tree`, also of those inside wrappers. Coded floats are bytes."""
    for at, leaf in leaves(tree, path):
        if not isinstance(leaf, torch.Tensor):
            continue
        if isinstance(contents := unwrap(leaf)[0], dict):
            yield from dense_tensors(contents, at)
        elif contents.layout is torch.strided:
            yield at, bits_of(contents) if contents.dtype in CODED_FLOATS else contents


def unwrap(tensor: torch.Tensor) -> tuple[torch.Tensor | dict[str, Any], Callable[[Any], torch.Tensor]]:
    """A tensor's contents, and a picklable function that makes a tensor of its class from such contents.

    The contents are a wrapper's inner tensors by name, or else a plain, detached view.
    """
    kind = type(tensor)
    if kind is torch.Tensor:
        return tensor.detach(), _unchanged
    if not (inner := inner_tensors(tensor)):
        return _as_class(torch.Tensor, tensor), functools.partial(_as_class, kind)
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        others = {
            name: getattr(tensor, name) for name in names if name not in inner
        }  # Such as a device mesh.
        strides = tensor.stride() if tensor.layout is torch.strided else None
        return inner, functools.partial(_unflatten, kind, others, (context, tensor.shape, strides))
    options = {"strides": tensor.stride(), "dtype": tensor.dtype, "device": tensor.device}
    return inner, functools.partial(_wrap, kind, tensor.shape, options)


def add_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    """Gives a new tensor those Python attributes of the old one that it does not have yet."""
    vars(tensor).update(attributes | vars(tensor))


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _as_class(kind: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, tensor)


def _unflatten(kind: Any, others: dict[str, Any], outline: tuple[Any, ...], inner: Any) -> torch.Tensor:
    tensor: torch.Tensor = kind.__tensor_unflatten__(inner | others, *outline)
    return tensor.requires_grad_(False)


def _wrap(kind: type[torch.Tensor], sizes: torch.Size, options: dict[str, Any], inner: Any) -> torch.Tensor:
    tensor = torch.Tensor._make_wrapper_subclass(kind, sizes, **options)
    add_attributes(tensor, inner)
    return tensor


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`. Torch converts nothing to fp4, so that takes one byte of each element's bits."""
    if dtype is torch.float4_e2m1fn_x2:
        return bits_of(tensor).to(torch.uint8).view(dtype)
    return tensor.to(dtype)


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
    if isinstance(value, torch.Tensor) and (inner := inner_tensors(value)):
        return value.shape, *map(placement, inner.values())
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
    if type(one) is not torch.Tensor or type(other) is not torch.Tensor:
        ones, others = ([tensor for _, tensor in dense_tensors(each)] for each in (one, other))
        return len(ones) == len(others) and all(map(same_bits, ones, others))
    return torch.equal(*comparable_bits(one, other))


def comparable_bits(one: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the bits of two like tensors, to compare. Where the layout allows, a word is eight bytes."""
    one, other = bits_of(one), bits_of(other)
    if one.numel() and one.is_contiguous() and other.is_contiguous() and one.nbytes % 8 == 0:
        offsets = (n for t in (one, other) for n in (t.data_ptr(), t.storage_offset() * t.itemsize))
        if not any(offset % 8 for offset in offsets):
            one, other = one.view(-1).view(torch.int64), other.view(-1).view(torch.int64)
    return one, other
