"""The precision in which matmul and conv2d multiply, which follows torch's autocast and TF32 settings."""

import torch

import veritune as vt
from veritune.kernels.common import arguments
from veritune.kernels.common.launch import gpu_of


def result_dtype(kernel: str, **tensors: torch.Tensor) -> torch.dtype:
    """The dtype in which the tensors are multiplied: autocast's if it is on, else their common dtype."""
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise vt.InputError(
                f"{kernel}'s {first_name} is on {first.device}, but {name} is on {tensor.device}. "
                "Move them to one device."
            )
    kind = "cuda" if first.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise vt.InputError(
                f"{kernel}'s {first_name} is {first.dtype}, but {name} is {tensor.dtype}. "
                "Cast them to one dtype."
            )
    return first.dtype


def readable_as(kernel: str, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return arguments.readable(kernel, name, tensor if tensor.dtype is dtype else tensor.to(dtype))


def allows_tf32(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
        and gpu_of(tensor.device).capability >= 80
    )


def as_tf32(tensor: torch.Tensor) -> torch.Tensor:
    """Drops the bits of float32 that TF32 ignores. In a reference, this sets the error to allow."""
    return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)
