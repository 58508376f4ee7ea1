"""The `persistent` algorithm: programs loop over tiles, which the copy engine (TMA) loads and stores.

Its tensor descriptors are made on the host, so the caller needs no `triton.set_allocator`.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import INT32_MAX, Ints, cdiv, ceil_pow2, floor_pow2, gpu_of
from veritune.kernels.common.pipeline import block_depth, stages_fit, stages_that_fit
from veritune.kernels.common.precision import allows_tf32
from veritune.kernels.matmul_impl.operands import Operand, Problem
from veritune.kernels.matmul_impl.pointers import plain
from veritune.kernels.matmul_impl.tiles import batch_offset, locate, store_tile

_MAX_SIZE, _MAX_STRIDE = INT32_MAX - 1024, 1 << 37
_STAYS_IN_L2 = 1 << 21  # The most elements of an operand that stays in the L2 cache.
_MOST_PIECES, _NARROWEST_PIECE = 4, 32
_SHORTEST_PIECE = 640  # With less of K, starting a second pipeline costs more than the pieces save.
_MOST_STAGES = 8


def persistent(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    """Falls back to `plain` where descriptors cannot be used, so one config serves its whole bucket."""
    _, batch_sizes, batch, m, n, k, _, _ = problem
    gpu, (left, right) = gpu_of(a.device), _views(a, b, problem)
    precision = "tf32" if allows_tf32(a) else "ieee"
    block_m, block_n = config["BLOCK_M"], floor_pow2(config["BLOCK_N"])
    extra_n, block_k = config["BLOCK_N"] - block_n, block_depth(config["BLOCK_K"], a.dtype)
    # Without tensor cores this kernel spills hundreds of registers from Triton 3.7 on, and `plain` none.
    has_tensor_cores = a.dtype is not torch.float32 or precision == "tf32"
    tiles = batch * cdiv(m, block_m) * cdiv(n, block_n + extra_n)
    if gpu.capability < 90 or not (left and right and has_tensor_cores) or tiles > _MAX_SIZE:
        return plain(a, b, problem, {**config, "BLOCK_M": block_m, "BLOCK_N": block_n})

    c, itemsize, per_sm = a.new_empty(problem.result_shape), a.element_size(), config["PER_SM"]
    vector = math.gcd(16 // itemsize, n)
    is_described = vector * itemsize == 16 and m * n <= _MAX_STRIDE
    stage_bytes, column_bytes = (block_m + block_n + extra_n) * block_k * itemsize, block_m * itemsize
    free, strip = gpu.shared_memory // max(per_sm, 1), block_n
    if per_sm:
        # A strip of results shares the memory with the next tile's stages, so narrow it until they fit.
        free -= extra_n * column_bytes
        while strip > 64 and not stages_fit(config["num_stages"], stage_bytes, free - strip * column_bytes):
            strip //= 2
        free -= strip * column_bytes

    def target(width: int) -> TensorDescriptor | torch.Tensor:
        return TensorDescriptor(c, [batch, m, n], [m * n, n, 1], [1, block_m, width]) if is_described else c

    programs = min(tiles, per_sm * gpu.multiprocessors or tiles)
    piece_n = _piece_width(tiles, programs, block_n, k) if per_sm == 1 and not extra_n else 0
    narrow, piece_bytes = extra_n or piece_n, (block_m + piece_n) * block_k * itemsize
    persistent_kernel[(programs,)](
        left.describe(a, block_m, block_k),
        right.describe(b, block_n, block_k),
        right.describe(b, narrow, block_k) if narrow else None,
        target(strip),
        target(narrow) if narrow else None,
        *(tiles, m, n, k),
        *(batch_sizes[:-1], left.batch_steps, right.batch_steps),
        A_FLIPPED=not left.along_k,
        B_FLIPPED=right.along_k,
        C_VECTOR=None if is_described else vector,
        PRECISION=precision,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        EXTRA_N=extra_n,
        PIECE_N=piece_n,
        PIECE_STAGES=stages_that_fit(_MOST_STAGES, piece_bytes, free) if piece_n else 0,
        BLOCK_K=block_k,
        GROUP=_group(problem),
        LOOP=per_sm > 0,
        num_warps=config["num_warps"],
        num_stages=stages_that_fit(config["num_stages"], stage_bytes, free),
    )
    return c


class _View(NamedTuple):
    """An operand in the form that a descriptor needs: evenly spaced matrices with contiguous rows."""

    shape: Ints
    strides: Ints
    batch_steps: Ints  # The strides of the batch, counted in those matrices.
    along_k: bool

    def describe(self, tensor: torch.Tensor, rows: int, depth: int) -> TensorDescriptor:
        block = [1, rows, depth] if self.along_k else [1, depth, rows]
        return TensorDescriptor(tensor, list(self.shape), list(self.strides), block)


def _views(a: torch.Tensor, b: torch.Tensor, problem: Problem) -> tuple[_View | None, _View | None]:
    """The views of a and b, with None for an operand that no descriptor can describe."""
    sizes, alignment = problem.batch_sizes, 16 // a.element_size()
    return (
        None if a.data_ptr() % 16 else _view(problem.a, sizes, problem.m, problem.k, alignment),
        None if b.data_ptr() % 16 else _view(problem.b, sizes, problem.n, problem.k, alignment),
    )


@functools.lru_cache(maxsize=1024)
def _view(operand: Operand, batch_sizes: Ints, rows: int, k: int, alignment: int) -> _View | None:
    along_k = operand.contiguous == "k"
    lines, length, pitch = (rows, k, operand.stride_row) if along_k else (k, rows, operand.stride_k)
    if lines == 1:
        pitch = cdiv(length, alignment) * alignment
    stride = math.gcd(*operand.batch_strides) or lines * pitch
    steps = tuple(step // stride for step in operand.batch_strides) if pitch else ()
    if operand.contiguous == "neither" or pitch < length or pitch % alignment or stride % alignment:
        return None
    matrices = 1 + sum((size - 1) * step for size, step in zip(batch_sizes, steps, strict=True))
    if max(matrices, lines, length) > _MAX_SIZE or max(stride, pitch) > _MAX_STRIDE:
        return None
    return _View((matrices, lines, length), (stride, pitch, 1), steps, along_k)


def _piece_width(tiles: int, programs: int, columns: int, k: int) -> int:
    """How narrow to cut the tiles of a last, partial wave, so that idle programs share them. 0 is no cut."""
    if not (left := tiles % programs) or k < _SHORTEST_PIECE:
        return 0
    pieces = min(floor_pow2(programs // left), _MOST_PIECES, columns // _NARROWEST_PIECE)
    return columns // pieces if pieces > 1 else 0


def _group(problem: Problem) -> int:
    """GROUP for `locate`. If b is the smaller operand and stays in L2, programs go row by row."""
    m, n, k = ceil_pow2(problem.m), ceil_pow2(problem.n), ceil_pow2(problem.k)
    return 1 if n <= m and n * k <= _STAYS_IN_L2 else 8


@triton.jit(do_not_specialize=["tiles", "m", "n", "k"])
def persistent_kernel(
    a: tl.tensor,
    b: tl.tensor,
    b_narrow: tl.tensor,
    c: tl.tensor,
    c_narrow: tl.tensor,
    tiles: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batch_sizes: tl.tuple,
    a_batch: tl.tuple,
    b_batch: tl.tuple,
    A_FLIPPED: tl.constexpr,
    B_FLIPPED: tl.constexpr,
    C_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PIECE_N: tl.constexpr,
    PIECE_STAGES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Programs take turns through the tiles of c. The copy engine fills and clips at the edges.

    A tile has BLOCK_N + EXTRA_N columns, in two accumulators because each must be a power of two wide.
    With PIECE_N instead, the tiles of the last, partial wave are cut into pieces that wide, one to a program.
    The narrow descriptors are for whichever of the two there is.
    """
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N + EXTRA_N)
    batch = (batch_sizes, a_batch, b_batch)
    # The assumption alone can leave a path that skips the loop, and ptxas then serializes the products.
    trips = tl.maximum(tl.cdiv(k, BLOCK_K), 1)
    tl.assume(trips > 0)
    if PIECE_N:
        turns = tiles // tl.num_programs(0)
    else:
        turns = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if LOOP else 1
    # Flattening runs one pipeline across tiles. With two accumulators it would serialize the products.
    for turn in tl.range(turns, flatten=LOOP and not EXTRA_N):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        matrix, a_matrix, b_matrix, tile_m, tile_n = _place(tile, tiles_m, tiles_n, batch, GROUP)
        row, column = tile_m * BLOCK_M, tile_n * (BLOCK_N + EXTRA_N)

        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if EXTRA_N:
            extra = tl.zeros((BLOCK_M, EXTRA_N), tl.float32)
        for trip in range(trips):
            left = _load(a, a_matrix, row, trip * BLOCK_K, A_FLIPPED)
            right = _load(b, b_matrix, trip * BLOCK_K, column, B_FLIPPED)
            if EXTRA_N:
                beside = _load(b_narrow, b_matrix, trip * BLOCK_K, column + BLOCK_N, B_FLIPPED)
                extra = _multiply(left, beside, extra, A_FLIPPED, B_FLIPPED, PRECISION)
            total = _multiply(left, right, total, A_FLIPPED, B_FLIPPED, PRECISION)

        store_tile(c, total, matrix, row, column, m, n, C_VECTOR)
        if EXTRA_N:
            store_tile(c_narrow, extra, matrix, row, column + BLOCK_N, m, n, C_VECTOR)

    if PIECE_N:
        PIECES: tl.constexpr = BLOCK_N // PIECE_N
        tile = turns * tl.num_programs(0) + tl.program_id(0) // PIECES
        if tile < tiles:
            matrix, a_matrix, b_matrix, tile_m, tile_n = _place(tile, tiles_m, tiles_n, batch, GROUP)
            row, column = tile_m * BLOCK_M, tile_n * BLOCK_N + tl.program_id(0) % PIECES * PIECE_N
            piece = tl.zeros((BLOCK_M, PIECE_N), tl.float32)
            for trip in tl.range(trips, num_stages=PIECE_STAGES):
                left = _load(a, a_matrix, row, trip * BLOCK_K, A_FLIPPED)
                narrow = _load(b_narrow, b_matrix, trip * BLOCK_K, column, B_FLIPPED)
                piece = _multiply(left, narrow, piece, A_FLIPPED, B_FLIPPED, PRECISION)
            store_tile(c_narrow, piece, matrix, row, column, m, n, C_VECTOR)


@triton.jit
def _load(
    source: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, FLIPPED: tl.constexpr
) -> tl.tensor:
    """A tile of a matrix. With FLIPPED, `source` describes the transpose, and the tile is left so."""
    block = source.load([matrix, column, row] if FLIPPED else [matrix, row, column])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _multiply(
    left: tl.tensor,
    right: tl.tensor,
    total: tl.tensor,
    A_FLIPPED: tl.constexpr,
    B_FLIPPED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Transposes only now, because loads with a transpose between them wait at separate barriers."""
    left, right = left.T if A_FLIPPED else left, right.T if B_FLIPPED else right
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def _place(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, batch: tl.tuple, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's matrix in c, in a and in b, and its row and column among that matrix's tiles."""
    sizes, a_steps, b_steps = batch
    matrix = tile // (tiles_m * tiles_n)
    tile_m, tile_n = locate(tile % (tiles_m * tiles_n), tiles_m, tiles_n, GROUP)
    return matrix, batch_offset(matrix, sizes, a_steps), batch_offset(matrix, sizes, b_steps), tile_m, tile_n
