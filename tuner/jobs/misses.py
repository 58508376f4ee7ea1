"""Tuning the calls that missed, the most frequent first. The queue picks its misses by the same rules."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.misses import MissedShape, summed
from veritune.storage.records import Miss, Scope
from veritune.storage.selection import Selection
from veritune.storage.values import dtype_name, key_of, words
from veritune.storage.wording import listing
from veritune.tuner.budget import LEAST_SHARE_S, Budget
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.declare.call import Call, tensors_in
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.rebuild import rebuild
from veritune.tuner.jobs.results import Result, kept_on_ctrl_c
from veritune.tuner.lookup.choice import applies
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import devices
from veritune.tuner.scope.conditions import is_attribute
from veritune.tuner.scope.devices import Device, serving_device

# A job holds all its calls in memory, so it is given no more than this.
_CALLS, _BYTES = 16, 1 << 29


class MissTuner:
    """Tunes misses in batches. It gathers the `results`, and in `left` why it could not try the others."""

    def __init__(self, database: Database, options: Options) -> None:
        self._database, self._options = database, replace(options, dtype=None, device=None)
        self._dtype = options.dtype and dtype_name(options.dtype)
        self._device, self._is_device_named = serving_device(options.device), options.device is not None
        self._budget = Budget(options.seconds)
        self.results: list[Result] = []
        self.left: list[str] = []

    def waiting(self, kernel: str | None) -> list[MissedShape]:
        misses = summed(self._database, Selection(kernel))
        return [each for each in misses if not each.is_tuned and self._dtype in (None, each.last.scope.dtype)]

    def is_for_this_device(self, missed: MissedShape) -> bool:
        return is_from(missed.last, devices.describe(self._device_for(missed)))

    def _device_for(self, missed: MissedShape) -> torch.device:
        return self._device if missed.last.scope.sm_count or self._is_device_named else torch.device("cpu")

    def tune(self, kernel: Kernel, misses: Sequence[MissedShape]) -> None:
        """Takes one shape of each bucket at a time, because its winner usually serves the others."""
        waiting = list(misses)
        while waiting:
            if self.results and self._budget.is_spent:
                self.left.append(f"Time ran out before {len(waiting)} of {kernel.name}'s misses.")
                return
            if batch := list(self._next_batch(kernel, waiting)):
                self._run(kernel, batch, len(batch) + len(waiting))

    def _next_batch(self, kernel: Kernel, waiting: list[MissedShape]) -> Iterator[tuple[MissedShape, Call]]:
        buckets, size = set[Hashable](), 0
        device = self._device_for(waiting[0])
        for missed in [each for each in waiting if self._device_for(each) == device]:
            bucket = bucket_key(kernel, missed.last, self._options.buckets)
            if bucket in buckets:
                continue
            waiting.remove(missed)
            if has_winner(self._database, kernel, missed.last, devices.describe(device)):
                continue
            try:
                miss = missed.last
                expect_the_same_settings(kernel, miss)
                scope = miss.scope
                call = rebuild(
                    kernel.declaration, miss.call, miss.shape, scope.dtype, device, scope.arguments
                )
                _expect_the_same_call(kernel, call, missed)
            except InputError as error:
                self._leave(missed, error)
                continue
            yield missed, call
            buckets.add(bucket)
            size += sum(tensor.untyped_storage().nbytes() for tensor in tensors_in([call.args, call.kwargs]))
            if len(buckets) >= _CALLS or size >= _BYTES:
                return

    def _run(self, kernel: Kernel, batch: list[tuple[MissedShape, Call]], misses_left: int) -> None:
        from veritune.tuner.jobs.tune import run_tuning  # It imports Optuna, which `submit` does not need.

        share = max(self._budget.seconds_for(len(batch), of=misses_left), LEAST_SHARE_S)
        calls, options = [call for _, call in batch], self._options.with_share(share)
        try:
            with kept_on_ctrl_c(self.results):
                self.results += run_tuning(kernel, calls, options, self._database)
        except InputError as error:  # One call that the reference refuses must not hold up the rest.
            if len(batch) == 1:
                self._leave(batch[0][0], error)
                return
            for each in batch:
                self._run(kernel, [each], misses_left)

    def _leave(self, missed: MissedShape, error: InputError) -> None:
        where = f"{missed.last.scope.kernel} at {words(missed.last.shape)}"
        self.left.append(f"{where} is not tuned: {str(error).rstrip('.')}.")


def _expect_the_same_call(kernel: Kernel, call: Call, missed: MissedShape) -> None:
    try:
        query = kernel.query(call)
    except Exception as error:
        raise InputError(f"the kernel refuses its arguments: {one_line(error)}") from None
    ours, theirs = query.scope.arguments, missed.last.scope.arguments
    for name in sorted(name for name, _ in theirs.items() - ours.items() if is_attribute(name)):
        raise InputError(f'inputs cannot make "{name}" as {theirs[name]}. Give vt.tune real arguments')
    if not resolve.holds_under(missed.last, query.value_of):
        raise InputError("it was called with other objects than `inputs` makes. Give vt.tune real arguments")
    if ours != theirs or key_of(query.shape) != key_of(missed.last.shape):
        raise InputError("its arguments now make another shape or layout")


def expect_the_same_settings(kernel: Kernel, miss: Miss) -> None:
    """A winner under this process's settings would not serve the one that missed under others."""
    ours = kernel.readings.of_process()
    differing = {name for name, _ in ours.settings.items() ^ miss.scope.conditions.items()}
    for name, text in miss.assumed_values.items():
        differing |= set() if kernel.readings.value_of(name, ours.implied) in (None, text) else {name}
    if miss.scope.code == kernel.code.digest and differing:
        names = listing(sorted(differing))
        raise InputError(f"it was called with other settings ({names}). Tune it in a process that has those")


def is_from(miss: Miss, device: Device) -> bool:
    return miss.scope.hardware == device.hardware


def scope_here(kernel: Kernel, miss: Miss, device: Device) -> Scope:
    """A miss's scope with this machine's code and compiler, which need not be the ones that missed."""
    code, scope = kernel.code, miss.scope
    settings = scope.conditions if scope.code == code.digest else kernel.readings.of_process().settings
    return scope.replaced(code=code.digest, compiler=code.compiler_version(device), conditions=settings)


def has_winner(database: Database, kernel: Kernel, miss: Miss, device: Device) -> bool:
    entries = database.holding(scope_here(kernel, miss, device), miss.shape, kernel.judge_id)
    entries = [entry for entry in entries if resolve.holds_under(miss, entry.assumed_values.get)]
    return any(resolve.served(e) and applies(kernel.declaration, e.config, miss.shape) for e in entries)


def bucket_key(kernel: Kernel, miss: Miss, rule: str | None) -> Hashable:
    """A key that is equal for misses which one winner will usually serve. `rule` is `Options.buckets`."""
    bucket = kernel.declaration.buckets.of(miss.shape, override_rule(rule))
    scope = miss.scope
    return kernel.name, scope.hardware, key_of(scope.arguments), key_of(scope.conditions), key_of(bucket)
