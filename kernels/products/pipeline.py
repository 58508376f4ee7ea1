"""How a pipeline of tiles fits into shared memory."""

import torch

import veritune as vt
from veritune.kernels.gpus import gpu_of

# For the pipeline's barriers, and what the driver keeps of each program's share.
_RESERVED_BYTES = 1024


def stages_that_fit(wanted: int, stage_bytes: int, shared_memory: int) -> int:
    """`wanted`, or as many as there is room for. So one default serves large and small GPUs."""
    room = (shared_memory - _RESERVED_BYTES) // stage_bytes
    if room < 1:
        raise vt.NotApplicable(
            f"This config's tiles need {stage_bytes} bytes of shared memory, and {shared_memory} are free."
        )
    return min(wanted, room)


def early_launch(tensor: torch.Tensor) -> dict[str, bool]:
    """Options that let a kernel start while the one before it ends, where the GPU can. It takes `EARLY`."""
    can = tensor.device.type != "cpu" and gpu_of(tensor.device).capability >= 90
    return {"EARLY": True, "launch_pdl": True} if can else {"EARLY": False}


def block_depth(elements: int, dtype: torch.dtype) -> int:
    """A config gives a tile's depth for 16-bit inputs. float32 takes half, and so the same memory."""
    return max(16, elements * 2 // dtype.itemsize)
