"""The typical size of a tensor's elements, which a mask such as -1e9 must not be taken for."""

import math
from collections.abc import Iterator

import torch

_PIECE = 1 << 24  # elements at a time, so that a huge result needs no huge temporaries


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)


def _sizes_below(tensor: torch.Tensor, limit: float) -> Iterator[torch.Tensor]:
    for (piece,) in pieces(tensor):
        size = piece.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32).abs()
        yield torch.where(size < limit, size, 0.0)


def ordinary_limit(tensor: torch.Tensor) -> float:
    """Elements are ordinary below this size. Those of nearly one size, far above all others, are not."""

    def largest(limit: float) -> float:
        return max((float(size.max()) for size in _sizes_below(tensor, limit) if size.numel()), default=0.0)

    top = largest(math.inf)
    return 0.9 * top if 0 < 8 * largest(0.9 * top) < top else math.inf


def typical_size(tensor: torch.Tensor) -> float:
    """The RMS, with all but the ordinary elements taken as zero."""
    sizes = _sizes_below(tensor, ordinary_limit(tensor))
    norm = math.hypot(*(float(torch.linalg.vector_norm(size, dtype=torch.float64)) for size in sizes))
    return norm / math.sqrt(max(tensor.numel(), 1)) if math.isfinite(norm) else 0.0
