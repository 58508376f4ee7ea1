"""Brings the winners that ship with the built-in kernels up to date for this GPU and this Triton.

    python scripts/make_bundle.py [OPTION ...] [KERNEL ...]

1. It renews this GPU's winners that are for other code or another Triton, as `veritune verify` does.
2. It searches again for the kernels of --retune. The renewed winners compete.
3. It tunes the workloads that still have no winner: those of bench_kernels.py, then of workloads/models.py.

The bundle is written after each step of each kernel, so a later run goes on from there. Winners for other
Tritons stay, since a kernel's code may differ there. One for older code on this Triton stays until it is
renewed, since its GPU may get its turn later. The vendor's library ships only where it is clearly faster than
the earlier winner, and never for a bucket in which it may be slow.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import veritune as vt
from vendor_library import bars_library, is_library, only_ties_with, space_without_library
from veritune.storage import resolve
from veritune.storage.formats import database_file
from veritune.storage.partitions import rows
from veritune.storage.records import Entry
from veritune.storage.values import words

if TYPE_CHECKING:
    from veritune.tuner.scope.devices import Device
    from workloads import Workload

FOLDER = Path(__file__).resolve().parents[1] / "kernels" / "bundle"
# What a workload seldom takes more than, and the least that one is worth starting with.
AMPLE_S, LEAST_S = 12, 5


def is_fit_to_ship(entry: Entry) -> bool:
    """Not if its checks were cut short. Nor with atomics: a call that nobody tuned must be deterministic."""
    from veritune.tuner.jobs.workload import RUNS

    if is_library(entry.config) and bars_library(entry.scope, entry.bucket):
        return False
    return entry.runs >= RUNS and entry.config.get("strategy") != "atomic"


def is_current(entry: Entry, kernel: "vt.Kernel") -> bool:
    """Whether an entry is for the kernel's present code and judge, on any GPU."""
    return (entry.scope.code, entry.judge) == (kernel.code.digest, kernel.judge.digest)


def current_and_stale(entries: Iterable[Entry], kernel: "vt.Kernel") -> tuple[list[Entry], list[Entry]]:
    """Splits the entries for this Triton. Those for another are in neither list: its code may differ."""
    from veritune.tuner.scope import devices

    compiler = kernel.code.compiler_version(devices.describe(devices.serving_device(None)))
    here = [entry for entry in entries if entry.scope.compiler == compiler]
    return [e for e in here if is_current(e, kernel)], [e for e in here if not is_current(e, kernel)]


def bundled(kernel: "vt.Kernel") -> list[Entry]:
    try:
        return vt.Database(kernel.declaration.bundled).entries(kernel.name)
    except vt.DatabaseError:
        return []


def anonymous(entry: Entry) -> Entry:
    """Without the host's name, and the notes, which may quote an error with its paths."""
    origin = entry.origin.model_dump() | {"host": "bundled"}
    return Entry(**entry.model_dump() | {"origin": origin, "notes": [], "replaces": []})


def write(kernel: "vt.Kernel", database: vt.Database, folder: Path, *, drops_stale: bool = False) -> None:
    """Writes the kernel's bundle into `folder`, with the database's winners in place of those it had."""
    earlier, found = bundled(kernel), database.live(kernel.name, kernel.judge_id)
    entries = (entry for entry in found if is_fit_to_ship(entry) and entry.scope.code == kernel.code.digest)
    # An earlier winner that has been found wrong since must go too.
    revocations = [each for entry in earlier for each in database.revocations(entry.scope, [entry.config])]
    earlier = resolve.live(earlier, revocations, kernel.judge_id)
    newest_first = [*(new for new in entries if not any(only_ties_with(new, e) for e in earlier)), *earlier]
    winners = resolve.winners(sorted(newest_first, key=lambda e: resolve.EVIDENCE_RANK[e.evidence]))
    current, stale = current_and_stale(winners, kernel)
    dropped = stale if drops_stale else list(filter(resolve.retuned_in(current), stale))
    shipped = [anonymous(entry) for entry in winners if entry not in dropped]
    (folder / f"{kernel.name}.json").write_bytes(b"".join(database_file.lines(rows(*shipped))))


