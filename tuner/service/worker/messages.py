"""What passes between a worker and the process that tunes for it. None of it comes pickled from Redis."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from veritune.tuner.jobs.results import Result
from veritune.tuner.service.queue.models import Order

if TYPE_CHECKING:
    from veritune.tuner.lookup.kernel import Kernel


@dataclass(frozen=True)
class Setup:
    """`load` is called in the new process, and gives the only kernels that it will run."""

    load: Callable[[], Mapping[str, "Kernel"]]
    db: str | None = field(repr=False)
    rides_out_outages: bool = True


@dataclass(frozen=True)
class Tune:
    kernel: str  # A key of what `load` gave.
    order: Order


@dataclass(frozen=True)
class FindMisses:
    options: Mapping[str, Any]  # Fields for the orders.


@dataclass(frozen=True)
class Interrupt:
    """As Ctrl-C: once ends the search and stores its best, and twice drops the work."""

    presses: int


@dataclass(frozen=True)
class Ready:
    device: str
    arch: str
    is_gpu: bool
    compiler: str
    codes: dict[str, str]
    needs_gpu: list[str]


@dataclass(frozen=True)
class Ended:
    """The answer to `Tune`. With neither a result nor an error, it was interrupted."""

    result: Result | None = None
    error: Exception | None = None
    holds_gpu: bool = False  # The process has started CUDA, and only its end frees that memory.


@dataclass(frozen=True)
class Misses:
    """For each bucket, its shapes' orders by the id of their jobs. The most frequent come first."""

    buckets: list[dict[str, Order]]


@dataclass(frozen=True)
class Gone:
    """The process has ended. `error` is why it would not start, if it said."""

    cause: str
    error: Exception | None = None
