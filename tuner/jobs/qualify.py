"""What a config must pass before it is served, and the entry that records it.

`tune`, `check` and `verify` all go through `qualify`, so that they cannot disagree about a config.
"""

import json
import logging
import os
import socket
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import veritune
from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Entry, Evidence, Origin
from veritune.storage.values import Config, Shape, canonical, words
from veritune.tuner import compilers
from veritune.tuner.budget import Budget
from veritune.tuner.declare.applicability import applicability
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.failures import Failure
from veritune.tuner.jobs.workload import RUNS, Coverage, Workload
from veritune.tuner.lookup import assumptions, hints
from veritune.tuner.scope.lineage import lineage

log = logging.getLogger("veritune")

WITHOUT_INPUTS = "without `inputs` nothing can make the bucket's other shapes"


@dataclass(frozen=True)
class Qualified:
    """A config that passed, and how far that goes.

    Attributes:
        bucket: The part of the workload's bucket for which it may be served.
        runs: Its checked runs on the tuned shape.
        checked: The other shapes of that part on which it passed.
        unchecked: The shapes that could not be checked, each with the reason.
        notes: Where the checks fell short, for the user.
    """

    config: Config
    bucket: Bucket
    runs: int
    checked: Sequence[Shape] = ()
    unchecked: Sequence[tuple[Shape, str]] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Winner:
    """A qualified config with its time and the default's, from one race."""

    qualified: Qualified
    time_us: float
    default_us: float | None


def qualify(
    config: Config, workload: Workload, budget: Budget, *, across_bucket: bool = True
) -> Qualified | Failure:
    """Checks a config many times on the workload's own shape, and then on shapes across its bucket.

    When `budget` is spent, the checks across the bucket are cancelled. Those on the workload's own shape are
    only made fewer, so that a job which has run out of time still gets a winner for that shape.
    """
    shapes = workload.bucket_shapes(config, budget) if across_bucket else []  # These compile meanwhile.
    if isinstance(runs := workload.repeat(config, budget.seconds_left / 2, budget.whole), Failure):
        return runs
    notes = [f"There was time for {runs} checked runs of the winner, not {RUNS}."] if runs < RUNS else []
    qualified = Qualified(config, Bucket.exact(workload.shape), runs, notes=notes)
    if across_bucket and workload.has_other_shapes:
        if isinstance(coverage := workload.sweep(config, shapes, budget), Failure):
            return coverage
        qualified = _widened(qualified, coverage, workload)
    workload.outvoted(budget.whole)  # These checks held votes of their own.
    return qualified


def covers_alone(shape: Shape, why: str) -> str:
    """The note for an entry that holds for its tuned shape, and not for the rest of its bucket."""
    return f"The entry covers {words(shape)} alone: {why}."


def _widened(qualified: Qualified, coverage: Coverage, workload: Workload) -> Qualified:
    """Extends a pass on the tuned shape to as much of the bucket as was checked."""
    bucket, notes = qualified.bucket, list(qualified.notes)
    if coverage.checked:
        bucket = workload.bucket.narrowed(workload.shape, (shape for shape, _ in coverage.unchecked))
    if coverage.unchecked:
        shape, why = coverage.unchecked[0]
        notes.append(
            f"The entry covers {bucket.label}, not its whole bucket: "
            f"{words(shape)} could not be checked ({why})."
        )
    elif not coverage.checked:
        why = "no other shape of the bucket was found that `inputs` and the config both take"
        notes.append(covers_alone(workload.shape, why))
    checked = list(filter(bucket.holds, coverage.checked))
    return replace(qualified, bucket=bucket, checked=checked, unchecked=coverage.unchecked, notes=notes)


def make_entry(
    workload: Workload,
    winner: Winner,
    beaten: Iterable[Entry] = (),
    *,
    reference_us: float | None = None,
    search: str | None = None,
) -> Entry:
    """The record that gets a winner served. `beaten` are the stored entries that it may replace."""
    qualified = winner.qualified
    evidence: Evidence = "consensus" if workload.declaration.reference is None else "reference"
    backward, kernel, declaration = workload.backward, workload.kernel, workload.declaration

    def is_rival(other: Entry) -> bool:
        """Times with and without the backward pass say nothing of each other."""
        is_comparable = bool(other.backward) == bool(backward) or other.config == qualified.config
        return is_comparable and {*other.backward} <= {*backward}

    ancestry = lineage(declaration.function, declaration.version, kernel.snapshot)
    entry = Entry(
        scope=workload.scope,
        bucket=qualified.bucket,
        config=dict(qualified.config),
        shape=workload.shape,
        time_us=winner.time_us,
        default_us=winner.default_us,
        reference_us=reference_us,
        cache=workload.spec.cache,
        evidence=evidence,
        judge=workload.judge,
        checked=[dict(shape) for shape in (workload.shape, *qualified.checked)],
        runs=qualified.runs,
        search=search,
        notes=[
            *qualified.notes,
            *dict.fromkeys(workload.notes),
            *workload.observed.notes,
            *_doubts_about_times(workload),
        ],
        origin=origin_of(declaration, **ancestry, **_defaults_field(declaration, workload.shape)),
        replaces=resolve.replaced_by(qualified.bucket, evidence, filter(is_rival, beaten)),
    )
    applies = applicability(declaration, qualified.config, qualified.bucket, workload.shape)
    later_fields = {"applies": json.loads(canonical(applies))} | ({"backward": backward} if backward else {})
    later_fields |= assumptions.record(entry, declaration, kernel.readings, workload.observed)
    return Entry.model_validate(entry.model_dump() | later_fields)


def origin_of(declaration: Declaration, **more: object) -> Origin:
    module = getattr(declaration.function, "__module__", None)
    if module == "__main__":
        module = os.path.basename(getattr(sys.modules[module], "__file__", None) or module)
    fields = {"tool": f"veritune {veritune.__version__}", "host": socket.gethostname(), "module": module}
    if not (declaration.is_autotuned or str(module).startswith("veritune.")):
        # Without `inputs`, a command cannot make the kernel's arguments.
        fields["address"] = hints.address_of(declaration) if declaration.inputs else None
    return Origin.model_validate(fields | more | getattr(declaration.function, "origin_fields", {}))


def _defaults_field(declaration: Declaration, shape: Shape) -> dict[str, Shape]:
    """The defaults of `inputs` that a shape has. Any other may be no size, or stand for a derived one."""
    plain = (p for p in declaration.size_parameters() or () if type(p.default) in (bool, int, str))
    defaults = {p.name: p.default for p in plain if shape.get(p.name) == p.default}
    return {"defaults": defaults} if defaults else {}


def _doubts_about_times(workload: Workload) -> list[str]:
    if interpreter := compilers.active_interpreter():
        return [f"These are times in {interpreter.title}, not GPU times."]
    if workload.processes.is_gpu_shared():
        doubt = "Another process is using the GPU, so the times may be off."
        if not workload.processes.has_told_of_sharing:  # A whole program has dozens of jobs.
            workload.processes.has_told_of_sharing = True
            log.warning("%s", doubt)
        return [doubt]
    return []
