"""Computes a workload's expected outputs, from the reference or by majority vote, before any trial."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from veritune.storage.values import Config, key_of
from veritune.tuner.budget import Budget
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.backward import plan_backward
from veritune.tuner.jobs.refills import BlindInputs, choose_fills
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.harness import Harness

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
        self.cause, self.failures = cause, failures


class NothingCouldFail(NothingToCheckAgainst):
    """The arguments would let a wrong config pass, and no better ones could be made."""


def compute_expected(workload: Workload, budget: Budget) -> None:
    """Makes the workload ready to check configs, and notes those that have failed already."""
    policy, runs = (_by_vote if workload.declaration.reference is None else _by_reference)(workload, budget)
    runner = workload.processes.runner
    runner.set_policy(workload.spec, policy)
    try:
        fills = choose_fills(workload, policy.voters, lambda: _witnesses(workload, runs, budget), budget)
    except BlindInputs as error:
        why = f"{error}. Give real arguments on which the kernel does its work, or `inputs` that make such"
        raise NothingCouldFail(Failure(Cause.UNCHECKED, why)) from None
    outvoted = workload.outvoted(budget)
    # Several voters are kept, because one of them may be wrong on another shape of the bucket.
    voters = [config for config in policy.voters if key_of(config) not in outvoted] or policy.voters
    voters = [*voters[:1], *random.Random(0).sample(voters[1:], min(len(voters[1:]), _VOTERS - 1))]
    runner.set_policy(workload.spec, replace(policy, voters=voters, asks_all_voters=False, fills=fills))
    if workload.gradients and (failure := plan_backward(workload, panel_of(workload), _VOTERS, budget)):
        raise NothingToCheckAgainst(failure)
    workload.early_failures = {key_of(config): each for config, each in runs if isinstance(each, Failure)}


def randomness(workload: Workload, budget: Budget) -> str:
    """For when no config passes: a sentence to add if that is because the results are random, or else ""."""
    if workload.declaration.compare is not None:
        return ""
    runs = [workload.default] if workload.declaration.reference is None else [None, workload.default]
    for config in runs:
        if workload.ask(Request(Harness.is_random, config), budget, [workload.default]) is True:
            whose = "reference" if config is None else "kernel"
            return (
                f" The {whose}'s results are random: two runs on the same inputs differ. If they are meant "
                "to, give a `compare` that checks what every run must satisfy."
            )
    return ""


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
        is_wrong_alone = any(isinstance(each, Failure) and each.cause is Cause.WRONG for _, each in runs)
        hint = randomness(workload, budget) if is_wrong_alone else ""
        raise NothingToCheckAgainst(replace(majority, reason=f"{majority.clause}.{hint}"), failures)
    with_a_result = sum(outcome is True for _, outcome in runs)
    return CheckPolicy(
        [voters[index] for index in majority], needs_result=2 * with_a_result > len(voters)
    ), runs


def _witnesses(workload: Workload, runs: _Runs, budget: Budget) -> Iterator[Config]:
    """The configs of the panel that pass on the workload's own arguments. Each is run only when needed."""
    for config in panel_of(workload):
        if all(config != other for other, _ in runs):
            runs.append((config, workload.check(config, budget)))
        if any(config == other and not isinstance(outcome, Failure) for other, outcome in runs):
            yield config


def _run_each(
    workload: Workload, configs: Sequence[Config], check: Callable[[Harness, Config], bool], budget: Budget
) -> _Runs:
    workload.start_compiles(configs, budget)
    return [(config, workload.run(config, Request(check, config), budget)) for config in configs]
