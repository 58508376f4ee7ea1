"""What a launcher needs to know of the GPU that it launches on."""

import functools
from typing import NamedTuple

import torch
import triton

MOST_SHARED_MEMORY = 227 * 1024  # Of any GPU. A launch cuts what a smaller one cannot hold.
FULL_WAVE = 128  # About one program for each multiprocessor of a large GPU.


class Gpu(NamedTuple):
    multiprocessors: int
    shared_memory: int  # The most that one program may use, in bytes.
    capability: int  # NVIDIA's, as 90 for sm_90; 0 on any other GPU.


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _without_gpu()
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(found.multi_processor_count, 64 * 1024, 0)
    shared = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(found.multi_processor_count, shared, 10 * found.major + found.minor)


def _without_gpu() -> Gpu:
    """For the interpreter: able to run everything, and so small that persistent programs have to loop."""
    return Gpu(4, MOST_SHARED_MEMORY, 90)


def can_launch_early(device: torch.device) -> bool:
    """Whether a kernel may start while the one before it ends: Hopper's programmatic dependent launch."""
    return gpu_of(device).capability >= 90 and not triton.knobs.runtime.interpret


def early_launch(is_early: bool) -> dict[str, bool]:
    """Options for a kernel that, given EARLY, waits for the one before it. Other backends lack the second."""
    return {"EARLY": True, "launch_pdl": True} if is_early else {"EARLY": False}
