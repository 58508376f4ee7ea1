"""A job's options, checked before anything runs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.tuner.jobs.narrowing import parse_narrowing
from veritune.tuner.jobs.results import Progress

TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Options:
    """The arguments of `vt.tune`, which describes them, and the text of VERITUNE_BUCKETS as `buckets`.

    A job may overrun `seconds` to get a winner. At its `deadline`, a time of the monotonic clock, it is
    cancelled with or without one. If its workload `is_split_off` from a sweep, `space` may name values that
    only the others have.
    """

    dtype: object = None
    device: object = None
    trials: int | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    cache: Any = "cold"
    retune: bool = False
    exhaustive: bool = False
    sampler: Any = None
    progress: Callable[[Progress], None] | None = None
    buckets: str | None = field(default_factory=settings.buckets)
    deadline: float | None = None
    space: Any = None
    is_split_off: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "space", parse_narrowing(self.space))
        for name, kind in (("trials", Integral), ("seconds", Real), ("timeout", Real)):
            value: Any = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value < math.inf):
                whole = "whole " if kind is Integral else ""
                raise InputError(f"{name} must be a positive {whole}number, not {value!r}.")
        seed: Any = self.seed
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
            raise InputError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
        if self.cache not in ("cold", "warm"):
            raise InputError(f'cache must be "cold" or "warm", not {self.cache!r}.')
        if not (self.progress is None or callable(self.progress)):
            raise InputError(f"progress must be a function of one argument, not {self.progress!r}.")
        if self.exhaustive and self.trials is not None:
            raise InputError("exhaustive tries every config, so it cannot be given with trials.")

    def with_share(self, seconds: float) -> "Options":
        """For a job that gets a share of the time. It keeps the timeout, as a compile takes no less."""
        return self if self.seconds is None else replace(self, seconds=seconds, timeout=self.timeout_s)

    @property
    def seconds_to_deadline(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    @property
    def seconds_to_share(self) -> float:
        """The time to plan for, which leaves room to overrun it before the deadline."""
        return min(self.seconds or math.inf, 0.75 * self.seconds_to_deadline)

    @property
    def timeout_s(self) -> float:
        """A hang is waited for twice, so a short job gets a short timeout."""
        return float(self.timeout or min(TIMEOUT_S, max(2.0, (self.seconds or math.inf) / 5)))
