"""The one function that makes a scope, for tuning and for lookup."""

import enum
import json

import torch

from veritune.storage.records import Scope
from veritune.tuner.declare.call import label, leaves, tensors_in
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.devices import Device
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.layout import Layout, dtype_of


def device_of(arguments: Arguments) -> torch.device:
    """Where a call runs: on the first accelerator that its tensors are on, or else that it names."""
    devices = [tensor.device for tensor in tensors_in(arguments)]
    devices = devices or [leaf for _, leaf in leaves(arguments) if isinstance(leaf, torch.device)]
    if not devices and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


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


def make_scope(kernel: str, code: Fingerprint, device: Device, arguments: Arguments) -> Scope:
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
