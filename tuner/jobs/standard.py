"""Settling what counts as right on a workload, before any config is judged by it."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace

from veritune.storage.values import Config, key_of
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.workers.evaluator import Outcome
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop

log = logging.getLogger("veritune")

_WHOLE_SPACE, _PANEL, _JURY, _WITNESSES = 32, 15, 7, 3


class NoStandard(Exception):
    """The reference does not run, or there is none and the configs do not agree."""

    def __init__(self, verdict: Verdict, outcomes: list[Outcome]) -> None:
        super().__init__(f"Nothing could be checked: {verdict.why}.")
        self.trace = verdict.trace or next((each.trace for _, each in outcomes if each.trace), None)
        self.outcomes = outcomes


def settle(workload: Workload, stop: Stop) -> dict[str, Verdict]:
    """Runs the reference, or has a panel of configs vote. Gives the verdicts on configs that failed here."""
    by = _by_vote if workload.declaration.reference is None else _by_reference
    standard, outcomes = by(workload, stop)
    workload.station.rig.runner.hold_to(workload.station.problem, standard)
    if workload.declaration.inputs is None and _should_enliven(workload, stop):
        workload.station.rig.runner.hold_to(
            workload.station.problem, replace(standard, randomises_constants=True)
        )
    return {key_of(config): verdict for config, verdict in outcomes if not verdict.ok}


def _should_enliven(workload: Workload, stop: Stop) -> bool:
    """Only if some config is right on other values. If none is, the kernel may need the given ones."""
    station = workload.station
    if not (dull := station.ask("is_constant_batch", stop=stop)).ok or not dull.value:
        return False
    if any(station.run(c, "check_lively", dict(c), stop=stop).ok for c in panel_of(workload)):
        return True
    log.warning(
        "%s is tuned on inputs of one value throughout, which show few faults. Tune it on real data.",
        workload.kernel.name,
    )
    return False


def _by_reference(workload: Workload, stop: Stop) -> tuple[CheckPolicy, list[Outcome]]:
    station = workload.station
    if not (prepared := station.ask("prepare", station.rig.compiles, stop=stop)).ok:
        raise NoStandard(prepared, [])
    if not prepared.value:
        return CheckPolicy(), []
    # The reference returns the arguments that it wrote, perhaps only because `out=` does. So it takes
    # some configs to show whether callers of the kernel get a result.
    outcomes: list[Outcome] = []
    for configs in ([workload.default], panel_of(workload)[1:_WITNESSES]):
        outcomes += _run_each(workload, configs, "check", stop)
        if any(verdict.ok and verdict.value for _, verdict in outcomes):
            return CheckPolicy(needs_result=True), outcomes
    return CheckPolicy(), outcomes


def _by_vote(workload: Workload, stop: Stop) -> tuple[CheckPolicy, list[Outcome]]:
    alone = _run_each(workload, panel_of(workload), "check_alone", stop)
    voters = [config for config, verdict in alone if verdict.ok]
    vote = workload.station.ask("vote", [dict(config) for config in voters], stop=stop, configs=voters)
    if not vote.ok:
        doubted = Verdict("wrong", f"it cannot be trusted: {vote.reason}")
        raise NoStandard(vote, [(config, doubted if verdict.ok else verdict) for config, verdict in alone])
    # Several of the majority, as one of them may be wrong on another shape of the bucket.
    leader, *others = (voters[number] for number in vote.value)
    kept = [leader, *random.Random(0).sample(others, min(len(others), _JURY - 1))]
    returning = sum(verdict.value for _, verdict in alone if verdict.ok)
    return CheckPolicy(kept, needs_result=2 * returning > len(voters)), alone


def _run_each(workload: Workload, configs: Sequence[Config], request: str, stop: Stop) -> list[Outcome]:
    workload.station.order(configs, [None], stop)
    return [(config, workload.station.run(config, request, dict(config), stop=stop)) for config in configs]


def panel_of(workload: Workload) -> list[Config]:
    """The default, then all of a small space or a sample of a large one."""
    space = workload.space
    if space.bound <= _WHOLE_SPACE:
        configs = list(space)
    elif len(configs := space.sample(_WHOLE_SPACE + 1, random.Random(0), 20_000)) > _WHOLE_SPACE:
        configs = configs[:_PANEL]
    return list({key_of(config): config for config in [workload.default, *configs]}.values())
