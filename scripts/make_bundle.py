"""Tunes the built-in kernels on this GPU, and writes the winners that ship with them.

    python scripts/make_bundle.py [--db FILE] [--seconds N] [--out FOLDER]

It takes the workloads of bench_kernels.py and then those of workloads/models.py, and leaves out what the
database serves already. So it can go on from `bench_kernels.py --db FILE`, or from an earlier run. The
bundle's other entries stay, as for another GPU or Triton, unless the kernel's code has changed.
"""

import argparse
import importlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import veritune as vt
from veritune.storage import resolve
from veritune.storage.formats import database_file
from veritune.storage.partitions import rows
from veritune.storage.records import Entry

FOLDER = Path(__file__).resolve().parents[1] / "kernels" / "bundle"
# What a workload seldom takes more than, and the least that one is worth starting with.
AMPLE_S, LEAST_S = 12, 5


def is_fit_to_ship(entry: Entry) -> bool:
    """Not if its checks were cut short. Nor with atomics: a call that nobody tuned must be deterministic."""
    from veritune.tuner.jobs.workload import RUNS

    return entry.runs >= RUNS and entry.config.get("strategy") != "atomic"


def groups() -> Iterator[tuple[str, list[Any]]]:
    from veritune import kernels
    from workloads.models import GROUPS

    for name in kernels.__all__:
        workloads = importlib.import_module(f"workloads.{name}").WORKLOADS
        yield name, [workload for workload in workloads if not workload.is_nearby]
    yield from GROUPS


def uncovered(kernel: vt.Kernel, workloads: list[Any], database: vt.Database) -> list[vt.Call]:
    """By the database's own entries: a lookup also finds those of the bundle that is being made again."""
    own = {entry.id for entry in database.entries(kernel.name) if is_fit_to_ship(entry)}
    flags = {"deterministic": True} if kernel.name == "reduce" else {}
    calls = (vt.Call(*workload.make(), **flags) for workload in workloads)
    return [call for call in calls if getattr(kernel.lookup(*call.args).entry, "id", None) not in own]


def tune(kernel: vt.Kernel, calls: list[vt.Call], database: vt.Database, deadline: float) -> None:
    """A job with no limit overlaps its workloads, so only the last ones get one, each for itself."""
    while calls and (left := deadline - time.monotonic()) >= LEAST_S:
        count = int(min(len(calls), left / AMPLE_S - 1))
        batch, calls = calls[: max(count, 1)], calls[max(count, 1) :]
        for result in vt.tune(
            kernel, batch, db=database, seconds=None if count > 0 else left, timeout=AMPLE_S
        ):
            shape = " ".join(f"{name}={size}" for name, size in result.shape.items())
            times = f"{result.time_us or math.nan:.1f} us, the default {result.default_us or math.nan:.1f}"
            print(f"{kernel.name} {shape}: {times}.", *result.notes, flush=True)


def anonymous(entry: Entry) -> Entry:
    """Without the host's name, and the notes, which may quote an error with its paths."""
    origin = entry.origin.model_dump() | {"host": "bundled"}
    return Entry(**entry.model_dump() | {"origin": origin, "notes": [], "replaces": []})


def write(kernel: vt.Kernel, database: vt.Database, folder: Path) -> int:
    try:
        earlier = vt.Database(kernel.declaration.bundled).entries(kernel.name)
    except vt.DatabaseError:
        earlier = []
    entries = (entry for entry in database.live(kernel.name, kernel.judge_id) if is_fit_to_ship(entry))
    # An earlier winner that has been found wrong since must go too.
    revocations = [each for entry in earlier for each in database.revocations(entry.scope, [entry.config])]
    newest_first = [*entries, *resolve.live(earlier, revocations, kernel.judge_id)]
    winners = resolve.winners(sorted(newest_first, key=lambda e: resolve.EVIDENCE_RANK[e.evidence])).values()
    shipped = [anonymous(entry) for entry in winners if entry.scope.code == kernel.code.digest]
    (folder / f"{kernel.name}.json").write_bytes(b"".join(database_file.lines(rows(*shipped))))
    return len(shipped)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--db", type=Path, help="the database to go on from, and tune into")
    parser.add_argument("--seconds", type=float, default=math.inf, help="a limit; with 0 it only writes")
    parser.add_argument("--out", type=Path, default=FOLDER, help="in place of kernels/bundle")
    arguments = parser.parse_args()
    vt.prestart()
    from veritune import kernels

    arguments.out.mkdir(parents=True, exist_ok=True)
    deadline = began + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        vt.use(database := vt.Database(arguments.db or f"{folder}/bundle.db"))
        counts = {name: write(getattr(kernels, name), database, arguments.out) for name in kernels.__all__}
        for name, workloads in groups():
            if deadline - time.monotonic() < LEAST_S:
                print(f"Time ran out at {name}, {workloads[0].label}.")
                break
            kernel = getattr(kernels, name)
            tune(kernel, uncovered(kernel, workloads, database), database, deadline)
            counts[name] = write(kernel, database, arguments.out)  # Now, so that being killed loses little.
    print(f"Entries in {arguments.out}:", ", ".join(f"{name} {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
