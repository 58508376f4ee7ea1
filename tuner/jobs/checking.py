"""A job that checks configs and times nothing: for a test suite, and to reproduce a rejection."""

import random
from collections.abc import Iterable
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Config, key_of, words
from veritune.tuner.declare.space import frozen_config
from veritune.tuner.jobs.ledger import rejection
from veritune.tuner.jobs.misspelt import warn_of_misspelt_keys
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.problems import make_problems
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.reproduce import reported
from veritune.tuner.jobs.results import Report
from veritune.tuner.jobs.standard import NoStandard, settle
from veritune.tuner.jobs.winner import bucket_shapes
from veritune.tuner.jobs.workloads import Declined, Workload, describe
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.workers.evaluator import HardwareEvaluator, Outcome
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import rig_for
from veritune.tuner.workers.station import REPEAT_S

WHOLE_SPACE_LIMIT = 100_000


def run_checks(
    kernel: Kernel, given: Iterable[Any], options: Options, config: Config | None, *, quick: bool
) -> list[Report]:
    problems, device = make_problems(kernel, given, options)
    stop = Stop()
    with rig_for(kernel, device, stop) as rig:
        described = describe(kernel, problems, rig, options, stop)
        warn_of_misspelt_keys(kernel, described)
        workloads = [workload for workload in described if not isinstance(workload, Declined)]
        chosen = [_configs(workload, config, options) for workload in workloads]
        reporter, reports = Reporter(options, len(workloads)), []
        for number, (workload, configs) in enumerate(zip(workloads, chosen, strict=True), 1):
            reporter.begin(workload, number, 0, len(configs))
            reports.append(_check(workload, configs, reporter, Stop(stop), quick=quick))
            rig.runner.release(workload.station.problem)
        return reports


def _configs(workload: Workload, config: Config | None, options: Options) -> list[Config]:
    space, name = workload.space, workload.kernel.name
    if config is not None:
        config = frozen_config(config, "the config to check")
        known = {*space.axes, *workload.default}
        if unknown := [parameter for parameter in config if parameter not in known]:
            raise InputError(
                f'{name} has no parameter "{unknown[0]}". Its default is {words(workload.default)}.'
            )
        return [config]
    if options.trials is not None:
        configs = space.sample(options.trials, random.Random(options.seed), 1000 + 200 * options.trials)
    elif space.bound > WHOLE_SPACE_LIMIT:
        raise InputError(
            f"{name} has up to {space.bound} configs, and {WHOLE_SPACE_LIMIT} is the most to check whole. "
            "Pass trials for a sample."
        )
    else:
        configs = list(space)
    return list({key_of(each): each for each in [workload.default, *configs]}.values())[: options.trials]


def _check(
    workload: Workload, configs: list[Config], reporter: Reporter, stop: Stop, *, quick: bool
) -> Report:
    station, rig = workload.station, workload.station.rig
    trials: dict[str, Trial] = {}
    notes: dict[str, None] = {}
    traces: list[str | None] = []

    def prepare(_: list[Config]) -> None:
        settle(workload, stop)

    def attempt(config: Config) -> Verdict:
        station.order([config], [None], stop)
        others = [] if quick else bucket_shapes(workload, config, stop)
        verdict = station.run(config, "check", dict(config), stop=stop)
        if quick or not verdict.ok or not (verdict := station.repeat(config, REPEAT_S, stop)).ok:
            return verdict
        if (verdict := station.sweep(config, others, workload.bucket, stop)).ok:
            for shape, reason in verdict.value.unchecked:
                notes[f"{words(shape)} could not be checked ({reason})."] = None
        return verdict

    def record(outcomes: list[Outcome]) -> list[Trial]:
        ended = [
            Trial(c, "ok") if verdict.ok else rejection(c, verdict, workload.shape) for c, verdict in outcomes
        ]
        trials.update((key_of(trial.config), trial) for trial in ended)
        traces.extend(verdict.trace for _, verdict in outcomes)
        reporter.tell("check", list(trials.values()), None)
        return ended

    evaluator = HardwareEvaluator(prepare, attempt, record, rig.compilers.size if rig.compiles else 1, stop)
    try:
        for config in configs:
            evaluator.submit(config)
        while len(trials) < len(configs):
            evaluator.collect()
    except NoStandard as failure:
        traces.append(failure.trace)
        notes[str(failure)] = None
        record(failure.outcomes)
    finally:
        evaluator.close()
    if trials and all(trial.status == "skipped" for trial in trials.values()):
        notes["Every config declined, so nothing was checked."] = None
    in_order = [trials[key] for key in map(key_of, configs) if key in trials]
    error = next(filter(None, traces), None)
    return Report(notes=list(notes), is_complete=not notes, error=error, **reported(workload, in_order))
