"""How a pipeline of tiles fits into shared memory."""

import torch

import veritune as vt

# For the pipeline's barriers, and what the driver keeps of each program's share.
_RESERVED_BYTES = 1024


def stages_fit(stages: int, stage_bytes: int, shared_memory: int) -> bool:
    return stages * stage_bytes + _RESERVED_BYTES <= shared_memory


def stages_that_fit(wanted: int, stage_bytes: int, shared_memory: int) -> int:
    """`wanted`, or as many as there is room for. So one default serves large and small GPUs."""
    room = (shared_memory - _RESERVED_BYTES) // stage_bytes
    if room < 1:
        raise vt.NotApplicable(
            f"This config's tiles need {stage_bytes} bytes of shared memory, and {shared_memory} are free."
        )
    return min(wanted, room)


def block_depth(elements: int, dtype: torch.dtype) -> int:
    """A config gives a tile's depth for 16-bit inputs. float32 takes half, and so the same memory."""
    return max(16, elements * 2 // dtype.itemsize)


def smaller_tile(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """At most 64 results for a thread: for loops whose operands need registers too, as full float32's do."""
    while rows * columns > 64 * 32 * warps:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns
