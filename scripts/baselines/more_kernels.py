"""Kernels of other kinds, whose recorded landscapes keep the search from being fitted to two."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

import veritune as vt

Config = Mapping[str, Any]


def _matrix(rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor]:
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def _rows_and_cols(x: torch.Tensor) -> dict[str, int]:
    return {"rows": x.shape[0], "cols": x.shape[1]}


@triton.jit
def _softmax(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    top, total = tl.full((ROWS, 1), -1e30, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in tl.range(0, cols, COLS, num_stages=STAGES):
        col = start + tl.arange(0, COLS)[None, :]
        tile = tl.load(x + row * cols + col, (row < rows) & (col < cols), -1e30).to(tl.float32)
        new_top = tl.maximum(top, tl.max(tile, 1, keep_dims=True))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(tile - new_top), 1, keep_dims=True)
        top = new_top
    for start in tl.range(0, cols, COLS, num_stages=STAGES):
        col = start + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < cols)
        tile = tl.load(x + row * cols + col, inside).to(tl.float32)
        tl.store(y + row * cols + col, tl.exp(tile - top) / total, inside)


@vt.tunable(
    space={
        "ROWS": vt.pow2(1, 32),
        "COLS": vt.pow2(64, 8192),
        "STAGES": [1, 2, 3],
        "num_warps": vt.pow2(1, 16),
    },
    where=lambda config, shape: 32 <= config["ROWS"] * config["COLS"] // config["num_warps"] <= 2048,
    shape=_rows_and_cols,
    inputs=_matrix,
    reference=lambda x: x.softmax(-1),
)
def softmax(x: torch.Tensor, *, config: Config) -> torch.Tensor:
    y = torch.empty_like(x)
    _softmax[(triton.cdiv(x.shape[0], config["ROWS"]),)](x, y, *x.shape, **config)
    return y


@triton.jit
def _transpose(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if ROWS_FIRST:
        down, across = block % tl.cdiv(rows, TILE_R), block // tl.cdiv(rows, TILE_R)
    else:
        down, across = block // tl.cdiv(cols, TILE_C), block % tl.cdiv(cols, TILE_C)
    row = down * TILE_R + tl.arange(0, TILE_R)[:, None]
    col = across * TILE_C + tl.arange(0, TILE_C)[None, :]
    inside = (row < rows) & (col < cols)
    tl.store(y + col * rows + row, tl.load(x + row * cols + col, inside), inside)


@vt.tunable(
    space={
        "TILE_R": vt.pow2(4, 512),
        "TILE_C": vt.pow2(4, 512),
        "ROWS_FIRST": [False, True],
        "num_warps": vt.pow2(1, 16),
    },
    where=lambda config, shape: 32 <= config["TILE_R"] * config["TILE_C"] // config["num_warps"] <= 4096,
    shape=_rows_and_cols,
    inputs=_matrix,
    reference=lambda x: x.T.contiguous(),
)
def transpose(x: torch.Tensor, *, config: Config) -> torch.Tensor:
    rows, cols = x.shape
    y = x.new_empty(cols, rows)
    _transpose[(triton.cdiv(rows, config["TILE_R"]) * triton.cdiv(cols, config["TILE_C"]),)](
        x, y, rows, cols, **config
    )
    return y


@triton.jit
def _attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(1) * length * D
    query, depth = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + head + query * D + depth, query < length)
    top, total = tl.full((QUERIES, 1), -1e30, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    mixed = tl.zeros((QUERIES, D), tl.float32)
    for start in range(0, length, KEYS):
        key = start + tl.arange(0, KEYS)
        at, inside = head + key[:, None] * D + depth, key[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, 0.0))) * D**-0.5
        scores = tl.where(key[None, :] < length, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1, keep_dims=True)
        mixed = tl.dot(weights.to(queries.dtype), tl.load(v + at, inside, 0.0), mixed * shrink)
        top = new_top
    tl.store(out + head + query * D + depth, mixed / total, query < length)


@vt.tunable(
    space={
        "QUERIES": vt.pow2(16, 256),
        "KEYS": vt.pow2(16, 256),
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 2, 3, 4],
    },
    where=lambda config, shape: config["QUERIES"] * (config["KEYS"] + 64) <= 6144 * config["num_warps"],
    shape=lambda q: {"heads": q.shape[0], "length": q.shape[1]},
    inputs=lambda heads, length, dtype, device: tuple(
        torch.randn(3, heads, length, 64, dtype=dtype, device=device)
    ),
    reference=lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
)
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, config: Config) -> torch.Tensor:
    heads, length, depth = q.shape
    out = torch.empty_like(q)
    _attention[(triton.cdiv(length, config["QUERIES"]), heads)](q, k, v, out, length, depth, **config)
    return out
