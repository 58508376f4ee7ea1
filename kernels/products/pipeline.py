"""How a pipeline of tiles fits into shared memory."""

import torch

import veritune as vt
from veritune.kernels.gpus import gpu_of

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


def can_launch_early(tensor: torch.Tensor) -> bool:
    """Whether a kernel may start while the one before it ends: Hopper's programmatic dependent launch."""
    return tensor.device.type != "cpu" and gpu_of(tensor.device).capability >= 90


def early_launch(is_early: bool) -> dict[str, bool]:
    """Options for a kernel that, given EARLY, waits for the one before it. Other backends lack the second."""
    return {"EARLY": True, "launch_pdl": True} if is_early else {"EARLY": False}


def block_depth(elements: int, dtype: torch.dtype) -> int:
    """A config gives a tile's depth for 16-bit inputs. float32 takes half, and so the same memory."""
    return max(16, elements * 2 // dtype.itemsize)


def smaller_tile(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """At most 64 results for a thread: for loops whose operands need registers too, as full float32's do."""
    while rows * columns > 64 * 32 * warps:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns
