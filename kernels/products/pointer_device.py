"""Device code of matmul that reads through pointers, and so takes any strides on any GPU."""

import triton
import triton.language as tl

from veritune.kernels.products.tiles import batch_offset, locate, multiple, store_tile


@triton.jit
def _first_tile(
    start: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    depths: tl.tensor,
    stride_row: tl.tensor,
    stride_k: tl.tensor,
    CONTIGUOUS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An operand's offsets across and along k, and which of its rows exist."""
    if CONTIGUOUS == "row":
        across, row_count = rows, multiple(row_count + (VECTOR - 1), VECTOR)
    else:
        across = rows * multiple(stride_row, VECTOR)
    along = depths if CONTIGUOUS == "k" else depths * multiple(stride_k, VECTOR)
    return multiple(start, VECTOR) + across, along, rows < row_count


# The JIT knows only multiples of 16, and would compile for each mix of them. The vectors say what matters.
@triton.jit(do_not_specialize=["batch", "m", "n", "k", "a_row", "a_k", "b_row", "b_k"])
def product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row: tl.tensor,
    a_k: tl.tensor,
    b_row: tl.tensor,
    b_k: tl.tensor,
    batch_sizes: tl.tuple,
    a_batch: tl.tuple,
    b_batch: tl.tuple,
    A_CONTIGUOUS: tl.constexpr,
    A_VECTOR: tl.constexpr,
    B_CONTIGUOUS: tl.constexpr,
    B_VECTOR: tl.constexpr,
    C_VECTOR: tl.constexpr,
    EVEN: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile over one part of k, into c as (parts, batch, m, n). The grid is (tiles, parts)."""
    tile, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        tile, part, parts = tile.to(tl.int64), part.to(tl.int64), parts.to(tl.int64)
        m, n, k = m.to(tl.int64), n.to(tl.int64), k.to(tl.int64)
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    matrix = (tile // (tiles_m * tiles_n)).to(tl.int64)
    tile_m, tile_n = locate(tile % (tiles_m * tiles_n), tiles_m, tiles_n)
    rows, columns = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)

    # Parts take turns along k, so programs that run together read neighbouring memory.
    depths, step = part * BLOCK_K + tl.arange(0, BLOCK_K), parts * BLOCK_K
    a_start, b_start = batch_offset(matrix, batch_sizes, a_batch), batch_offset(matrix, batch_sizes, b_batch)
    a_across, a_along, is_row = _first_tile(a_start, rows, m, depths, a_row, a_k, A_CONTIGUOUS, A_VECTOR)
    b_across, b_along, is_column = _first_tile(
        b_start, columns, n, depths, b_row, b_k, B_CONTIGUOUS, B_VECTOR
    )
    a += a_across[:, None] + a_along[None, :]
    b += b_along[:, None] + b_across[None, :]
    a_step, b_step = step if A_CONTIGUOUS == "k" else step * a_k, step if B_CONTIGUOUS == "k" else step * b_k
    a_depth = multiple(k + (A_VECTOR - 1), A_VECTOR) if A_CONTIGUOUS == "k" else k
    b_depth = multiple(k + (B_VECTOR - 1), B_VECTOR) if B_CONTIGUOUS == "k" else k

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for trip in range(tl.cdiv(k - part * BLOCK_K, step)):
        if EVEN:
            left, right = tl.load(a), tl.load(b)
        else:
            left = tl.load(a, is_row[:, None] & (depths < a_depth - trip * step)[None, :], other=0.0)
            right = tl.load(b, (depths < b_depth - trip * step)[:, None] & is_column[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += a_step
        b += b_step
    store_tile(
        c, total, part.to(tl.int64) * batch + matrix, tile_m * BLOCK_M, tile_n * BLOCK_N, m, n, C_VECTOR
    )


@triton.jit(do_not_specialize=["parts"])
def add_parts_kernel(
    partial: tl.tensor,
    c: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Adds the rows of `partial`, which is (parts, count), always in the same order. PARTS >= parts."""
    results = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.arange(0, PARTS).to(tl.int64)
    mask = (rows < parts)[:, None] & (results < count)[None, :]
    if EARLY:
        tl.extra.cuda.gdc_wait()
    total = tl.sum(tl.load(partial + rows[:, None] * count + results[None, :], mask, other=0.0), 0)
    tl.store(c + results, total.to(c.dtype.element_ty), results < count)
