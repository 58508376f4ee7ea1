"""What `verify` does with each entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage import ranges, resolve
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation
from veritune.storage.selection import model_name
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.jobs.examining import Examination
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.rebuilding import Rebuilder
from veritune.tuner.jobs.reproduce import with_command
from veritune.tuner.jobs.results import Verification
from veritune.tuner.jobs.seeds import fitted
from veritune.tuner.jobs.standard import NoStandard
from veritune.tuner.jobs.winner import Winner, make_entry
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.process import Stop


@dataclass(frozen=True)
class _Candidate:
    entry: Entry
    workload: Workload
    config: Config | None  # None if the entry's cannot run here

    @property
    def is_served(self) -> bool:
        return self.entry.scope.id == self.workload.scope.id and resolve.served(self.entry)

    def ended(self, status: Any, reason: str | None = None, **fields: Any) -> Verification:
        config = self.workload.in_order(self.config or self.entry.config)
        return Verification(
            entry=self.entry, status=status, shape=self.workload.shape, config=config, reason=reason, **fields
        )


class Verifier:
    def __init__(
        self, kernel: Kernel, database: Database, options: Options, stored: Sequence[Entry], stop: Stop
    ) -> None:
        self._kernel, self._database, self._options, self._stop = kernel, database, options, stop
        others = (e for e in stored if e.scope.code != kernel.code.digest and not e.scope.is_imported)
        self._other_code_tuned = max((entry.origin.created for entry in others), default="")
        self._adopted: dict[str, ranges.Bucket] = {}  # By id, the bucket that each was meant to cover.

    def verify(self, entries: Sequence[Entry], rebuilder: Rebuilder) -> list[Verification]:
        found, candidates, compiling = [], [], set()
        for entry in entries:
            try:
                candidate = _candidate(entry, workload := rebuilder.workload(entry))
            except (InputError, DeclarationError) as error:
                if not _has_successor(entry, entry.shape, entries):
                    found.append(_unmade(entry, str(error)))
                continue
            is_dtype_a_guess = entry.scope.is_imported and not (entry.dtype or self._options.dtype)
            if is_dtype_a_guess and _has_successor(entry, workload.shape, entries):
                continue
            candidates.append(candidate)
            place = workload.scope.id, key_of(workload.bucket)
            if candidate.config and place not in compiling and self._is_due(candidate):
                compiling.add(place)  # All compile side by side, while the first are checked.
                default = [] if candidate.is_served else [workload.default]
                workload.station.order([candidate.config, *default], [None], self._stop)
                workload.station.rig.runner.release(workload.station.problem)
        reporter, number = Reporter(self._options, len(compiling)), 0
        for candidate in filter(self._is_due, candidates):
            workload, number = candidate.workload, min(number + 1, len(compiling)) or 1
            reporter.begin(workload, number, 0, 1)
            reporter.tell("check", [], None)
            found.append(self._examine(candidate))
            workload.station.rig.runner.release(workload.station.problem)
        return found

    def _is_due(self, candidate: _Candidate) -> bool:
        """Not if it is known to be wrong here, nor if another entry has taken its place."""
        workload = candidate.workload
        if candidate.config and self._is_revoked(candidate.config, workload):
            return False
        return candidate.is_served or not any(self._stands_for(e, candidate) for e in self._serving(workload))

    def _serving(self, workload: Workload) -> list[Entry]:
        holding = self._database.holding(workload.scope, workload.shape, self._kernel.judge_id)
        return list(filter(resolve.served, holding))

    def _stands_for(self, entry: Entry, candidate: _Candidate) -> bool:
        bucket, offered = candidate.workload.bucket, candidate.entry
        if entry.id in self._adopted:
            return ranges.encloses(self._adopted[entry.id], bucket)
        # A file that was imported since, such as a table's next version, may hold news.
        if candidate.config and offered.scope.is_imported and offered.origin.created > entry.origin.created:
            return entry.config == candidate.config and ranges.encloses(entry.bucket, bucket)
        return True

    def _is_revoked(self, config: Config, workload: Workload) -> bool:
        return any(
            resolve.binding(revocation, self._kernel.judge_id)
            and ranges.holds(workload.bucket, revocation.shape)
            for revocation in self._database.revocations(workload.scope, [config])
        )

    def _examine(self, candidate: _Candidate) -> Verification:
        entry, workload, config = candidate.entry, candidate.workload, candidate.config
        if config is None:
            return candidate.ended(
                "failed", f"It does not fit the kernel, whose default is {words(workload.default)}."
            )
        try:
            examination = Examination(workload, self._database, self._options, self._stop)
        except NoStandard as failure:
            return candidate.ended("unchecked", str(failure))
        if isinstance(outcome := examination.check(config), Winner):
            return (self._confirm if candidate.is_served else self._adopt)(candidate, examination, outcome)
        if examination.is_check_sound and entry.scope.is_imported and _is_as_imported(candidate):
            # Or it would go out again in a table.
            why = str(outcome.reason)
            self._database.add(
                [Revocation(scope=entry.scope, config=entry.config, shape=entry.shape, reason=why)]
            )
        status = "revoked" if self._is_revoked(config, workload) else "failed"
        return candidate.ended(status, with_command(outcome, workload).reason)

    def _adopt(self, candidate: _Candidate, examination: Examination, winner: Winner) -> Verification:
        workload, best, status, notes = candidate.workload, winner, "adopted", []
        outrun = [entry for entry in self._serving(workload) if entry.id not in self._adopted]
        for config, time_us in examination.race(winner, [entry.config for entry in outrun]):
            if not self._is_revoked(config, workload) and isinstance(
                rival := examination.check(config), Winner
            ):
                rival.time_us, rival.default_us = time_us, winner.default_us
                name = "The default" if config == workload.default else "The config that was served"
                best, status, notes = rival, "slower", [f"{name} is faster, and takes its place."]
                break
        self._database.add([stored := make_entry(workload, best, outrun)])
        self._adopted[stored.id] = workload.bucket
        reason = " ".join([*notes, *stored.notes]) or None
        return candidate.ended(
            status, reason, time_us=winner.time_us, default_us=winner.default_us, stored=stored
        )

    def _confirm(self, candidate: _Candidate, examination: Examination, winner: Winner) -> Verification:
        entry, stored = candidate.entry, None
        for shape, reason in examination.unchecked:
            return candidate.ended("unchecked", f"{words(shape)} could not be checked ({reason}).")
        if entry.origin.created < self._other_code_tuned:
            # The code has gone back to what it was. `list` and `prune` go by dates, so they are told.
            examination.race(winner)
            stored = make_entry(candidate.workload, winner, [entry], search=entry.search)
            self._database.add([stored])
        return candidate.ended("ok", time_us=winner.time_us, default_us=winner.default_us, stored=stored)


def _candidate(entry: Entry, workload: Workload) -> _Candidate:
    config = entry.config if entry.scope.id == workload.scope.id else fitted(entry.config, workload)
    try:
        applies = config is not None and workload.declaration.applies(config, workload.shape)
    except DeclarationError:
        applies = False  # `where` asks for a parameter that the space has gained since.
    return _Candidate(entry, workload, config if applies else None)


def _unmade(entry: Entry, reason: str) -> Verification:
    return Verification(
        entry=entry, status="unchecked", shape=entry.shape, config=entry.config, reason=reason
    )


def _is_as_imported(candidate: _Candidate) -> bool:
    """Whether what ran is what the file said, on the device that it named."""
    entry, scope = candidate.entry, candidate.workload.scope
    return candidate.config == entry.config and model_name(entry.device) == model_name(scope.device)


def _has_successor(entry: Entry, shape: Shape, entries: Sequence[Entry]) -> bool:
    """For an entry with no sure call to go by: whether it was tuned again, or adopted, since."""

    def succeeds(other: Entry) -> bool:
        if not entry.scope.is_imported:
            is_same_call = (other.dtype, other.scope.arguments) == (entry.dtype, entry.scope.arguments)
            return is_same_call and ranges.holds(other.bucket, shape)
        # What its file left out was given to the run that adopted it.
        shared = {name: size for name, size in shape.items() if name in other.bucket}
        is_held = ranges.holds({name: other.bucket[name] for name in shared}, shared)
        return entry.dtype in (None, other.dtype) and is_held and bool(shared or not shape)

    later = (e for e in entries if e.scope.id != entry.scope.id and e.origin.created > entry.origin.created)
    return any(map(succeeds, filter(resolve.served, later)))
