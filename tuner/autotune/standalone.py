"""An autotuned function with `inputs`, as a kernel for `tune`, `check`, `verify`, `warmup` and `submit`.

`inputs` takes the place of the program. Each launch that it makes is surveyed as a real one would be, so its
entry is the one that the program looks up. With no program to watch, every input may be read again.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.formats.imported import size_names
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, dtype_name, key_of, words
from veritune.storage.wording import listing
from veritune.tuner.autotune import autotuner
from veritune.tuner.autotune.checks import (
    Inputs,
    expect_launch,
    followed_by_heuristics,
    own_generators,
    portable_call,
    with_heuristics,
)
from veritune.tuner.autotune.kernel import (
    AutotunedCall,
    KernelOptions,
    Launch,
    config_digest,
    stored_config,
    triton_arguments,
    unpruned_kernel,
)
from veritune.tuner.budget import LEAST_SHARE_S, Budget
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.call import Call, call_by_name
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.declare.sizes import sizes_among, sizes_of
from veritune.tuner.jobs.narrowing import allows
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs, Stored
from veritune.tuner.jobs.results import Progress, Report, Result, Verification, kept_on_ctrl_c
from veritune.tuner.lookup.choice import Lookup
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import devices
from veritune.tuner.scope.conditions import dead_inputs_in

if TYPE_CHECKING:
    from veritune.tuner.autotune.job import Dispute
    from veritune.tuner.jobs.workload import Workload

_Outcome = TypeVar("_Outcome", Result, Report)


@dataclass(frozen=True)
class _Surveyed:
    """A launch that is ready for a job: the kernel with its checks, the call, and the job's options.

    With a `dispute`, the kernel leaves out the configs that lose it.
    """

    kernel: Kernel
    call: Call
    options: Options
    notes: list[str]
    dispute: "Dispute | None"

    def completed(self, outcome: _Outcome, by_sizes: "Workload | None") -> _Outcome:
        """Adds its notes to a job's outcome, and for sizes, the command that reproduces each rejection."""
        from veritune.tuner.jobs.report import with_command

        trials = [with_command(trial, by_sizes) if by_sizes else trial for trial in outcome.trials]
        return replace(outcome, trials=trials, notes=[*outcome.notes, *self.notes])


