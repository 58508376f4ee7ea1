"""Declares topk, the k largest or smallest values along an axis, with its algorithms and its reference."""

import math
from collections.abc import Callable
from typing import Any

import torch

import veritune as vt
from veritune.kernels import bundle
from veritune.kernels.common import arguments
from veritune.kernels.common.arguments import Config
from veritune.kernels.topk_impl import space
from veritune.kernels.topk_impl.rows import Results, Rows
from veritune.kernels.topk_impl.runs import sort_rows
from veritune.kernels.topk_impl.sampling import narrow
from veritune.kernels.topk_impl.segments import MAX_SEGMENT, select_by_segments

MAX_COLS = 2**32 - 1  # An index shares an int64 with its value.


def _by_groups(source: Rows, results: Results, largest: bool, config: Config) -> None:
    k, groups, members = results.width, config["GROUPS"], config["MEMBERS"]
    if k > groups or groups * members > MAX_SEGMENT:
        raise vt.NotApplicable(
            f"For k={k}, GROUPS must be at least that, and GROUPS * MEMBERS at most {MAX_SEGMENT}."
        )
    blocks = {"block_rows": config["BLOCK_ROWS"], "warps": config["num_warps"]}
    select_by_segments(source, results, largest, groups=groups, members=members, **blocks)


def _by_sample(source: Rows, results: Results, largest: bool, config: Config) -> None:
    candidates = narrow(source, results.width, largest, config["SAMPLES"], config["BLOCK"])
    _by_sorting(candidates, results, largest, config)


def _by_sorting(source: Rows, results: Results, largest: bool, config: Config) -> None:
    sort_rows(source, results, largest, config["RUN"], config["num_warps"])


# Each writes the best k of every row, in order. It expects at least one row, and k of at least 1.
ALGORITHMS: dict[str, Callable[[Rows, Results, bool, Config], None]] = {
    "groups": _by_groups,
    "sample": _by_sample,
    "sort": _by_sorting,
}


def reference(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> Any:
    return torch.topk(x, k, dim, largest)


def _objection(cols: int, k: int) -> str | None:
    """Why topk cannot take these sizes, or None if it can."""
    if not 0 <= k <= cols:
        return f"topk cannot select k={k} of {cols} values. k must be from 0 to the size of the axis."
    return f"topk takes an axis of up to {MAX_COLS} values, not {cols}." if cols > MAX_COLS else None


def _axes(x: torch.Tensor, k: int, dim: int, largest: bool) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    """Checks the arguments, and returns x's sizes before `dim`, at `dim` and after it."""
    arguments.check_tensor("topk", "x", x)
    if not isinstance(largest, bool):
        raise vt.InputError(f"topk's largest must be a bool, not a {type(largest).__name__}.")
    sizes, dim = tuple(x.shape) or (1,), arguments.as_axis("topk", x, dim)
    if objection := _objection(sizes[dim], arguments.as_int("topk", "k", k)):
        raise vt.InputError(objection)
    return sizes[:dim], sizes[dim], sizes[dim + 1 :]


def _shape(x: torch.Tensor, k: int, dim: int, largest: bool) -> dict[str, Any]:
    before, cols, after = _axes(x, k, dim, largest)
    shape = {"rows": math.prod(before + after), "cols": cols, "k": int(k)}
    # With axes after `dim`, a row's values are not adjacent, so other code runs and other configs win.
    return shape | {"across": True} if math.prod(after) > 1 else shape


def _inputs(
    rows: int, cols: int, k: int, dtype: torch.dtype, device: torch.device, across: bool = False
) -> tuple[torch.Tensor, int, int]:
    arguments.check_job("topk", dtype, device)
    if objection := _objection(cols, k):
        raise vt.NotApplicable(objection)
    if across and rows < 2:
        raise vt.NotApplicable("A selection across rows needs at least two.")
    sizes = (cols, rows) if across else (rows, cols)
    return torch.randn(sizes, dtype=dtype, device=device), k, 0 if across else -1


def _dim(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> int:
    return dim


def _largest(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> bool:
    return largest


@vt.tunable(
    space=space.SPACE,
    where=space.applies,
    default=space.default,
    shape=_shape,
    buckets={"rows": "pow2", "cols": "pow2"},
    inputs=_inputs,
    reference=reference,
    compare=vt.compare_topk(dim=_dim, largest=_largest, ordered=True),
    bundled=bundle.file_of("topk"),
)
def topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *, config: Config
) -> torch.return_types.topk:
    """The k largest values along an axis, or the smallest, in order and with their indices.

    Args:
        x: A tensor of float16, bfloat16 or float32, of any rank and strides.
        k: How many to select, at most the size of the axis.
        dim: The axis. A negative one counts from the last.
        largest: Whether to select the largest values. NaN is larger than any other.

    Returns:
        What `torch.topk` does: `values` of x's dtype and int64 `indices`, with k in place of that axis.
    """
    before, cols, after = _axes(x, k, dim, largest)
    algorithm = arguments.chosen("topk", config, "algorithm", ALGORITHMS)
    source, k = arguments.readable("topk", "x", x), int(k)
    values = source.new_empty((*before, k, *after) if x.ndim else ())
    indices = torch.empty_like(values, dtype=torch.int64)
    if values.numel():
        # A view, unless the axes on one side of `dim` cannot be walked with a single stride.
        rows = Rows.of(source.reshape(math.prod(before), cols, inner := math.prod(after)))
        with arguments.on_device_of(x):
            algorithm(rows, Results(values, indices, k, inner), largest, config)
    return torch.return_types.topk((values.to(x.dtype), indices))
