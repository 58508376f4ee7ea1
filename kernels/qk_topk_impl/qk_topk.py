"""Declares qk_topk, each query's k best keys by dot product, with its algorithms and its reference."""

from collections.abc import Callable

import torch

import veritune as vt
from veritune.kernels import bundle
from veritune.kernels.common import arguments
from veritune.kernels.common.arguments import Config
from veritune.kernels.qk_topk_impl import space
from veritune.kernels.qk_topk_impl.fused import in_one_pass
from veritune.kernels.qk_topk_impl.scoring import Problem
from veritune.kernels.qk_topk_impl.threshold import by_threshold
from veritune.kernels.qk_topk_impl.tournament import by_tournament
from veritune.kernels.qk_topk_impl.written import by_written_scores

# D is limited because a program holds whole queries, and S because indices are int32.
MAX_D = 256
MAX_S = 2**30
ALGORITHMS: dict[str, Callable[[Problem, Config], None]] = {
    "insertion": in_one_pass,
    "bitonic": in_one_pass,
    "threshold": by_threshold,
    "tournament": by_tournament,
    "written": by_written_scores,
}


def scores(queries: torch.Tensor, keys: torch.Tensor, k: int) -> torch.Tensor:
    return torch.einsum("blhd,bshd->blhs", queries.float(), keys.float())


def reference(queries: torch.Tensor, keys: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = scores(queries, keys, k).topk(k)
    return values, indices.int()


def _objection(S: int, D: int, k: int) -> str | None:
    """Why qk_topk cannot take these sizes, or None if it can."""
    if not 0 <= k <= S:
        return f"qk_topk cannot select k={k} of S={S} keys. k must be from 0 to S."
    for name, size, limit in (("D", D, MAX_D), ("S", S, MAX_S)):
        if size > limit:
            return f"qk_topk takes {name} up to {limit}, not {name}={size}."
    return None


def _shape(queries: torch.Tensor, keys: torch.Tensor, k: int) -> dict[str, int]:
    arguments.check_tensor("qk_topk", "queries", queries)
    arguments.check_tensor("qk_topk", "keys", keys)
    k = arguments.as_int("qk_topk", "k", k)
    if queries.ndim != 4 or keys.ndim != 4:
        raise _mismatch(queries, keys, "both must have 4 axes")
    (B, L, H, D), (key_B, S, key_H, key_D) = queries.shape, keys.shape
    if (key_B, key_H, key_D) != (B, H, D):
        raise _mismatch(queries, keys, "B, H and D must agree")
    if queries.dtype != keys.dtype:
        raise vt.InputError(
            f"qk_topk's queries are {queries.dtype} and its keys {keys.dtype}. Use one dtype."
        )
    if queries.device != keys.device:
        raise vt.InputError(
            f"qk_topk's queries are on {queries.device} and its keys on {keys.device}. Use one device."
        )
    if objection := _objection(S, D, k):
        raise vt.InputError(objection)
    return {"B": B, "L": L, "S": S, "H": H, "D": D, "k": k}


def _mismatch(queries: torch.Tensor, keys: torch.Tensor, cause: str) -> Exception:
    return vt.InputError(
        f"qk_topk takes queries (B, L, H, D) and keys (B, S, H, D), and got {tuple(queries.shape)} and "
        f"{tuple(keys.shape)}: {cause}."
    )


def _inputs(
    B: int, L: int, S: int, H: int, D: int, k: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, int]:
    arguments.check_job("qk_topk", dtype, device)
    if objection := _objection(S, D, k):
        raise vt.NotApplicable(objection)
    queries = torch.randn(B, L, H, D, dtype=dtype, device=device)
    return queries, torch.randn(B, S, H, D, dtype=dtype, device=device), k


@vt.tunable(
    space=space.SPACE,
    where=space.applies,
    default=space.default,
    shape=_shape,
    buckets={"B": "pow2", "L": "pow2", "S": "pow2", "H": "pow2"},
    inputs=_inputs,
    reference=reference,
    compare=vt.compare_topk(scores=scores, ordered=True),
    bundled=bundle.file_of("qk_topk"),
)
def qk_topk(
    queries: torch.Tensor, keys: torch.Tensor, k: int, *, config: Config
) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest dot products of each query with the keys of its batch and head.

    Args:
        queries: (B, L, H, D), of float16, bfloat16 or float32.
        keys: (B, S, H, D), of the same dtype.
        k: How many to select, at most S.

    Returns:
        The scores, float32 and descending, and the int32 indices of their keys. Both are (B, L, H, k).
    """
    B, L, _, H, _, k = _shape(queries, keys, k).values()
    queries = arguments.readable("qk_topk", "queries", queries)
    keys = arguments.readable("qk_topk", "keys", keys)
    algorithm = arguments.chosen("qk_topk", config, "algorithm", ALGORITHMS)
    values = queries.new_empty((B, L, H, k), dtype=torch.float32)
    indices = queries.new_empty((B, L, H, k), dtype=torch.int32)
    if values.numel():
        with arguments.on_device_of(queries):
            problem = Problem(queries, keys, values, indices)
            algorithm(problem, problem.fitted(config))
    return values, indices
