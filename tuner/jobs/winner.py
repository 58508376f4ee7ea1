"""A config that passed, how much of its bucket it was checked on, and the entry that says so."""

import logging
import os
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

import veritune
from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Entry, Evidence, Origin
from veritune.storage.values import Config, Shape, words
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.station import RUNS, Coverage

log = logging.getLogger("veritune")


@dataclass
class Winner:
    config: Config
    time_us: float
    default_us: float | None
    bucket: Bucket
    runs: int
    checked: list[Shape] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    was_hurried: bool = False


def has_other_shapes(workload: Workload) -> bool:
    return workload.declaration.inputs is not None and workload.bucket != Bucket.exact(workload.shape)


def bucket_shapes(workload: Workload, config: Config, stop: Stop) -> list[Shape]:
    """Where a config is checked besides the tuned shape. Their binaries start to compile."""
    if not has_other_shapes(workload):
        return []
    verdict = workload.station.ask("samples", dict(config), workload.bucket, stop=stop)
    shapes: list[Shape] = verdict.value if verdict.ok else []
    workload.station.order([config], shapes, stop)
    return shapes


def cover(winner: Winner, coverage: Coverage, workload: Workload) -> None:
    """Widens a winner from the tuned shape to as much of the bucket as was checked."""
    if coverage.checked:
        winner.bucket = workload.bucket.narrowed(workload.shape, (s for s, _ in coverage.unchecked))
    elif not coverage.unchecked:
        why = "no other shape of the bucket was found that `inputs` and the config both take"
        winner.notes.append(f"The entry covers {words(workload.shape)} alone: {why}.")
    winner.checked = [shape for shape in coverage.checked if winner.bucket.holds(shape)]
    if coverage.unchecked:
        shape, reason = coverage.unchecked[0]
        winner.notes.append(
            f"The entry covers {winner.bucket}, not its whole bucket: "
            f"{words(shape)} could not be checked ({reason})."
        )


def on_the_tuned_shape(
    workload: Workload, config: Config, time_us: float, default_us: float | None, runs: int
) -> Winner:
    winner = Winner(config, time_us, default_us, Bucket.exact(workload.shape), runs)
    if runs < RUNS:
        winner.notes.append(f"There was time for {runs} checked runs of the winner, not {RUNS}.")
    return winner


def make_entry(
    workload: Workload,
    winner: Winner,
    outrun: Iterable[Entry] = (),
    *,
    reference_us: float | None = None,
    search: str | None = None,
) -> Entry:
    """It replaces those of `outrun` that it covers whole, and with evidence as good."""
    evidence: Evidence = "consensus" if workload.declaration.reference is None else "reference"
    replaced = [
        entry.id
        for entry in outrun
        if winner.bucket.encloses(entry.bucket)
        and resolve.EVIDENCE_RANK[entry.evidence] >= resolve.EVIDENCE_RANK[evidence]
    ]
    return Entry(
        scope=workload.scope,
        bucket=winner.bucket,
        config=dict(winner.config),
        shape=workload.shape,
        time_us=winner.time_us,
        default_us=winner.default_us,
        reference_us=reference_us,
        cache="cold" if workload.station.problem.cold else "warm",
        evidence=evidence,
        judge=workload.kernel.judge.digest,
        checked=[dict(shape) for shape in (workload.shape, *winner.checked)],
        runs=winner.runs,
        search=search,
        notes=[*winner.notes, *_doubts(workload)],
        origin=origin_of(workload.declaration),
        replaces=sorted(replaced),
    )


def origin_of(declaration: Declaration) -> Origin:
    module = getattr(declaration.function, "__module__", None)
    if module == "__main__":
        module = os.path.basename(getattr(sys.modules[module], "__file__", None) or module)
    fields = {"tool": f"veritune {veritune.__version__}", "host": socket.gethostname(), "module": module}
    return Origin.model_validate(fields | ({"autotuned": True} if declaration.is_autotuned else {}))


def _doubts(workload: Workload) -> list[str]:
    rig = workload.station.rig
    if rig.device.is_interpreter:
        return ["These are times in Triton's interpreter, not GPU times."]
    if rig.is_shared():
        doubt = "Another process is using the GPU, so the times may be off."
        log.warning("%s", doubt)
        return [doubt]
    return []
