"""A call's arguments as data: their scope, the spec from which they can be remade, and their layouts."""

import enum
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from veritune.storage.records import Scope
from veritune.storage.values import canonical, from_numpy
from veritune.tuner.declare.call import Arguments, children, label, leaves, tensors_in
from veritune.tuner.scope.conditions import Conditions
from veritune.tuner.scope.devices import Device
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.symbols import hint, is_traced
from veritune.tuner.scope.tensors import inner_tensors

_MOST_SPEC_BYTES = 16_384
_INT32_MAX = 2**31 - 1


def make_scope(
    kernel: str, code: Fingerprint, device: Device, arguments: Arguments, conditions: Conditions
) -> Scope:
    """The scope of a call. Tuning and lookup both use this, so they cannot disagree."""
    tensors = tensors_in(arguments)
    typical = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    scope = Scope(
        kernel=kernel,
        code=code.digest,
        device=device.name,
        arch=device.arch,
        sm_count=device.sm_count if device.is_gpu else 0,
        compiler=code.compiler_version(device),
        dtype=dtype_of(typical[0]) if typical else None,
        arguments=describe_arguments(arguments) | conditions.attributes,
    )
    return scope.replaced(conditions=conditions.settings) if conditions.settings else scope


def describe_arguments(arguments: Arguments) -> dict[str, str]:
    """What a scope holds of each argument. Numbers are left out: those that matter are in the shape."""
    described = {}
    for path, value in leaves(arguments):
        if isinstance(value, torch.Tensor):
            described[label(path)] = " ".join([dtype_of(value), *Layout.of(value).words()])
            if inner := inner_tensors(value):
                described[label(path)] += f" {type(value).__name__}"
                described |= describe_arguments({label(path): inner})
        elif isinstance(value, enum.Enum | torch.dtype):
            described[label(path)] = str(getattr(value, "name", value))
        elif value is None or isinstance(value, bool | str):
            described[label(path)] = json.dumps(value)
        elif callable(value):
            described[label(path)] = getattr(value, "__name__", type(value).__name__)
    return described


def device_of(arguments: Arguments) -> torch.device:
    """The device that a call runs on: the first accelerator that holds a tensor, or else that it names."""
    devices = [tensor.device for tensor in tensors_in(arguments)]
    devices = devices or [leaf for _, leaf in leaves(arguments) if isinstance(leaf, torch.device)]
    if not devices and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def call_spec(arguments: Arguments) -> dict[str, Any] | None:
    """All that is needed to make a call again, except the contents of its tensors. None if that is large.

    Misses and queued jobs hold it. docs/format.md specifies it.
    """
    call = {name: _spec(value) for name, value in arguments.items()}
    return call if len(canonical(call)) <= _MOST_SPEC_BYTES else None


def _spec(value: Any) -> Any:
    value = hint(value)
    if isinstance(value, torch.Tensor):
        is_strided = value.layout is torch.strided and not value.is_nested
        return _tensor_spec(value) if is_strided else {"is": "object"}
    if isinstance(value, enum.Enum):
        return {"is": "enum", "name": str(value.name)}
    value = from_numpy(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"is": "float", "name": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"is": "dtype", "name": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"is": "device", "name": value.type}
    if type(value) in (list, tuple, torch.Size):
        return {"is": "list" if isinstance(value, list) else "tuple", "parts": [*map(_spec, value)]}
    parts = children(value) or {}
    kind = "dict" if type(value) is dict and all(isinstance(key, str) for key in parts) else "object"
    name = getattr(value, "__name__", type(value).__name__)
    return {"is": kind, "name": str(name), "parts": {str(key): _spec(part) for key, part in parts.items()}}


