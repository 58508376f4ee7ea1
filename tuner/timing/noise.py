"""Whether one config is really faster than another."""

import math
import statistics
from collections.abc import Sequence

# The standard error of a median, from the median absolute deviation of normal noise.
_ERROR_PER_MAD = 1.4826 * 1.2533


def beats(times: Sequence[float], others: Sequence[float], floor: float) -> bool:
    """Whether `times` are lower, round for round, by more than three standard errors and than `floor`."""
    gains = [math.log(max(other, 1e-3) / max(time, 1e-3)) for time, other in zip(times, others, strict=False)]
    gain = statistics.median(gains)
    if len(gains) < 3:
        return gain > 10 * floor  # Too few rounds to know the noise.
    spread = statistics.median(abs(each - gain) for each in gains)
    return gain > max(floor, 3 * _ERROR_PER_MAD * spread / math.sqrt(len(gains)))
