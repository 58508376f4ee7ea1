"""Settling what counts as right on a workload, before any config is judged by it."""

import random

from veritune.storage.values import Config, key_of
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.workers.evaluator import Outcome
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop

_WHOLE_SPACE, _PANEL, _JURY = 32, 15, 7


class NoStandard(Exception):
    """The reference does not run, or there is none and the configs do not agree."""

    def __init__(self, verdict: Verdict, outcomes: list[Outcome]) -> None:
        super().__init__(f"Nothing could be checked: {str(verdict.reason).rstrip('.')}.")
        self.trace = verdict.trace or next((each.trace for _, each in outcomes if each.trace), None)
        self.outcomes = outcomes


def settle(workload: Workload, stop: Stop) -> dict[str, Verdict]:
    """Runs the reference, or has a panel of configs vote. Gives the verdicts on those that failed to."""
    station = workload.station
    if workload.declaration.reference is not None:
        if not (verdict := station.ask("prepare", station.rig.compiles, stop=stop)).ok:
            raise NoStandard(verdict, [])
        return {}

    panel = panel_of(workload)
    station.order(panel, [None], stop)
    alone = [(config, station.run(config, "check_alone", dict(config), stop=stop)) for config in panel]
    voters = [config for config, verdict in alone if verdict.ok]
    vote = station.ask("vote", [dict(config) for config in voters], stop=stop, configs=voters)
    if not vote.ok:
        doubted = Verdict("wrong", f"it cannot be trusted: {vote.reason}")
        raise NoStandard(vote, [(config, doubted if verdict.ok else verdict) for config, verdict in alone])
    # Several of the majority, as one of them may be wrong on another shape of the bucket.
    leader, *others = (voters[number] for number in vote.value)
    station.rig.runner.seat(
        station.problem, [leader, *random.Random(0).sample(others, min(len(others), _JURY - 1))]
    )
    return {key_of(config): verdict for config, verdict in alone if not verdict.ok}


def panel_of(workload: Workload) -> list[Config]:
    space = workload.space
    if space.bound <= _WHOLE_SPACE:
        configs = list(space)
    elif len(configs := space.sample(_WHOLE_SPACE + 1, random.Random(0), 20_000)) > _WHOLE_SPACE:
        configs = configs[:_PANEL]
    return list({key_of(config): config for config in [workload.default, *configs]}.values())