def _tensor_spec(tensor: torch.Tensor) -> dict[str, Any]:
    spec = {
        "is": "tensor",
        "dtype": dtype_of(tensor),
        "device": tensor.device.type,
        "sizes": [*map(hint, tensor.shape)],
        "strides": [*map(hint, tensor.stride())],
        "offset": hint(tensor.storage_offset()),
        "misalignment": hint(misalignment(tensor)),
    }
    if inner_tensors(tensor):
        spec["class"] = type(tensor).__name__
    if tensor.requires_grad and torch.is_grad_enabled():
        spec["requires_grad"] = True
    return spec


@dataclass(frozen=True)
class Layout:
    """A tensor's strides and alignment without its sizes: `x.T` has one layout, however large `x` is.

    Attributes:
        order: The axes from the outermost in memory. Empty for a row-major tensor of any rank.
        density: "dense", "padded" (gaps between rows), "strided" (between elements) or "overlapping".
        broadcast: The axes whose stride is 0.
        aligned: Its address is a multiple of 16 bytes.
        large: It needs 64-bit offsets.
    """

    order: tuple[int, ...] = ()
    density: str = "dense"
    broadcast: tuple[int, ...] = ()
    aligned: bool = True
    large: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        if tensor.layout is not torch.strided or tensor.numel() == 0:
            return cls()
        sizes, strides = tensor.shape, tensor.stride()
        # The stride of an axis of size 1 means nothing, so such an axis keeps its own place.
        moving = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
        by_stride = sorted(moving, key=lambda axis: -strides[axis])
        placed = dict(zip(moving, by_stride, strict=True))
        density, extent = "dense", 1
        for axis in reversed(by_stride):
            if strides[axis] < extent:
                density = "overlapping"
            elif strides[axis] > extent and density == "dense":
                density = "strided" if extent == 1 else "padded"
            extent += strides[axis] * (sizes[axis] - 1)
        return cls(
            order=() if moving == by_stride else tuple(placed.get(axis, axis) for axis in range(len(sizes))),
            density=density,
            broadcast=tuple(axis for axis, size in enumerate(sizes) if size > 1 and not strides[axis]),
            aligned=misalignment(tensor) == 0,
            large=max(extent, tensor.numel()) > _INT32_MAX,
        )

    def words(self) -> list[str]:
        """The layout as a scope stores it. A plain contiguous tensor has no words."""
        words = {
            f"order={','.join(map(str, self.order))}": self.order,
            self.density: self.density != "dense",
            f"broadcast={','.join(map(str, self.broadcast))}": self.broadcast,
            "unaligned": not self.aligned,
            "64-bit": self.large,
        }
        return [word for word, applies in words.items() if applies]

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Layout":
        """The inverse of `words`."""
        named = dict(word.partition("=")[::2] for word in words)
        order, broadcast = (
            tuple(map(int, filter(None, named.get(n, "").split(",")))) for n in ("order", "broadcast")
        )
        density = next((word for word in ("padded", "strided", "overlapping") if word in named), "dense")
        return cls(order, density, broadcast, "unaligned" not in named, "64-bit" in named)

    def example(self, rank: int, dtype: torch.dtype) -> torch.Tensor:
        """A tiny tensor with this layout, except that it is never `large` or overlapping."""
        strides, step = [0] * rank, 1 + (self.density == "strided")
        for axis in (axis for axis in reversed(self.order or range(rank)) if axis not in self.broadcast):
            strides[axis], step = step, 2 * step + (self.density == "padded")
        return torch.empty(step + 1, dtype=dtype).as_strided([2] * rank, strides, int(not self.aligned))


def dtype_of(tensor: torch.Tensor) -> str:
    """A tensor's dtype by name, such as "float16"."""
    return str(tensor.dtype).removeprefix("torch.")


def misalignment(tensor: torch.Tensor) -> int:
    """A tensor's address modulo 16."""
    if is_traced(tensor):
        return tensor.storage_offset() * tensor.itemsize % 16  # type: ignore[return-value]
    try:
        return tensor.data_ptr() & 15
    except RuntimeError:  # Under vmap or grad, a tensor has no address.
        return 0
