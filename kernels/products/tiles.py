"""Device code that matmul's kernels share: where a tile lies, and how it is stored."""

import triton
import triton.language as tl

# Programs that run together cover this many rows of tiles, so that they share their loads in L2.
_GROUP = tl.constexpr(8)


@triton.jit
def multiple(size: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """`size` unchanged, but now the compiler can see what divides it."""
    return size // OF * OF


@triton.jit
def locate(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile, from its number within one matrix."""
    group = tile // tiles_n // _GROUP
    rows = tl.minimum(tiles_m - group * _GROUP, _GROUP)
    within = tile - group * _GROUP * tiles_n
    return group * _GROUP + within % rows, within // rows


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
    """Writes `values` into contiguous (m, n) matrices. VECTOR divides n."""
    n = multiple(n, VECTOR)
    rows, columns = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
    starts = c + (matrix.to(tl.int64) * m + rows) * n
    mask = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(starts[:, None] + columns[None, :], values.to(c.dtype.element_ty), mask)
