"""Computes a workload's expected outputs, from the reference or by majority vote, before any trial."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from veritune.storage.values import Config, key_of
from veritune.tuner.budget import Budget
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.backward import plan_backward
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.harness import Harness

log = logging.getLogger("veritune")

# A space of up to `_WHOLE_SPACE` configs votes whole, and a larger one through a sample of `_SAMPLE`.
_WHOLE_SPACE, _SAMPLE = 32, 15
_VOTERS = 7  # So many of the majority vote again on each other set of inputs.
_WITNESSES = 3

# Configs that were run, each with whether it has a result, or with its failure.
_Runs = list[tuple[Config, bool | Failure]]


class NothingToCheckAgainst(Exception):
    """The reference does not run, or there is none and the configs do not agree.

    `failures` has the configs that were run on the way, none of which can be trusted.
    """

    def __init__(self, cause: Failure, failures: Sequence[tuple[Config, Failure]] = ()) -> None:
        super().__init__(f"Nothing could be checked: {cause.clause}.")
        self.trace = cause.trace or next((each.trace for _, each in failures if each.trace), None)
        self.failures = failures


def compute_expected(workload: Workload, budget: Budget) -> None:
    """Makes the workload ready to check configs, and notes those that have failed already."""
    policy, runs = (_by_vote if workload.declaration.reference is None else _by_reference)(workload, budget)
    workload.processes.runner.set_policy(workload.spec, policy)
    if workload.declaration.inputs is None and _should_randomise(workload, budget):
        workload.processes.runner.set_policy(workload.spec, replace(policy, randomises_constants=True))
    if workload.gradients and (failure := plan_backward(workload, panel_of(workload), _VOTERS, budget)):
        raise NothingToCheckAgainst(failure)
    workload.early_failures = {key_of(config): each for config, each in runs if isinstance(each, Failure)}


def panel_of(workload: Workload) -> list[Config]:
    """The default, and then all of a small space or a sample of a large one."""
    space = workload.space
    if space.bound <= _WHOLE_SPACE:
        configs = list(space)
    elif len(configs := space.sample(_WHOLE_SPACE + 1, random.Random(0), 20_000)) > _WHOLE_SPACE:
        configs = configs[:_SAMPLE]
    return list({key_of(config): config for config in [workload.default, *configs]}.values())


def _by_reference(workload: Workload, budget: Budget) -> tuple[CheckPolicy, _Runs]:
    # While the first configs compile, the runner has time for work that the comparison may need later.
    returns_arguments = workload.ask(Request(Harness.run_reference, workload.processes.compiles), budget)
    if isinstance(returns_arguments, Failure):
        raise NothingToCheckAgainst(returns_arguments)
    # A reference may return the arguments that it wrote only because `out=` does. Then it takes a few configs
    # to show whether the kernel's callers get a result.
    runs: _Runs = []
    for configs in ([workload.default], panel_of(workload)[1:_WITNESSES]) if returns_arguments else ():
        runs += _run_each(workload, configs, Harness.check, budget)
        if any(outcome is True for _, outcome in runs):
            return CheckPolicy(needs_result=True), runs
    return CheckPolicy(), runs


def _by_vote(workload: Workload, budget: Budget) -> tuple[CheckPolicy, _Runs]:
    runs = _run_each(workload, panel_of(workload), Harness.check_against_itself, budget)
    voters = [config for config, outcome in runs if not isinstance(outcome, Failure)]
    if isinstance(majority := workload.ask(Request(Harness.vote, voters), budget, voters), Failure):
        untrusted = Failure(Cause.NO_MAJORITY, f"it cannot be trusted: {majority.reason}")
        failures = [(config, each if isinstance(each, Failure) else untrusted) for config, each in runs]
        raise NothingToCheckAgainst(majority, failures)
    # Several are kept, because one of them may be wrong on another shape of the bucket.
    leader, *others = (voters[index] for index in majority)
    kept = [leader, *random.Random(0).sample(others, min(len(others), _VOTERS - 1))]
    with_a_result = sum(outcome is True for _, outcome in runs)
    return CheckPolicy(kept, needs_result=2 * with_a_result > len(voters)), runs


def _should_randomise(workload: Workload, budget: Budget) -> bool:
    """A batch of constants hides most faults. But if no config is right on other values, it must stay."""
    if workload.ask(Request(Harness.is_constant_batch), budget) is not True:
        return False
    for config in panel_of(workload):
        if not isinstance(workload.run(config, Request(Harness.check_randomised, config), budget), Failure):
            return True
    log.warning(
        "%s is tuned on inputs of one value throughout, which show few faults. Tune it on real data.",
        workload.kernel.name,
    )
    return False


def _run_each(
    workload: Workload, configs: Sequence[Config], check: Callable[[Harness, Config], bool], budget: Budget
) -> _Runs:
    workload.start_compiles(configs, budget)
    return [(config, workload.run(config, Request(check, config), budget)) for config in configs]