class BundleMaker:
    """Takes the three steps for one kernel. `deadline` is a time of the monotonic clock."""

    def __init__(
        self, kernel: "vt.Kernel", database: vt.Database, folder: Path, device: "Device", deadline: float
    ) -> None:
        self._kernel, self._database, self._device, self._deadline = kernel, database, device, deadline
        self.write = functools.partial(write, kernel, database, folder)
        if not (file := folder / f"{kernel.name}.json").exists():
            self.write()
        object.__setattr__(kernel.declaration, "bundled", file)  # Lookups and searches go by that file too.
        self.write()
        self._earlier = [entry for entry in bundled(kernel) if entry.scope.hardware == device.hardware]

    def renew(self, workloads: Iterable["Workload"]) -> None:
        """`workloads` supply the arguments that `inputs` cannot make, such as views with four axes."""
        here = self._kernel.code.digest, self._kernel.code.compiler_version(self._device)
        is_served = resolve.retuned_in(e for e in self._earlier if (e.scope.code, e.scope.compiler) == here)
        if left := self._verify([entry for entry in self._earlier if not is_served(entry)], []):
            self._verify(left, [call for call in self._calls(workloads) if self._is_among(call, left)])

    def retune(self, workloads: Iterable["Workload"], trials: int | None, space: dict[str, Any]) -> None:
        """Takes those that have had a winner, less those that have been searched into this database."""
        searched = {entry.id for entry in self._database.entries(self._kernel.name) if entry.search}
        calls = (call for call in self._calls(workloads) if self._is_among(call, self._earlier))
        calls = [call for call in calls if getattr(self._served(call), "id", 0) not in searched]
        self._tune(calls, trials, space)

    def cover(self, workloads: Iterable["Workload"], *, adds: bool) -> None:
        """Tunes those that have lost their winner, and with `adds`, those that never had one."""
        calls = (call for call in self._calls(workloads) if adds or self._is_among(call, self._earlier))
        self._tune([call for call in calls if self._served(call) is None], trials=None, space={})

    def _has_time(self) -> bool:
        return self._deadline - time.monotonic() >= LEAST_S

    def _calls(self, workloads: Iterable["Workload"]) -> Iterator[vt.Call]:
        flags = {"deterministic": True} if self._kernel.name == "reduce" else {}
        return (vt.Call(*workload.make(), **flags) for workload in workloads if self._has_time())

    def _is_among(self, call: vt.Call, entries: Iterable[Entry]) -> bool:
        """Whether one of the entries was tuned on such a call, with whatever code and Triton."""
        query = self._kernel.query(call)
        return any((e.scope.arguments, e.shape) == (query.scope.arguments, query.shape) for e in entries)

    def _served(self, call: vt.Call) -> Entry | None:
        found = self._kernel.lookup(*call.args, **call.kwargs)
        entry = found.entry if found.source == "exact" else None
        return entry if entry and is_fit_to_ship(entry) and is_current(entry, self._kernel) else None

    def _verify(self, entries: list[Entry], calls: list[vt.Call]) -> list[Entry]:
        """One job, which starts every entry's compiles before its first check. Returns the unchecked."""
        # `vt.verify(bundled=True)` would check the entries that are served already too, and has no deadline.
        from veritune.tuner.budget import Cancelled
        from veritune.tuner.jobs.options import Options
        from veritune.tuner.jobs.verify import verify_entries

        found = []
        if entries and self._has_time():
            options = Options(retune=True, deadline=self._deadline)
            with contextlib.suppress(Cancelled):  # The entries that it has renewed are stored.
                found = verify_entries(self._kernel, entries, options, self._database, {}, calls)
            self.write()
        for each in found:
            self._report(each.shape, each.status, each.time_us, each.default_us, each.reason or "")
        return [each.entry for each in found if each.status == "unchecked"]

    def _shippable_space(self, call: vt.Call) -> dict[str, Any]:
        """Leaves the library out where it cannot ship, so that the bucket gets another winner."""
        query = self._kernel.query(call)
        is_barred = bars_library(query.scope, self._kernel.declaration.buckets.of(query.shape))
        return space_without_library(self._kernel, call) if is_barred else {}

    def _tune(self, calls: list[vt.Call], trials: int | None, space: dict[str, Any]) -> None:
        for shippable, alike in itertools.groupby(calls, self._shippable_space):
            self._tune_in_batches(list(alike), trials=trials, space=(shippable | space) or None)

    def _tune_in_batches(self, calls: list[vt.Call], **options: Any) -> None:
        """A job with no limit overlaps its workloads, so only the last ones get one, each for itself."""
        while calls and self._has_time():
            left = self._deadline - time.monotonic()
            count = int(min(len(calls), left / AMPLE_S - 1))
            batch, calls = calls[: max(count, 1)], calls[max(count, 1) :]
            seconds = None if count > 0 else left
            for each in vt.tune(
                self._kernel, batch, db=self._database, seconds=seconds, timeout=AMPLE_S, **options
            ):
                outcome = words(each.winner) if each.winner else "no winner"
                self._report(each.shape, outcome, each.time_us, each.default_us, *each.notes)
            self.write()

    def _report(self, shape: Any, outcome: str, us: float | None, default: float | None, *notes: str) -> None:
        times = f"{us or math.nan:.1f} us, the default {default or math.nan:.1f}"
        print(f"{self._kernel.name} {words(shape)}: {outcome}; {times}.", *notes, flush=True)


