"""Telling the caller where a job stands."""

import itertools
import math
import threading
import time
from collections.abc import Sequence

from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Progress
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Trial

_TYPICAL_TRIALS, _COUNTED = 120, 20_000


class Reporter:
    def __init__(self, options: Options, workloads: int) -> None:
        self._options, self._workloads = options, workloads
        self._began, self._lock = time.monotonic(), threading.Lock()
        self._number = 0

    def begin(self, workload: Workload, number: int, done: int, total: int | None = None) -> None:
        if self._options.progress is None:
            return
        space = workload.space
        size = space.bound if space.bound > _COUNTED else sum(1 for _ in itertools.islice(space, _COUNTED))
        self._size = total or size + (workload.default not in space)
        self._is_exact = bool(total or self._options.trials or self._options.exhaustive)
        self._workload, self._number, self._since, self._done_before = (
            workload,
            number,
            time.monotonic(),
            done,
        )

    def tell(self, stage: str, trials: Sequence[Trial], best: Trial | None) -> None:
        if self._options.progress is None:
            return
        done, now = len(trials), time.monotonic()
        planned = self._options.trials or (
            self._size if self._is_exact else max(_TYPICAL_TRIALS, done * 5 // 4)
        )
        expected = done if stage == "finalists" else max(done, min(planned, self._size))
        left = None
        if done > self._done_before:
            here = (now - self._since) / (done - self._done_before) * (expected - done)
            left = here + (now - self._began + here) / self._number * (self._workloads - self._number)
            left = max(0.0, min(left, (self._options.seconds or math.inf) - (now - self._began)))
        rejected = sum(trial.status not in ("ok", "skipped") for trial in trials)
        workload = self._workload
        with self._lock:
            self._options.progress(
                Progress(
                    workload.kernel.name,
                    workload.shape,
                    self._number,
                    self._workloads,
                    stage,
                    done,
                    expected,
                    rejected,
                    best,
                    left,
                )
            )
