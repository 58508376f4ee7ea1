"""What every launcher needs: the properties of the GPU, and arithmetic on block and grid sizes.

The arithmetic is plain Python because Triton's own helpers cost microseconds a call on the host.
"""

import functools
from typing import NamedTuple

import torch
import triton

import veritune as vt

Ints = tuple[int, ...]

INT32_MAX = 2**31 - 1
MOST_SHARED_MEMORY = 227 * 1024  # The most that any GPU has. On a smaller one, a launch cuts its config.
FULL_WAVE = 128  # About one program for each multiprocessor of a large GPU.


class Gpu(NamedTuple):
    """The properties of a GPU that a launch is fitted to."""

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
    shared = found.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Gpu(found.multi_processor_count, shared, 10 * found.major + found.minor)


def _without_gpu() -> Gpu:
    """The interpreter's GPU. It runs every algorithm, and is so small that persistent programs must loop."""
    return Gpu(4, MOST_SHARED_MEMORY, 90)


def can_launch_early(device: torch.device) -> bool:
    """Whether a kernel may start before the previous one ends, by Hopper's programmatic dependent launch."""
    return gpu_of(device).capability >= 90 and not triton.knobs.runtime.interpret


def early_launch(is_early: bool) -> dict[str, bool]:
    """Launch options for a kernel that may start early, and that then waits for the previous one itself.

    `launch_pdl` is left out when it is off, because only the CUDA backend knows that option.
    """
    return {"EARLY": True, "launch_pdl": True} if is_early else {"EARLY": False}


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def ceil_pow2(size: int) -> int:
    """Rounds up to a power of two, at least 1.

    That is the top of the size's pow2 bucket, so what is decided from it holds for the whole bucket.
    """
    return 1 << max(size - 1, 0).bit_length()


def floor_pow2(size: int) -> int:
    """Rounds down to a power of two, at least 1."""
    return 1 << max(size.bit_length() - 1, 0)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def grid_size(programs: int) -> int:
    """Checks a number of programs for a grid's first axis, the only axis that may exceed 65535."""
    if programs > INT32_MAX:
        raise vt.NotApplicable(
            f"This config needs {programs} programs, and a launch has at most {INT32_MAX}."
        )
    return programs
