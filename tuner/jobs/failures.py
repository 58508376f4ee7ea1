"""Saying why a workload has no winner, and what to try next."""

from collections.abc import Sequence
from dataclasses import replace

from veritune.tuner import compilers
from veritune.tuner.jobs.results import quoted
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Trial

_NEWER_NUMPY = "only 0-dimensional arrays can be converted"


def none_passed(workload: Workload, trials: Sequence[Trial]) -> str:
    """With the first rejection, since a caller of `tune` may see nothing but this."""
    if not (rejected := [trial for trial in trials if trial.status not in ("ok", "skipped")]):
        return "No config passed."
    first = quoted(replace(rejected[0], config=workload.in_order(rejected[0].config)))
    is_unanimous = len(rejected) > 1 and all(trial.status == "wrong" for trial in rejected)
    doubt = " Every one is wrong, so the fault may be in the reference, or it may need a `compare`." * (
        is_unanimous and workload.declaration.reference is not None
    )
    return f"No config passed. {first}{doubt}"


def advice(workload: Workload, trials: Sequence[Trial], earlier: int) -> list[str]:
    """`earlier` of the trials were stored by another run."""
    notes = []
    if earlier:
        notes.append(f"An earlier run gave {earlier} of these trials. Pass retune to run them again.")
    if interpreter := compilers.active_interpreter():
        notes += interpreter.hints(workload.scope.dtype, [str(trial.reason) for trial in trials])
    return notes
