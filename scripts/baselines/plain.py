"""The plain kernels, declared as a user would: over the spaces of their landscapes, with modest defaults."""

from collections.abc import Mapping
from typing import Any

import torch
import triton

import veritune as vt
from baselines.plain_kernels import mm_k, qk_topk_k

Config = Mapping[str, Any]

MATMUL_SPACE = {
    "BM": vt.pow2(16, 256),
    "BN": vt.pow2(16, 256),
    "BK": vt.pow2(32, 256),
    "GROUP": [1, 8],
    "num_warps": [2, 4, 8],
    "num_stages": [2, 3, 4, 5],
}
MATMUL_DEFAULT = {"BM": 64, "BN": 64, "BK": 32, "GROUP": 8, "num_warps": 4, "num_stages": 3}
MATMUL_SHAPES = [
    *((size, size, size) for size in (2048, 4096, 1024, 512)),
    *((16, 4096, 4096), (64, 14336, 4096), (256, 4096, 4096)),
    *((4096, 256, 8192), (8192, 8192, 256), (1504, 3008, 752)),
]


def matmul_fits(config: Config, shape: object = None) -> bool:
    shared = (config["BM"] + config["BN"]) * config["BK"] * 2 * config["num_stages"]
    return bool(shared <= 227 * 1024 and config["BM"] * config["BN"] <= 4096 * config["num_warps"])


@vt.tunable(
    space=MATMUL_SPACE,
    where=matmul_fits,
    default=MATMUL_DEFAULT,
    shape=lambda a, b: {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1]},
    buckets="pow2",
    inputs=lambda M, N, K, dtype, device: (
        torch.randn(M, K, dtype=dtype, device=device),
        torch.randn(K, N, dtype=dtype, device=device),
    ),
    reference=lambda a, b: a @ b,
)
def plain_matmul(a: torch.Tensor, b: torch.Tensor, *, config: Config) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    mm_k[(triton.cdiv(M, config["BM"]) * triton.cdiv(N, config["BN"]),)](a, b, c, M, N, K, **config)
    return c


def _scores(q: torch.Tensor, keys: torch.Tensor, k: int) -> torch.Tensor:
    return q.float() @ keys.float().mT


@vt.tunable(
    space={
        "MODE": [0, 1],
        "BL": vt.pow2(16, 128),
        "BS": vt.pow2(16, 128),
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 2],
    },
    where=lambda config, shape: config["BL"] * config["BS"] <= 2048 * config["num_warps"],
    default={"MODE": 1, "BL": 32, "BS": 64, "num_warps": 4, "num_stages": 1},
    shape=lambda q, keys, k: {"G": q.shape[0], "L": q.shape[1], "S": keys.shape[1], "k": k},
    buckets={"L": "pow2", "S": "pow2"},
    inputs=lambda G, L, S, k, dtype, device: (
        torch.randn(G, L, 128, dtype=dtype, device=device),
        torch.randn(G, S, 128, dtype=dtype, device=device),
        k,
    ),
    reference=lambda q, keys, k: _scores(q, keys, k).topk(k),
    compare=vt.compare_topk(_scores),
)
def plain_qk_topk(
    q: torch.Tensor, keys: torch.Tensor, k: int, *, config: Config
) -> tuple[torch.Tensor, torch.Tensor]:
    G, L, D = q.shape
    scores, indices = q.new_empty(G, L, k, dtype=torch.float32), q.new_empty(G, L, k, dtype=torch.int32)
    qk_topk_k[(triton.cdiv(L, config["BL"]), G)](q, keys, scores, indices, L, keys.shape[1], D, k, **config)
    return scores, indices
