"""Tuning the calls that missed, the most frequent first."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.misses import MissedShape, summed
from veritune.storage.selection import Selection
from veritune.storage.values import dtype_name, key_of, words
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.call import Call, tensors_in
from veritune.tuner.jobs import unserved
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Interrupted, Result
from veritune.tuner.jobs.sketched import rebuild
from veritune.tuner.jobs.tuning import run_tuning
from veritune.tuner.lookup.choice import Query
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import devices
from veritune.tuner.scope.devices import serving_device

# The most that one job is given, which holds them all in memory.
_CALLS, _BYTES = 16, 1 << 29


class MissTuner:
    """Afterwards it has the `results`, and in `left` each miss that it could not try, with the reason."""

    def __init__(self, database: Database, options: Options) -> None:
        self._database, self._options = database, replace(options, dtype=None, device=None)
        self._dtype = options.dtype and dtype_name(options.dtype)
        self._device, self._is_device_named = serving_device(options.device), options.device is not None
        self._deadline = time.monotonic() + (options.seconds or math.inf)
        self.results: list[Result] = []
        self.left: list[str] = []

    def waiting(self, kernel: str | None) -> list[MissedShape]:
        misses = summed(self._database, Selection(kernel))
        return [each for each in misses if not each.is_tuned and self._dtype in (None, each.last.scope.dtype)]

    def is_for_this_device(self, missed: MissedShape) -> bool:
        return unserved.is_from(missed.last, devices.describe(self._device_for(missed)))

    def _device_for(self, missed: MissedShape) -> torch.device:
        return self._device if missed.last.scope.sm_count or self._is_device_named else torch.device("cpu")

    def tune(self, kernel: Kernel, misses: Sequence[MissedShape]) -> None:
        """One shape of each bucket at a time: its winner mostly serves the others."""
        waiting = list(misses)
        while waiting:
            if self.results and time.monotonic() > self._deadline:
                self.left.append(f"Time ran out before {len(waiting)} of {kernel.name}'s misses.")
                return
            if batch := list(self._next_batch(kernel, waiting)):
                self._run(kernel, batch, len(batch) / (len(batch) + len(waiting)))

    def _next_batch(self, kernel: Kernel, waiting: list[MissedShape]) -> Iterator[tuple[MissedShape, Call]]:
        buckets, size = set[Hashable](), 0
        device = self._device_for(waiting[0])
        for missed in [each for each in waiting if self._device_for(each) == device]:
            bucket = unserved.bucket_key(kernel, missed.last)
            if bucket in buckets:
                continue
            waiting.remove(missed)
            if unserved.has_winner(self._database, kernel, missed.last, devices.describe(device)):
                continue
            try:
                call = rebuild(kernel.declaration, missed.last, device)
                _expect_the_same(kernel, call, missed)
            except InputError as error:
                self._leave(missed, error)
                continue
            yield missed, call
            buckets.add(bucket)
            size += sum(tensor.untyped_storage().nbytes() for tensor in tensors_in([call.args, call.kwargs]))
            if len(buckets) >= _CALLS or size >= _BYTES:
                return

    def _run(self, kernel: Kernel, batch: list[tuple[MissedShape, Call]], share: float) -> None:
        options = self._options
        if options.seconds is not None:
            seconds = max((self._deadline - time.monotonic()) * share, 1.0)
            options = replace(options, seconds=seconds, timeout=options.timeout_s)
        try:
            self.results += run_tuning(kernel, [call for _, call in batch], options, self._database)
        except KeyboardInterrupt as interrupt:
            raise Interrupted([*self.results, *getattr(interrupt, "results", ())]) from None
        except InputError as error:  # One call that the reference refuses must not hold up the rest.
            if len(batch) == 1:
                self._leave(batch[0][0], error)
            for each in batch if len(batch) > 1 else ():
                self._run(kernel, [each], share / len(batch))

    def _leave(self, missed: MissedShape, error: InputError) -> None:
        where = f"{missed.last.scope.kernel} at {words(missed.last.shape)}"
        self.left.append(f"{where} is not tuned: {str(error).rstrip('.')}.")


def _expect_the_same(kernel: Kernel, call: Call, missed: MissedShape) -> None:
    try:
        question: Query = kernel.query(call)
    except Exception as error:
        raise InputError(f"the kernel refuses its arguments: {one_line(error)}") from None
    ours, theirs = question.scope.arguments, missed.last.scope.arguments
    if ours != theirs or key_of(question.shape) != key_of(missed.last.shape):
        raise InputError("its arguments now make another shape or layout")