class StandaloneKernel(KernelWithOwnJobs):
    """It is called as `inputs` says: with the Triton function's arguments, and `grid`.

    `decorated` is the autotuner, with any heuristics that are above it.
    """

    def __init__(self, decorated: Any, options: KernelOptions) -> None:
        assert options.inputs is not None
        self._tuner, heuristics = autotuner.unwrap(decorated)
        self._complete = functools.partial(with_heuristics, heuristics, self._tuner.arg_names)
        self._inputs = followed_by_heuristics(options.inputs, heuristics, self._tuner.arg_names)
        self._options = replace(options, inputs=self._inputs)
        whole = unpruned_kernel(decorated)
        # Its declaration says which sizes there are. Its jobs run on other kernels, so it needs no configs.
        super().__init__(replace(whole.declaration, inputs=Inputs(self._inputs, {})), whole.snapshot)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tuner.run(*args, **kwargs)

    def lookup(self, /, *args: Any, **kwargs: Any) -> Lookup:
        return self._describe(Call(*args, **kwargs), None).lookup()

    def call_in(self, scope: Scope, shape: Shape, device: torch.device) -> Call | None:
        with contextlib.suppress(InputError, torch.OutOfMemoryError):
            return self._make_like(scope, shape, device, Options())
        return None

    def tune(self, given: Iterable[Any], options: Options, database: Database) -> list[Result]:
        from veritune.tuner.autotune.job import TuneOutcome, search_options, with_rejections
        from veritune.tuner.jobs.tune import run_tuning

        budget = Budget(options.seconds)
        results: list[Result] = []
        with kept_on_ctrl_c(results):
            for launch, by_sizes, own, left in self._launches(given, options):
                if isinstance(launch, Result):
                    results.append(launch)
                    continue
                own = own.with_share(max(budget.seconds_for(1, of=left), LEAST_SHARE_S))
                sizes = by_sizes.spec.sizes if by_sizes else None
                call = self._describe(launch, options.buckets, sizes).for_search()
                if options.space:  # The other configs must still count as new.
                    inside = (c for c in map(stored_config, self._tuner.configs) if allows(options.space, c))
                    call.offered = [config_digest(key_of(config)) for config in inside]
                if isinstance(found := _survey(call, launch, own), str):
                    results.append(Result(**_without_trials(call, found)))
                    continue
                [result] = run_tuning(
                    found.kernel, [found.call], search_options(call, found.options), database
                )
                if found.dispute is not None:
                    outcome = with_rejections(TuneOutcome(result), found.dispute, database)
                    assert outcome.store and outcome.result
                    outcome.store()
                    result = outcome.result
                results.append(found.completed(result, by_sizes))
        return results

    def check(
        self, given: Iterable[Any], options: Options, config: Config | None, quick: bool
    ) -> list[Report]:
        from veritune.tuner.jobs.check import run_checks

        reports: list[Report] = []
        for launch, by_sizes, own, _ in self._launches(given, options):
            if isinstance(launch, Result):
                continue
            call = self._describe(launch, options.buckets, by_sizes.spec.sizes if by_sizes else None)
            call.include_untimed()
            if isinstance(found := _survey(call, launch, own), str):
                reports.append(Report(is_complete=False, **_without_trials(call, found)))
                continue
            for report in run_checks(found.kernel, [found.call], found.options, config, quick=quick):
                losers = found.dispute.rejected if found.dispute and config is None else []
                trials = [*report.trials, *(t for t in losers if allows(own.space or {}, t.config))]
                reports.append(found.completed(replace(report, trials=trials), by_sizes))
        return reports

    def verify(
        self,
        stored: list[Stored],
        options: Options,
        sizes: Shape,
        calls: Sequence[Any],
        job: Callable[[Kernel, list[Stored], Call], list[Verification]],
    ) -> list[Verification]:
        device = devices.serving_device(options.device)
        found: list[Verification] = []
        for records in self._by_call(stored, devices.describe(device)):
            record = records[0]
            try:
                launch = self._launch_for(record, sizes, calls, device, options)
                call = self._describe(launch, options.buckets, sizes)
                # Verifying tries no other config, so those that were added must still count as new.
                call.offered = record.origin.configs if isinstance(record, Entry) else None
                surveyed = _survey(call, launch, options, dead_inputs_in(record.scope.conditions))
            except InputError as error:
                surveyed = str(error)
            if isinstance(surveyed, str):
                unchecked = functools.partial(Verification, status="unchecked", reason=surveyed)
                found += [unchecked(entry=each, shape=each.shape, config=each.config) for each in records]
            else:
                found += job(surveyed.kernel, records, surveyed.call)
        return found

    def _by_call(self, stored: list[Stored], device: devices.Device) -> list[list[Stored]]:
        """Groups the records that can be checked here by their calls. The newest entries come first."""
        current = self.code.digest, self.code.compiler_version(device)

        here: list[Any] = [
            each for each in stored if each.scope.is_imported or each.scope.hardware == device.hardware
        ]
        here.sort(key=lambda each: each.origin.created if isinstance(each, Entry) else "", reverse=True)

        def is_due(record: Entry | Revocation) -> bool:
            if (record.scope.code, record.scope.compiler) == current:
                return True
            return isinstance(record, Entry) and not any(resolve.supersedes(e, record) for e in here)

        groups = defaultdict(list)
        for each in filter(is_due, here):
            kind = each.scope.dtype, key_of(each.scope.arguments), dead_inputs_in(each.scope.conditions)
            groups[kind, key_of(each.shape)].append(each)
        return list(groups.values())

    # Making launches.

    def _launches(
        self, given: Iterable[Any], options: Options
    ) -> Iterator[tuple[Call | Result, "Workload | None", Options, int]]:
        """Each workload's launch or refusal, its form if given by sizes, its options, and the number left."""
        from veritune.tuner.jobs.building import build_workloads, job_device, make_specs
        from veritune.tuner.processes.device import processes_for

        workloads = list(given)
        by_sizes = [each for each in workloads if isinstance(each, Mapping)]
        built: Iterator[Any] = iter(())
        if by_sizes or not workloads:  # A mistake in any of them is found first, as for a declared kernel.
            specs, name = make_specs(self, by_sizes, options)
            with processes_for(self, name, budget := Budget()) as processes:
                built = iter(build_workloads(self, specs, processes, options, budget))
        for number, workload in enumerate(workloads, 1):

            def tell(step: Progress, number: int = number) -> None:
                assert options.progress is not None
                options.progress(replace(step, number=number, workloads=len(workloads)))

            device = devices.serving_device(job_device(options))
            made: Any = None
            if not isinstance(workload, Mapping):
                launch: Call | Result = self._real_launch(workload, device, options)
            elif not isinstance(launch := (made := next(built)), Result):
                launch = self._make(made.spec.sizes, made.spec.dtype, device, options)
            own = replace(options, progress=options.progress and tell, is_split_off=bool(by_sizes))
            yield launch, made, own, len(workloads) - number + 1

    def _real_launch(self, workload: object, device: torch.device, options: Options) -> Call:
        if not isinstance(workload, Call) or "grid" not in workload.kwargs:
            raise InputError(f"A workload of {self.name} is a dict of sizes, or a vt.Call(..., grid=grid).")
        if not isinstance(workload.kwargs["grid"], Launch):
            return self._complete(workload)
        # It was rebuilt from a miss, which does not record the grid that goes with its tensors.
        query, arguments = self.query(workload), triton_arguments(self.declaration.signature.bind(workload))
        sizes = {**sizes_among(arguments, self._inputs), **query.shape}
        return self._make_like(query.scope, sizes, device, options)

    def _launch_for(
        self,
        record: Entry | Revocation,
        sizes: Shape,
        calls: Sequence[Any],
        on: torch.device,
        options: Options,
    ) -> Call:
        """One of the user's `calls` that a record is about, or else one from `inputs`."""
        for launch in (self._real_launch(each, on, options) for each in calls):
            call = self._describe(launch, None)
            is_inside = (
                record.bucket.holds(call.shape) if isinstance(record, Entry) else record.shape == call.shape
            )
            if is_inside and self._differing_argument(launch, record.scope) is None:
                return launch
        names = size_names(record.shape, self._tuner.keys)
        shape = {**sizes, **{new: record.shape[old] for old, new in names.items()}}
        return self._make_like(record.scope, shape, on, options)

    def _make_like(self, scope: Scope, sizes: Shape, device: torch.device, options: Options) -> Call:
        """Tensors cannot be converted to a scope's layouts, as the function takes their strides too."""
        launch = self._make(sizes, dtype_name(scope.dtype or options.dtype or "float32"), device, options)
        if (name := self._differing_argument(launch, scope)) is not None:
            raise InputError(
                f'inputs cannot make "{name}" as {scope.arguments[name]}. Run the program under '
                "`veritune run --tune`."
            )
        return launch

    def _make(self, sizes: Shape, dtype: str, device: torch.device, options: Options) -> Call:
        if absent := [name for name in sizes_of(self.declaration).required if name not in sizes]:
            raise InputError(f"{self.name} needs a value for {listing(absent)}, which is not in its key.")
        with own_generators(device):
            generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
            for each in filter(None, [torch.default_generator, generator]):
                each.manual_seed(int(options.seed))
            try:
                made = call_by_name(self._inputs, {**sizes, "dtype": getattr(torch, dtype), "device": device})
            except (NotApplicable, TypeError) as error:
                raise InputError(f"{self.name} has no call for {words(sizes)}: {one_line(error)}.") from error
        return expect_launch(made)

    def _differing_argument(self, launch: Call, scope: Scope) -> str | None:
        made = self._describe(launch, None).scope.arguments
        return next((name for name, kind in scope.arguments.items() if made.get(name, kind) != kind), None)

    def _describe(self, launch: Call, bucket_rule: str | None, sizes: Shape | None = None) -> AutotunedCall:
        kwargs = {name: value for name, value in launch.kwargs.items() if name != "grid"}
        kernels = self._tuner.veritune_adapter().kernels
        call = AutotunedCall(self._tuner, self._options, kernels, launch.args, kwargs, bucket_rule)
        call.made_from = sizes or {}
        return call


def _survey(
    call: AutotunedCall, launch: Call, options: Options, dead: tuple[str, ...] = ()
) -> _Surveyed | str:
    """Finds out how to check a launch. If it cannot be checked, returns a sentence that says why.

    `dead` are the inputs that a stored entry's callers never read again.
    """
    from veritune.tuner.autotune.job import TuneOutcome, survey

    if (portable := portable_call(call, launch.kwargs["grid"])) is None:
        return "Nothing could be checked: its grid is empty."
    if isinstance(found := survey(call, portable, options), TuneOutcome):
        return f"Nothing could be checked: {found.problem}."
    checked, dispute = found.launch, found.dispute
    if dispute is not None:
        checked, dispute = (
            (dispute.lenient, None) if dispute.inputs.names == dead else (dispute.strict, dispute)
        )
    return _Surveyed(
        checked.kernel, checked.call, replace(options, dtype=found.dtype), checked.notes, dispute
    )


def _without_trials(call: AutotunedCall, why: str) -> dict[str, Any]:
    """The fields of a `Result` or a `Report` for a launch on which no job could be run."""
    return call.scope.headline() | {"shape": call.shape, "trials": [], "notes": [why]}
