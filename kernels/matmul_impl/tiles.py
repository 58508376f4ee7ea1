"""Device code that matmul's algorithms share: finding a program's tile, and storing it."""

import triton
import triton.language as tl

from veritune.kernels.common.pipeline import multiple


@triton.jit
def locate(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr = 8
) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile, from its number within one matrix.

    Programs that run together cover GROUP rows of tiles, so that they share their loads in L2.
    """
    group = tile // tiles_n // GROUP
    rows = tl.minimum(tiles_m - group * GROUP, GROUP) if GROUP > 1 else 1
    within = tile - group * GROUP * tiles_n
    return group * GROUP + within % rows, within // rows


@triton.jit
def batch_offset(matrix: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offset of one matrix of an operand. `sizes` leaves out the outermost axis of the batch."""
    offset = 0
    for axis in tl.static_range(len(sizes)):
        offset += matrix % sizes[axis] * strides[axis]
        matrix //= sizes[axis]
    return offset + matrix * strides[len(sizes)]


@triton.jit
def store_tile(
    c: tl.tensor,
    values: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    VECTOR: tl.constexpr,
) -> None:
    """Stores a tile into c, which holds contiguous (m, n) matrices.

    c is a pointer, and VECTOR divides n; or c is a descriptor, and VECTOR is None. A wide tile is stored in
    strips, which take less shared memory, or fewer addresses in registers.
    """
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    STRIP: tl.constexpr = c.block_shape[2] if VECTOR is None else 32 * VECTOR
    if WIDTH > STRIP:
        left, right = values.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        store_tile(c, left, matrix, row, column, m, n, VECTOR)
        store_tile(c, right, matrix, row, column + WIDTH // 2, m, n, VECTOR)
    elif VECTOR is None:
        c.store([matrix, row, column], values.to(c.dtype).reshape(1, HEIGHT, WIDTH))
    else:
        n = multiple(n, VECTOR)
        rows, columns = row + tl.arange(0, HEIGHT), column + tl.arange(0, WIDTH)
        starts = c + (matrix.to(tl.int64) * m + rows) * n
        mask = (rows < m)[:, None] & (columns < n)[None, :]
        tl.store(starts[:, None] + columns[None, :], values.to(c.dtype.element_ty), mask)
