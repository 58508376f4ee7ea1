"""Declares reduce, a reduction over any axes, with its reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import veritune as vt
from veritune.kernels import bundle
from veritune.kernels.common import arguments
from veritune.kernels.common.arguments import Config
from veritune.kernels.reduce_impl import axes, space
from veritune.kernels.reduce_impl.strategies import STRATEGIES

Dim = int | Sequence[int] | None
# Each op, with its result for no elements if it has one.
OPS = {
    "sum": 0.0,
    "mean": math.nan,
    "amax": None,
    "amin": None,
    "prod": 1.0,
    "argmax": None,
    "logsumexp": -math.inf,
}


def reference(x: torch.Tensor, dim: Dim, op: str = "sum", keepdim: bool = False) -> torch.Tensor:
    reduced = sorted(axes.reduced_axes(x, dim))
    if len(reduced) == 1:
        return getattr(torch, op)(x, reduced[0], keepdim)  # type: ignore[no-any-return]
    # Flatten the reduced axes, because torch.prod and torch.argmax take only one.
    kept = [axis for axis in range(x.dim()) if axis not in reduced]
    rows = x.permute([*kept, *reduced]).unsqueeze(-1).flatten(len(kept))
    return getattr(torch, op)(rows, -1).reshape(_result_sizes(x, reduced, keepdim))  # type: ignore[no-any-return]


def _result_sizes(x: torch.Tensor, reduced: Sequence[int], keepdim: bool) -> list[int]:
    if keepdim:
        return [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(x.shape) if axis not in reduced]


def _check_op(op: object) -> None:
    if not isinstance(op, str) or op not in OPS:
        raise vt.InputError(f"reduce has no op {op!r}. Use {', '.join(OPS)}.")


def _check(x: torch.Tensor, dim: Dim, op: str) -> tuple[int, ...]:
    """Checks the arguments, and returns the axes that `dim` names."""
    _check_op(op)
    arguments.check_tensor("reduce", "x", x)
    reduced = axes.reduced_axes(x, dim)
    if OPS[op] is None and x.numel() == 0 and (empty := [axis for axis in reduced if x.shape[axis] == 0]):
        raise arguments.AxisError(
            f"reduce cannot take the {op} of no elements, and axis {empty[0]} of x, "
            f"of shape {tuple(x.shape)}, is empty. Reduce only axes that are not."
        )
    return reduced


def _shape(x: torch.Tensor, dim: Dim, op: str) -> dict[str, Any]:
    reduced = _check(x, dim, op)
    outer, n, inner = axes.problem_sizes(x, reduced)
    return {"outer": outer, "n": n, "inner": inner, "op": op}


def _inputs(
    outer: int, n: int, inner: int, dtype: torch.dtype, device: torch.device, op: str = "sum"
) -> tuple[torch.Tensor, int, str]:
    _check_op(op)
    arguments.check_job("reduce", dtype, device)
    if n == 0 and OPS[op] is None:
        raise vt.NotApplicable(f"there is no {op} of no elements")
    x = torch.randn(outer, n, inner, dtype=dtype, device=device)
    if op == "prod":
        # A product of randn underflows to 0, which any config gets right. So every factor gets a random sign,
        # and only about 16 factors of each result get a magnitude other than 1.
        has_size = torch.rand(x.shape, device=device) * n < 16
        x = torch.where(has_size, torch.randn_like(x).div_(4).exp_(), 1.0).copysign_(x)
    return x, 1, op


@vt.tunable(
    space=space.configs,
    where=space.applies,
    default=space.default,
    shape=_shape,
    buckets={"outer": "pow2", "n": "pow2", "inner": "pow2"},
    inputs=_inputs,
    reference=reference,
    unscoped=("dim", "keepdim", "deterministic"),
    bundled=bundle.file_of("reduce"),
)
def reduce(
    x: torch.Tensor,
    dim: Dim,
    op: str = "sum",
    *,
    keepdim: bool = False,
    deterministic: bool = False,
    config: Config,
) -> torch.Tensor:
    """Reduces over any axes, accumulating in float32.

    Args:
        x: A tensor of float16, bfloat16 or float32, of any rank and strides.
        dim: An axis, a tuple or list of them, or None for all. A negative one counts from the last.
        op: "sum", "mean", "amax", "amin", "prod", "argmax" or "logsumexp".
        keepdim: Whether the reduced axes stay in the result, with size 1.
        deterministic: Whether to decline atomics, as torch's deterministic mode does too.

    Returns:
        What torch's function of that name does: a tensor of x's dtype, or of int64 for argmax. Over several
        axes, argmax counts through them in row-major order.
    """
    reduced = _check(x, dim, op)
    for name, flag in (("keepdim", keepdim), ("deterministic", deterministic)):
        if not isinstance(flag, bool):
            raise vt.InputError(f"reduce's {name} must be True or False, not {flag!r}.")
    # argmax has no gradient, so it accepts an x that requires one.
    source = arguments.readable("reduce", "x", x.detach() if op == "argmax" and x.requires_grad else x)
    strategy = arguments.chosen("reduce", config, "strategy", STRATEGIES)
    if config["strategy"] == "atomic" and (deterministic or torch.are_deterministic_algorithms_enabled()):
        raise vt.NotApplicable("Atomics arrive in any order, so they are not deterministic.")

    dtype = torch.int64 if op == "argmax" else x.dtype
    sizes = _result_sizes(x, reduced, keepdim)
    if x.numel() == 0:
        return x.new_full(sizes, OPS[op] or 0, dtype=dtype)
    out = source.new_empty(sizes, dtype=dtype if op == "argmax" else None)
    with arguments.on_device_of(x):
        strategy(source, out, axes.walk(source.shape, source.stride(), reduced, op == "argmax"), op, config)
    return out if out.dtype is dtype else out.to(dtype)
