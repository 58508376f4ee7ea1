"""Letting one workload's finalists compile and be checked while the next workload is searched."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.workloads import Workload

MOST_AT_ONCE = 3
_SMALL_BYTES = 1 << 29  # Larger workloads do not share the GPU's memory.


class Overlap:
    """Unless `is_allowed`, each workload ends before the next begins."""

    def __init__(self, threads: ThreadPoolExecutor, *, is_allowed: bool) -> None:
        self._threads, self._is_allowed = threads, is_allowed
        self._started: dict[Future[Result], Workload] = {}

    def make_room_for(self, workload: Workload) -> None:
        _wait(ending for ending, other in self._started.items() if not self._may_overlap(workload, other))
        _wait(list(self._started)[:-MOST_AT_ONCE])

    def start(self, workload: Workload, conclude: Callable[[], Result]) -> Future[Result]:
        self._started[ending := self._threads.submit(conclude)] = workload
        return ending

    def finish(self) -> None:
        _wait(self._started)

    def _may_overlap(self, one: Workload, other: Workload) -> bool:
        # In one bucket, the later workload must be timed against the earlier one's winner.
        is_one_bucket = (one.scope.id, one.bucket) == (other.scope.id, other.bucket)
        return self._is_allowed and not is_one_bucket and max(one.nbytes, other.nbytes) < _SMALL_BYTES


def _wait(futures: Iterable[Future[Result]]) -> None:
    futures = list(futures)
    while wait(futures, timeout=0.1).not_done:
        pass  # In short waits, so that Ctrl-C is heard.
    for future in futures:
        future.result()
