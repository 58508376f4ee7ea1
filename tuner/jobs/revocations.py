"""What a stored revocation means for a job: whether it bars its config, or a new check may lift it."""

from veritune.storage.records import Revocation
from veritune.storage.values import Config, Shape
from veritune.tuner.budget import Budget
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.workload import Workload


def bars(revocation: Revocation, workload: Workload) -> bool:
    """Whether a search must leave a config out, even if it passes today.

    The check that found a fault may miss it the next time, so a pass shows nothing. But if the check has been
    edited since, it is the old one that may have been at fault.
    """
    is_by_this_check = revocation.judge is not None and not is_echo(revocation)
    return workload.is_bound_by(revocation) and (is_by_this_check or not can_lift(revocation, workload))


def can_lift(revocation: Revocation, workload: Workload) -> bool:
    """Whether a workload's checks are as strong as those that found the fault. A vote is not a reference."""
    has_the_evidence = revocation.judge is not None or workload.declaration.reference is not None
    return has_the_evidence and {*revocation.backward} <= {*workload.gradients}


def is_echo(revocation: Revocation) -> bool:
    """The first release revoked a config again, under each new check, for having been revoked.

    Such a record is no finding of that check, and only its words tell it from one.
    """
    return revocation.reason.startswith("it is revoked until the kernel's code or version changes: ")


def check_again(config: Config, shape: Shape, workload: Workload, budget: Budget) -> bool | Failure:
    """Checks a qualified config many times on a shape of its bucket. False if that could not be done."""
    if shape == workload.shape:
        return True  # Qualifying did that.
    if not workload.has_other_shapes:
        return False
    coverage = workload.sweep(config, [shape], budget, are_suspect=True)
    return coverage if isinstance(coverage, Failure) else shape in coverage.checked


def as_failure(revocation: Revocation) -> Failure:
    reason = f"it is revoked until its code changes, or `verify --revoked` passes it: {revocation.reason}"
    return Failure(Cause.REVOKED, reason, dict(revocation.shape))
