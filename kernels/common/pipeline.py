"""How matmul and conv2d load their tiles.

On the host, a config's tiles and pipeline stages are cut down to what the GPU can hold. In device code, two
hints let the compiler make loads wide and coalesced.
"""

import torch
import triton
import triton.language as tl

import veritune as vt

# Shared memory that the pipeline's barriers and the driver take from each program.
_RESERVED_BYTES = 1024


def stages_fit(stages: int, stage_bytes: int, shared_memory: int) -> bool:
    return stages * stage_bytes + _RESERVED_BYTES <= shared_memory


def stages_that_fit(wanted: int, stage_bytes: int, shared_memory: int) -> int:
    """Cuts `wanted` to the stages that shared memory holds, so one config serves large and small GPUs."""
    room = (shared_memory - _RESERVED_BYTES) // stage_bytes
    if room < 1:
        raise vt.NotApplicable(
            f"This config's tiles need {stage_bytes} bytes of shared memory, and {shared_memory} are free."
        )
    return min(wanted, room)


def block_depth(elements: int, dtype: torch.dtype) -> int:
    """A tile's depth for this dtype. A config gives it for 16 bits; float32 takes half as much."""
    return max(16, elements * 2 // dtype.itemsize)


def smaller_tile(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """Halves a tile until a thread has at most 64 results, for loops that hold operands in registers."""
    while rows * columns > 64 * 32 * warps:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns


@triton.jit
def multiple(size: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Rounds down to a multiple of OF. A size is usually one already, and this shows the compiler so."""
    return size // OF * OF


@triton.jit
def along_last(one: tl.tensor, other: tl.tensor, WANTED: tl.constexpr = True) -> tl.tensor:
    """Adds two offsets. If WANTED, it also tells Triton to put neighbouring threads on neighbouring columns.

    Where no axis is provably contiguous, Triton may lay threads down the rows. The hint must be attached to
    an operation, hence the addition. It claims an alignment of one element, so it widens no access.
    """
    offsets = one + other
    if WANTED:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 1]), [1, min(2, offsets.shape[1])])
    return offsets


@triton.jit
def _sum_with_no_hint(one: tl.tensor, other: tl.tensor, WANTED: tl.constexpr = True) -> tl.tensor:
    return one + other


# The contiguity that `along_last` claims is false. Triton 3.9 relies on it: a thread that holds two columns
# takes the second's address to follow the first's, and reads the wrong element. That release lays threads
# along the last axis by itself. So matmul and conv2d have other code, and other fingerprints, from 3.9 on.
if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
    along_last = _sum_with_no_hint
