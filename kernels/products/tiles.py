"""Device code that matmul's kernels share: where a tile lies, and how it is stored."""

import triton
import triton.language as tl


@triton.jit
def multiple(size: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """`size` unchanged, but now the compiler can see what divides it."""
    return size // OF * OF


@triton.jit
def along_last(one: tl.tensor, other: tl.tensor, WANTED: tl.constexpr = True) -> tl.tensor:
    """The sum of two offsets, with neighbouring threads on neighbouring columns if WANTED.

    Where no axis is provably contiguous, Triton may lay threads down the rows. The hint needs an operation to
    sit on, and with an alignment of one element it widens no access.
    """
    offsets = one + other
    if WANTED:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 1]), [1, min(2, offsets.shape[1])])
    return offsets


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
    """Where an operand's matrix starts. `sizes` leaves out the outermost axis of the batch."""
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
    """Writes `values` into contiguous (m, n) matrices. c is a descriptor, or a pointer and VECTOR divides n.

    A wide tile goes in strips: they take less shared memory, or fewer addresses in registers.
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
