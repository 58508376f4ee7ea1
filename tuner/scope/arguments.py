"""A call's arguments as data: the scope that they belong to, and the spec from which they can be remade."""

import enum
import json
import math
from typing import Any

import torch

from veritune.storage.records import Scope
from veritune.storage.values import canonical, from_numpy
from veritune.tuner.declare.call import Arguments, children, label, leaves, tensors_in
from veritune.tuner.scope.devices import Device
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.layout import Layout, dtype_of, misalignment
from veritune.tuner.scope.symbols import hint

_MOST_SPEC_BYTES = 16_384


def make_scope(kernel: str, code: Fingerprint, device: Device, arguments: Arguments) -> Scope:
    """The scope of a call. Tuning and lookup both use this, so they cannot disagree."""
    tensors = tensors_in(arguments)
    typical = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return Scope(
        kernel=kernel,
        code=code.digest,
        device=device.name,
        arch=device.arch,
        sm_count=device.sm_count if device.is_gpu else 0,
        compiler=code.compiler_version(device),
        dtype=dtype_of(typical[0]) if typical else None,
        arguments=describe_arguments(arguments),
    )


def describe_arguments(arguments: Arguments) -> dict[str, str]:
    """What a scope holds of each argument. Numbers are left out: those that matter are in the shape."""
    described = {}
    for path, value in leaves(arguments):
        if isinstance(value, torch.Tensor):
            described[label(path)] = " ".join([dtype_of(value), *Layout.of(value).words()])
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
        return (
            _tensor_spec(value) if value.layout is torch.strided and not value.is_nested else {"is": "object"}
        )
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
    return {
        "is": "tensor",
        "dtype": dtype_of(tensor),
        "device": tensor.device.type,
        "sizes": [*map(hint, tensor.shape)],
        "strides": [*map(hint, tensor.stride())],
        "offset": hint(tensor.storage_offset()),
        "misalignment": hint(misalignment(tensor)),
    }
