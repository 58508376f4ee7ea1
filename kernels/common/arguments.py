"""Checks and conversions that every built-in kernel applies to its arguments."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import triton
from torch.autograd import forward_ad

import veritune as vt

T = TypeVar("T")
Config = Mapping[str, Any]
Shape = Mapping[str, Any]
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class AxisError(vt.InputError, IndexError, RuntimeError):
    """A bad `dim`. It is also an IndexError and a RuntimeError, because torch raises one or the other."""


def _check_dtype(kernel: str, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise vt.InputError(f"{kernel} takes float16, bfloat16 or float32, not {dtype}.")


def _check_device(kernel: str, name: str, device: torch.device | str) -> None:
    kind = torch.device(device).type
    if not (kind == "cuda" or (kind == "cpu" and triton.knobs.runtime.interpret)):
        raise vt.InputError(
            f"{kernel} runs on a GPU, but {name} is on {device}. "
            "Move it, or set TRITON_INTERPRET=1 to run on the CPU in Triton's interpreter."
        )


def check_job(kernel: str, dtype: torch.dtype, device: torch.device | str) -> None:
    """Refuses a dtype or device that cannot work. `inputs` calls it, so a job fails before any trial."""
    _check_dtype(kernel, dtype)
    if torch.device(device).type == "cpu":
        _check_device(kernel, "the job", device)


def check_tensor(kernel: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise vt.InputError(f"{kernel}'s {name} must be a tensor, not a {type(value).__name__}.")
    if value.layout is not torch.strided or value.is_nested:
        raise vt.InputError(f"{kernel}'s {name} must be a dense tensor, not a sparse or nested one.")
    _check_dtype(kernel, value.dtype)


def as_int(kernel: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    # A tensor would convert too, but reading it waits for the GPU.
    if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
        raise vt.InputError(f"{kernel}'s {name} must be an int, not a {type(value).__name__}.")
    return operator.index(value)


def as_axis(kernel: str, x: torch.Tensor, dim: Any) -> int:
    """The axis that `dim` names, counted from 0. As in torch, a scalar has one axis."""
    dim, rank = as_int(kernel, "dim", dim), max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise AxisError(
            f"{kernel} got dim={dim} for x of shape {tuple(x.shape)}. dim must be from {-rank} to {rank - 1}."
        )
    return int(dim % rank)


def chosen(kernel: str, config: Config, parameter: str, options: Mapping[str, T]) -> T:
    """The algorithm or strategy that a config names."""
    if (name := config[parameter]) not in options:
        raise vt.InputError(f"{kernel} has no {parameter} {name!r}. Use {', '.join(options)}.")
    return options[name]


def readable(kernel: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Checks that device code can read a tensor, and returns the one to pass: nearly always the same one."""
    if torch._C._functorch.is_batchedtensor(tensor):
        raise vt.InputError(f"{kernel} cannot run under vmap. Give {name} the batch as an axis of its own.")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise vt.InputError(
            f"{kernel} computes no gradients, but {name} requires them. "
            f"Pass {name}.detach(), or call it under torch.no_grad()."
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise vt.InputError(
            f"{kernel} computes no gradients, but {name} has a tangent. Pass {name}.detach()."
        )
    _check_device(kernel, name, tensor.device)
    if triton.knobs.runtime.interpret and tensor.dtype is torch.bfloat16:
        return tensor.float()  # The interpreter's bfloat16 arithmetic is silently wrong.
    return tensor.resolve_neg()  # The view `z.conj().imag` keeps its sign in a flag, not in memory.


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Makes the tensor's GPU current, because Triton launches on the current one wherever the tensors are."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()
