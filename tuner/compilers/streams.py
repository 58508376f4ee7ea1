"""Ties the streams that a kernel launches on to the default one, on which a job fills memory and times.

A non-blocking stream neither waits for the default stream nor holds it up. So a kernel there could start
before its output is poisoned, and its time would not be counted.
"""

import sys
from typing import Any

_DEFAULTS = (0, 1, 2)  # The null, the legacy and the per-thread stream, which CUDA keeps in order itself.
# By handle, each with what must live until it is joined: its owner, and the memory that it may be using.
_followed: dict[int, list[object]] = {}


def follow(stream: Any = None, using: object = None) -> None:
    """Has a stream of CuPy's, or else torch's current one, wait for the default stream's work so far."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return
    handle = cuda.current_stream().cuda_stream if stream is None else stream.ptr
    is_capturing = cuda.is_current_stream_capturing if stream is None else stream.is_capturing
    if handle not in _DEFAULTS and not is_capturing():
        cuda.ExternalStream(handle).wait_stream(cuda.default_stream())
        _followed.setdefault(handle, []).extend([stream, using])


def join() -> None:
    """Has the default stream wait for all that were followed. They still run beside each other."""
    while _followed:
        cuda, (handle, _kept) = sys.modules["torch"].cuda, _followed.popitem()
        cuda.default_stream().wait_stream(cuda.ExternalStream(handle))
