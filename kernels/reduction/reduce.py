"""A reduction along one axis."""

import math
from collections.abc import Mapping
from typing import Any

import torch

import veritune as vt
from veritune.kernels import arguments
from veritune.kernels.reduction import space
from veritune.kernels.reduction.strategies import STRATEGIES


def reference(x: torch.Tensor, dim: int, op: str = "sum") -> torch.Tensor:
    return torch.sum(x, dim)


def _check_op(op: object) -> None:
    if op != "sum":
        raise vt.InputError(f'reduce has no op {op!r}. Its only op is "sum".')


def _axes(x: torch.Tensor, dim: int) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    """The sizes before the reduced axis, its own, and those after it."""
    arguments.check_tensor("reduce", "x", x)
    dim = arguments.as_int("reduce", "dim", dim)
    sizes = tuple(x.shape) or (1,)  # As in torch, a scalar has one axis to reduce.
    rank = len(sizes)
    if not -rank <= dim < rank:
        raise vt.InputError(
            f"reduce got dim={dim} for x of shape {tuple(x.shape)}. dim must be from {-rank} to {rank - 1}."
        )
    dim %= rank
    return sizes[:dim], sizes[dim], sizes[dim + 1 :]


def _shape(x: torch.Tensor, dim: int, op: str) -> dict[str, Any]:
    _check_op(op)
    before, n, after = _axes(x, dim)
    return {"outer": math.prod(before), "n": n, "inner": math.prod(after), "op": op}


def _inputs(
    outer: int, n: int, inner: int, dtype: torch.dtype, device: torch.device, op: str = "sum"
) -> tuple[torch.Tensor, int, str]:
    _check_op(op)
    arguments.check_job("reduce", dtype, device)
    return torch.randn(outer, n, inner, dtype=dtype, device=device), 1, op


@vt.tunable(
    space=space.SPACE,
    where=space.applies,
    default=space.default,
    shape=_shape,
    buckets={"outer": "pow2", "n": "pow2", "inner": "pow2"},
    inputs=_inputs,
    reference=reference,
)
def reduce(x: torch.Tensor, dim: int, op: str = "sum", *, config: Mapping[str, Any]) -> torch.Tensor:
    """Sums along one axis, accumulating in float32.

    Args:
        x: A tensor of float16, bfloat16 or float32, of any rank and strides.
        dim: The axis. A negative one counts from the last.
        op: "sum".

    Returns:
        What `torch.sum(x, dim)` does: a tensor of x's dtype, without that axis.
    """
    _check_op(op)
    before, n, after = _axes(x, dim)
    source = arguments.readable("reduce", "x", x)
    strategy = STRATEGIES.get(config["strategy"])
    if strategy is None:
        raise vt.InputError(f"reduce has no strategy {config['strategy']!r}. Use {', '.join(STRATEGIES)}.")
    if x.numel() == 0:
        return x.new_zeros(before + after)
    # A view, unless the axes on one side of `dim` cannot be walked with a single stride.
    source = source.reshape(math.prod(before), n, math.prod(after))
    with arguments.on_device_of(x):
        return strategy(source, before + after, config).to(x.dtype)
