"""A call as plain data: all that is needed to make it again, but the contents of its tensors."""

import enum
import math
from typing import Any

import torch

from veritune.storage.values import canonical, from_numpy
from veritune.tuner.declare.call import children
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.layout import dtype_of, misalignment
from veritune.tuner.scope.symbols import hint

_MOST_BYTES = 16_384


def sketch(arguments: Arguments) -> dict[str, Any] | None:
    """docs/format.md specifies it. None if it would be large."""
    call = {name: _sketch(value) for name, value in arguments.items()}
    return call if len(canonical(call)) <= _MOST_BYTES else None


def _sketch(value: Any) -> Any:
    value = hint(value)
    if isinstance(value, torch.Tensor):
        return _tensor(value) if value.layout is torch.strided and not value.is_nested else {"is": "object"}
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
        return {"is": "list" if isinstance(value, list) else "tuple", "parts": [*map(_sketch, value)]}
    parts = children(value) or {}
    kind = "dict" if type(value) is dict and all(isinstance(key, str) for key in parts) else "object"
    name = getattr(value, "__name__", type(value).__name__)
    return {"is": kind, "name": str(name), "parts": {str(key): _sketch(part) for key, part in parts.items()}}


def _tensor(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        "is": "tensor",
        "dtype": dtype_of(tensor),
        "device": tensor.device.type,
        "sizes": [*map(hint, tensor.shape)],
        "strides": [*map(hint, tensor.stride())],
        "offset": hint(tensor.storage_offset()),
        "misalignment": hint(misalignment(tensor)),
    }
