"""The k best keys of each query by dot product, without the matrix of scores."""

from collections.abc import Mapping
from typing import Any

import torch

import veritune as vt
from veritune.kernels import arguments
from veritune.kernels.selection import qk_space
from veritune.kernels.selection.qk_device import qk_topk_kernel
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

# A block's queries and its running top k live in registers, and indices are int32.
MAX_D = 256
MAX_K = 1024
MAX_S = 2**30


def scores(queries: torch.Tensor, keys: torch.Tensor, k: int) -> torch.Tensor:
    return torch.einsum("blhd,bshd->blhs", queries.float(), keys.float())


def reference(queries: torch.Tensor, keys: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = scores(queries, keys, k).topk(k)
    return values, indices.int()


def _objection(S: int, D: int, k: int) -> str | None:
    if not 0 <= k <= S:
        return f"qk_topk cannot select k={k} of S={S} keys. k must be from 0 to S."
    for name, size, limit in (("k", k, MAX_K), ("D", D, MAX_D), ("S", S, MAX_S)):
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
    space=qk_space.SPACE,
    where=qk_space.applies,
    default=qk_space.default,
    shape=_shape,
    buckets={"B": "pow2", "L": "pow2", "S": "pow2", "H": "pow2"},
    inputs=_inputs,
    reference=reference,
    compare=vt.compare_topk(scores=scores, ordered=True),
)
def qk_topk(
    queries: torch.Tensor, keys: torch.Tensor, k: int, *, config: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest dot products of each query with the keys of its batch and head.

    Args:
        queries: (B, L, H, D), of float16, bfloat16 or float32.
        keys: (B, S, H, D), of the same dtype.
        k: How many to select, at most S.

    Returns:
        The scores, float32 and descending, and the int32 indices of their keys. Both are (B, L, H, k).
    """
    B, L, S, H, D, k = _shape(queries, keys, k).values()
    queries = arguments.readable("qk_topk", "queries", queries)
    keys = arguments.readable("qk_topk", "keys", keys)
    algorithm, slots = config["algorithm"], ceil_pow2(k)
    if algorithm not in qk_space.ALGORITHMS:
        raise vt.InputError(
            f"qk_topk has no algorithm {algorithm!r}. Use {' or '.join(qk_space.ALGORITHMS)}."
        )
    if algorithm == "bitonic" and config["BLOCK_S"] < slots:
        raise vt.NotApplicable(f"The bitonic merge needs a BLOCK_S of at least {slots} for k={k}.")

    values = torch.empty((B, L, H, k), dtype=torch.float32, device=queries.device)
    indices = torch.empty((B, L, H, k), dtype=torch.int32, device=queries.device)
    if values.numel() == 0:
        return values, indices
    with arguments.on_device_of(queries):
        qk_topk_kernel[(grid_size(B * H * cdiv(L, config["BLOCK_L"])),)](
            queries,
            keys,
            values,
            indices,
            L,
            S,
            H,
            *queries.stride(),
            *keys.stride(),
            D=D,
            K=k,
            ALGORITHM=algorithm,
            BLOCK_L=config["BLOCK_L"],
            BLOCK_D=qk_space.block_d(D),
            LOG_BLOCK_S=config["BLOCK_S"].bit_length() - 1,
            LOG_SLOTS=slots.bit_length() - 1,
            num_warps=config["num_warps"],
            num_stages=config["num_stages"],
        )
    return values, indices
