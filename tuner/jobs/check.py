"""A job that checks configs and times nothing: for a test suite, and to reproduce a rejection."""

import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Config, key_of, words
from veritune.tuner.budget import Budget
from veritune.tuner.declare.space import frozen_config
from veritune.tuner.failures import Failure
from veritune.tuner.jobs import narrowing, report
from veritune.tuner.jobs.building import build_workloads, make_specs
from veritune.tuner.jobs.expected import NothingCouldFail, NothingToCheckAgainst, compute_expected, randomness
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs
from veritune.tuner.jobs.qualify import Qualified, qualify
from veritune.tuner.jobs.results import Report
from veritune.tuner.jobs.trials import rejection
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.device import processes_for
from veritune.tuner.search.evaluator import Trial

WHOLE_SPACE_LIMIT = 100_000

_Outcome = tuple[Config, Qualified | Failure | None]  # None is a config that passed a quick check.


def run_checks(
    kernel: Kernel, given: Iterable[Any], options: Options, config: Config | None, *, quick: bool
) -> list[Report]:
    """The body of `vt.check`."""
    if isinstance(kernel, KernelWithOwnJobs):
        return kernel.check(given, options, config, quick)
    specs, device = make_specs(kernel, given, options)
    with processes_for(kernel, device, budget := Budget()) as processes:
        built = build_workloads(kernel, specs, processes, options, budget)
        workloads = [workload for workload in built if isinstance(workload, Workload)]
        report.warn_of_misspelt_keys(kernel, [workload.space for workload in workloads])
        chosen = [_configs_to_check(workload, config) for workload in workloads]
        # With one config for each, as in a table, only the other workloads can keep the compile pool busy.
        if processes.compiles and len(workloads) > 1:
            for workload, configs in zip(workloads, chosen, strict=True):
                if len(configs) == 1:
                    _start_compiles(workload, configs[0], budget, quick=quick)
                    workload.release()
        reporter, reports = report.ProgressReporter(options, len(workloads)), []
        for number, (workload, configs) in enumerate(zip(workloads, chosen, strict=True), 1):
            reporter.begin(workload, number, 0, len(configs))
            # Beside sizes that do work, a size of zero is an edge case that the caller means to check.
            is_edge = 0 in workload.shape.values() and any(0 not in each.shape.values() for each in workloads)
            reports.append(_check_workload(workload, configs, reporter, quick=quick, is_edge=is_edge))
            workload.release()
        budget.cancel()  # Ends the compiles for configs that failed before they needed them.
        return reports


def _start_compiles(workload: Workload, config: Config, budget: Budget, *, quick: bool) -> None:
    """All of a config's binaries compile side by side."""
    workload.start_compiles([config], budget)
    if not quick:
        workload.bucket_shapes(config, budget)


def _configs_to_check(workload: Workload, config: Config | None) -> list[Config]:
    space, name, options = workload.space, workload.kernel.name, workload.options
    if config is not None and options.space:
        raise InputError("Give one config to check, or a space, and not both.")
    if config is not None:
        config = frozen_config(config, "the config to check")
        if unknown := [each for each in config if each not in space.axes and each not in workload.default]:
            raise InputError(
                f'{name} has no parameter "{unknown[0]}". Its default is {words(workload.default)}.'
            )
        return [config]
    space = workload.chosen
    if options.trials is not None:
        configs = space.sample(options.trials, random.Random(options.seed), 1000 + 200 * options.trials)
    elif space.bound > WHOLE_SPACE_LIMIT:
        raise InputError(
            f"{name} has up to {space.bound} configs, and {WHOLE_SPACE_LIMIT} is the most to check whole. "
            "Pass trials for a sample."
        )
    else:
        configs = list(space)
    first = [workload.default] if narrowing.allows(options.space or {}, workload.default) else []
    return list({key_of(each): each for each in [*first, *configs]}.values())[: options.trials]


def _check_workload(
    workload: Workload,
    configs: list[Config],
    reporter: report.ProgressReporter,
    *,
    quick: bool,
    is_edge: bool,
) -> Report:
    failure: Failure | None = None

    def check(config: Config) -> _Outcome:
        _start_compiles(workload, config, budget, quick=quick)
        if isinstance(checked := workload.check(config, budget), Failure):
            return config, checked
        return config, None if quick else qualify(config, workload, budget)

    def outcomes() -> Iterator[_Outcome]:
        nonlocal failure
        try:
            compute_expected(workload, budget)
        except NothingToCheckAgainst as error:
            if not (is_edge and isinstance(error, NothingCouldFail)):
                failure = error.cause
                notes.append(str(error))
                traces.append(error.trace)
                yield from error.failures
                return
        yield from (ended.result() for ended in as_completed([threads.submit(check, c) for c in configs]))

    trials: dict[str, Trial] = {}
    notes: list[str] = []
    traces: list[str | None] = []
    budget, processes = Budget(), workload.processes
    threads = ThreadPoolExecutor(processes.pool.size if processes.compiles else 1, "veritune-check")
    try:
        for config, outcome in outcomes():
            if isinstance(outcome, Failure):
                trials[key_of(config)] = rejection(config, outcome, workload.shape)
                traces.append(outcome.trace)
            else:
                trials[key_of(config)] = Trial(config, "ok")
                for shape, why in outcome.unchecked if outcome else ():
                    notes.append(f"{words(shape)} could not be checked ({why}).")
            reporter.tell("check", list(trials.values()), None)
        if not notes and report.are_all_wrong(trials.values()) and (hint := randomness(workload, budget)):
            notes.append(hint.lstrip())
    finally:
        budget.cancel()
        threads.shutdown(cancel_futures=True)
    if trials and all(trial.status == "skipped" for trial in trials.values()):
        notes.append("Every config declined, so nothing was checked.")
    fields = report.common_fields(workload, [trials[key] for key in map(key_of, configs) if key in trials])
    fields |= {"error": next(filter(None, traces), None), "failure": failure}
    return Report(notes=list(dict.fromkeys(notes + workload.notes)), is_complete=not notes, **fields)
