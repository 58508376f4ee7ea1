"""Arithmetic on sizes. Triton's own helpers cost microseconds a call on the host."""

import veritune as vt

Ints = tuple[int, ...]
INT32_MAX = 2**31 - 1


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def ceil_pow2(size: int) -> int:
    """The top of a size's pow2 bucket, and at least 1. What depends on this alone holds across the bucket."""
    return 1 << max(size - 1, 0).bit_length()


def floor_pow2(size: int) -> int:
    """At least 1."""
    return 1 << max(size.bit_length() - 1, 0)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def grid_size(programs: int) -> int:
    """A count of programs for a grid's first axis, the only one that goes past 65535."""
    if programs > INT32_MAX:
        raise vt.NotApplicable(
            f"This config needs {programs} programs, and a launch has at most {INT32_MAX}."
        )
    return programs