def summary(kernel: "vt.Kernel") -> str:
    _, stale = current_and_stale(entries := bundled(kernel), kernel)
    kinds = [f"{e.device}, {e.scope.compiler}" + ", older code" * (e in stale) for e in entries]
    return f"{kernel.name}: " + "; ".join(f"{kinds.count(kind)} for {kind}" for kind in sorted(set(kinds)))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("kernels", nargs="*", help="all unless told")
    add("--retune", action="append", default=[], metavar="KERNEL[:0,2]", help="numbers choose workloads")
    add("--trials", type=int, help="for --retune, as for vt.tune")
    add("--space", type=json.loads, default={}, help='for --retune, as in \'{"algorithm": "library"}\'')
    add("--no-new", action="store_true", help="tune no workload that has never had a winner on this GPU")
    add("--drop-stale", action="store_true", help="drop this Triton's winners for older code at the end")
    add("--db", type=Path, help="a database to tune into, or to go on from, as after bench_kernels.py --db")
    add("--seconds", type=float, default=math.inf, help="a limit; with 0 it only writes")
    add("--out", type=Path, default=FOLDER, help="a folder to write to, and to go on from")
    return parser


def main(given: Sequence[str] | None = None) -> None:
    began, parser = time.monotonic(), make_parser()
    arguments = parser.parse_args(given)
    vt.prestart()
    import workloads
    from veritune import kernels
    from veritune.tuner.scope import devices
    from workloads.models import GROUPS

    try:
        known = dict(workloads.choose(name, GROUPS) for name in arguments.kernels or kernels.__all__)
        retuned = [workloads.choose(text, GROUPS) for text in arguments.retune]
    except ValueError as error:
        parser.error(str(error))
    known = dict(retuned) | known
    headline = [(name, [w for w in workloads.choose(name)[1] if not w.is_nearby]) for name in known]
    arguments.out.mkdir(parents=True, exist_ok=True)
    device, deadline = devices.describe(devices.serving_device(None)), began + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        vt.use(database := vt.Database(arguments.db or f"{folder}/bundle.db"))
        makers = {
            n: BundleMaker(getattr(kernels, n), database, arguments.out, device, deadline) for n in known
        }
        for name, maker in makers.items():
            maker.renew(known[name])
            print(f"Renewing {name} ended after {time.monotonic() - began:.0f} s.", flush=True)
        for name, chosen in retuned:
            makers[name].retune(chosen, arguments.trials, arguments.space)
        for name, maker in makers.items():
            maker.cover(known[name], adds=False)
        for name, group in [] if arguments.no_new else [*headline, *GROUPS]:
            if name in makers:
                makers[name].cover(group, adds=True)
        for maker in makers.values():
            maker.write(drops_stale=arguments.drop_stale)
    ending = "Time ran out" if deadline - time.monotonic() < LEAST_S else "Done"
    print(f"{ending} after {time.monotonic() - began:.0f} s. The entries in {arguments.out}:")
    print(*(summary(getattr(kernels, name)) for name in known), sep="\n")


if __name__ == "__main__":
    main()
