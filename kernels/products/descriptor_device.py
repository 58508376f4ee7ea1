"""Device code of matmul whose tiles are moved by the copy engine (TMA), through tensor descriptors."""

import triton
import triton.language as tl

from veritune.kernels.products.tiles import batch_offset, locate, store_tile


@triton.jit
def _load(
    source: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, FLIPPED: tl.constexpr
) -> tl.tensor:
    """A tile of a matrix. With FLIPPED, `source` describes the transpose."""
    block = source.load([matrix, column, row] if FLIPPED else [matrix, row, column])
    tile = block.reshape(block.shape[1], block.shape[2])
    return tile.T if FLIPPED else tile


@triton.jit
def _place(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, batch: tl.tuple, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix in c, in a and in b, and its row and column among that matrix's tiles."""
    sizes, a_steps, b_steps = batch
    matrix = tile // (tiles_m * tiles_n)
    tile_m, tile_n = locate(tile % (tiles_m * tiles_n), tiles_m, tiles_n, GROUP)
    return matrix, batch_offset(matrix, sizes, a_steps), batch_offset(matrix, sizes, b_steps), tile_m, tile_n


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
    trips = tl.cdiv(k, BLOCK_K)
    tl.assume(trips > 0)
    if PIECE_N:
        turns = tiles // tl.num_programs(0)
    else:
        turns = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if LOOP else 1
    # One pipeline across tiles. With two accumulators, that would have each product wait for the last.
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
                extra = tl.dot(left, beside, extra, input_precision=PRECISION)
            total = tl.dot(left, right, total, input_precision=PRECISION)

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
                piece = tl.dot(left, narrow, piece, input_precision=PRECISION)
            store_tile(c_narrow, piece, matrix, row, column, m, n, C_VECTOR)
