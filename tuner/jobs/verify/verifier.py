"""What `verify` does with each entry."""

from collections.abc import Sequence

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation
from veritune.storage.selection import model_name
from veritune.storage.values import key_of, words
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.reproduce import with_command
from veritune.tuner.jobs.results import Verification
from veritune.tuner.jobs.standard import NoStandard
from veritune.tuner.jobs.verify.examining import Examination
from veritune.tuner.jobs.verify.rebuilding import Rebuilder
from veritune.tuner.jobs.verify.succession import Candidate, Succession, candidate_for, has_successor
from veritune.tuner.jobs.winner import Winner, bucket_shapes, make_entry
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.process import Stop


class Verifier:
    def __init__(
        self, kernel: Kernel, database: Database, options: Options, stored: Sequence[Entry], stop: Stop
    ) -> None:
        self._database, self._options, self._stop = database, options, stop
        others = (e for e in stored if e.scope.code != kernel.code.digest and not e.scope.is_imported)
        self._other_code_tuned = max((entry.origin.created for entry in others), default="")
        self._succession = Succession(kernel, database)

    def verify(self, entries: Sequence[Entry], rebuilder: Rebuilder) -> list[Verification]:
        found, candidates = [], []
        for entry in entries:
            try:
                candidate = candidate_for(entry, rebuilder.workload(entry))
            except (InputError, DeclarationError) as error:
                if not has_successor(entry, entry.shape, entries):
                    found.append(_unmade(entry, str(error)))
                continue
            is_dtype_a_guess = entry.scope.is_imported and not (entry.dtype or self._options.dtype)
            if not (is_dtype_a_guess and has_successor(entry, candidate.workload.shape, entries)):
                candidates.append(candidate)
        expected = self._start_compiles(candidates)
        reporter = Reporter(self._options, expected)
        # Lazily: an entry that is adopted may stand for later ones.
        for number, candidate in enumerate(filter(self._succession.is_due, candidates), 1):
            workload = candidate.workload
            reporter.begin(workload, min(number, expected) or 1, 0, 1)
            reporter.tell("check", [], None)
            found.append(self._examine(candidate))
            workload.station.rig.runner.release(workload.station.problem)
        return found

    def _start_compiles(self, candidates: Sequence[Candidate]) -> int:
        """For the first candidate of each bucket, so that all compile side by side. Gives their number."""
        buckets = set()
        for candidate in candidates:
            workload, station = candidate.workload, candidate.workload.station
            bucket = workload.scope.id, key_of(workload.bucket)
            if candidate.config and bucket not in buckets and self._succession.is_due(candidate):
                buckets.add(bucket)
                if station.rig.compiles:
                    default = [] if candidate.is_served else [workload.default]
                    station.order([candidate.config, *default], [None], self._stop)
                    bucket_shapes(workload, candidate.config, self._stop)
                    station.rig.runner.release(station.problem)
        return len(buckets)

    def _examine(self, candidate: Candidate) -> Verification:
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
            # Revoked in the other tool's scope too, or `export` would write it to that tool's files again.
            why = str(outcome.reason)
            self._database.add(
                [Revocation(scope=entry.scope, config=entry.config, shape=entry.shape, reason=why)]
            )
        status = "revoked" if self._succession.is_revoked(config, workload) else "failed"
        return candidate.ended(status, with_command(outcome, workload).reason)

    def _adopt(self, candidate: Candidate, examination: Examination, winner: Winner) -> Verification:
        workload, best, status, notes = candidate.workload, winner, "adopted", []
        outrun = [
            entry for entry in self._succession.serving(workload) if entry.id not in self._succession.adopted
        ]
        for config, time_us in examination.race(winner, [entry.config for entry in outrun]):
            if not self._succession.is_revoked(config, workload) and isinstance(
                rival := examination.check(config), Winner
            ):
                rival.time_us, rival.default_us = time_us, winner.default_us
                name = "The default" if config == workload.default else "The config that was served"
                best, status, notes = rival, "slower", [f"{name} is faster, and takes its place."]
                break
        self._database.add([stored := make_entry(workload, best, outrun)])
        self._succession.adopted[stored.id] = workload.bucket
        reason = " ".join([*notes, *stored.notes]) or None
        return candidate.ended(
            status, reason, time_us=winner.time_us, default_us=winner.default_us, stored=stored
        )

    def _confirm(self, candidate: Candidate, examination: Examination, winner: Winner) -> Verification:
        entry, stored = candidate.entry, None
        if examination.unchecked:
            shape, reason = examination.unchecked[0]
            return candidate.ended("unchecked", f"{words(shape)} could not be checked ({reason}).")
        if entry.origin.created < self._other_code_tuned:
            # The code has gone back to what it was. `list` and `prune` go by dates, so it is stored anew.
            examination.race(winner)
            stored = make_entry(candidate.workload, winner, [entry], search=entry.search)
            self._database.add([stored])
        return candidate.ended("ok", time_us=winner.time_us, default_us=winner.default_us, stored=stored)


def _unmade(entry: Entry, reason: str) -> Verification:
    return Verification(
        entry=entry, status="unchecked", shape=entry.shape, config=entry.config, reason=reason
    )


def _is_as_imported(candidate: Candidate) -> bool:
    """Whether what ran is what the file said, on the device that it named."""
    entry, scope = candidate.entry, candidate.workload.scope
    return candidate.config == entry.config and model_name(entry.device) == model_name(scope.device)
