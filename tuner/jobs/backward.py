"""Works out which gradients are checked on a workload whose arguments need them, and against what."""

from collections.abc import Sequence
from dataclasses import replace

from veritune.storage.values import Config
from veritune.tuner.budget import Budget
from veritune.tuner.checking.gradients import Backward
from veritune.tuner.failures import Failure
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.harness import Harness


def plan_backward(workload: Workload, panel: Sequence[Config], voters: int, budget: Budget) -> Failure | None:
    """Adds the backward pass to the workload's policy, if the kernel's result has a gradient.

    The reference gives the expected gradients. If it has none, up to `voters` of the panel's majority do.
    Returns why nothing can be checked, if the configs disagree and there is no reference at all.
    """

    def adopt(backward: Backward | None, majority: Sequence[Config] = ()) -> None:
        runner.set_policy(workload.spec, replace(policy, backward=backward, voters=majority or policy.voters))

    def may_vote(config: Config) -> bool:
        """Each runs alone first, as one that crashes would end the vote."""
        is_right = not isinstance(workload.check(config, budget), Failure)
        return is_right and not isinstance(_probe(workload, config, budget), Failure)

    runner, has_reference = workload.processes.runner, workload.declaration.reference is not None
    policy = runner.policy(workload.spec)
    if not (outputs := _outputs_with_gradients(workload, panel, budget)):
        return None
    source = None if has_reference else panel[0]
    if (
        workload.declaration.compare
        and workload.ask(Request(Harness.is_random, source), budget, panel[:1]) is True
    ):
        workload.remark("The gradients were not checked: the results are random.")
        return None
    theirs = workload.ask(Request(Harness.differentiable, None), budget) if has_reference else {}
    if shared := [name for name in outputs if not isinstance(theirs, Failure) and theirs.get(name)]:
        adopt(Backward(workload.gradients, shared))
        return None
    workload.start_compiles(panel, budget)
    runnable = list(filter(may_vote, panel))
    adopt(backward := Backward(workload.gradients, outputs, is_voted=True))
    majority = workload.ask(Request(Harness.vote_on_gradients, runnable), budget, runnable)
    if not isinstance(majority, Failure):
        agreeing = [runnable[index] for index in majority]
        adopt(backward, agreeing[:voters])
        if has_reference:
            workload.remark(
                "The reference has no gradient, so the configs' gradients were checked against one another."
            )
        if workload.default in runnable and workload.default not in agreeing:
            workload.remark(
                "Most configs disagree with the default on the gradients. They may share a fault."
            )
        return None
    adopt(None)
    if not has_reference:
        return replace(majority, reason=f"for the gradients, {majority.reason}")
    workload.remark(
        "The gradients were not checked: the reference has none, and no majority of the configs agrees on "
        "them. Write the reference in ops that autograd can differentiate."
    )
    return None


def _outputs_with_gradients(workload: Workload, panel: Sequence[Config], budget: Budget) -> list[str]:
    """The outputs to which any config gives a gradient. The default may be the one that drops it."""
    found: dict[str, bool] = {}
    failures: list[Failure] = []
    for number, config in enumerate(panel):
        if number == 1:
            workload.start_compiles(panel, budget)
        if isinstance(outputs := _probe(workload, config, budget), Failure):
            failures.append(outputs)
            continue
        found |= {name: has_one or found.get(name, False) for name, has_one in outputs.items()}
        if all(found.values()):
            break
    if len(failures) == len(panel):
        workload.remark(f"The gradients were not checked: no config gives any ({failures[0].clause}).")
    return [name for name, has_one in found.items() if has_one]


def _probe(workload: Workload, config: Config, budget: Budget) -> dict[str, bool] | Failure:
    """A failure is not confirmed here, since the config's own trial will report it."""
    if isinstance(compiled := workload.compile(config, budget), Failure):
        return compiled
    return workload.ask(Request(Harness.differentiable, config), budget, [config])
