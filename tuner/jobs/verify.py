"""A job that checks stored entries here. It adopts stale and imported ones, and revokes wrong ones."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Replacement, Revocation, now
from veritune.storage.selection import model_name
from veritune.storage.stores.memory import DryRunStore
from veritune.storage.stores.urls import Location, missing_file_hint
from veritune.storage.values import Config, Shape, key_of, words
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner.declare.call import Call
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.expected import NothingCouldFail, NothingToCheckAgainst, compute_expected
from veritune.tuner.jobs.finals import Race
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs
from veritune.tuner.jobs.priors import fitted
from veritune.tuner.jobs.qualify import Qualified, Winner, make_entry, qualify
from veritune.tuner.jobs.report import ProgressReporter, with_command
from veritune.tuner.jobs.results import Verification, VerificationStatus
from veritune.tuner.jobs.stored_workloads import Rebuilder, rebuilding
from veritune.tuner.jobs.trials import TrialLog
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup import bundles, serving, staleness
from veritune.tuner.lookup.choice import applies
from veritune.tuner.lookup.kernel import Kernel, expect_kernel
from veritune.tuner.processes.harness import Timing
from veritune.tuner.scope.devices import Device
from veritune.tuner.search.evaluator import Trial

log = logging.getLogger("veritune")

_WITNESSES = 3  # So many other configs are tried where one is wrong, to see whether the check is at fault.
_IF_NOT_WRITTEN: dict[str, VerificationStatus] = {"adopted": "stale", "slower": "stale", "revoked": "wrong"}


def prepare(kernel: Kernel, db: "Database | Location | None", sizes: Shape, *, is_dry_run: bool) -> Database:
    """Checks the arguments of `vt.verify`, and returns the database that its job writes to."""
    expect_kernel(kernel)
    if (taken := kernel.declaration.size_parameters()) is not None:
        refuse_unknown_sizes(kernel.name, sizes, [parameter.name for parameter in taken])
    serving.refresh()  # The job is for the code as it is now.
    database = serving.job_database(db)
    return Database(DryRunStore(database.store)) if is_dry_run else database


def run_verify(
    kernel: Kernel,
    options: Options,
    database: Database,
    sizes: Shape,
    calls: Sequence[Any],
    *,
    is_dry_run: bool,
    is_bundled: bool = False,
) -> list[Verification]:
    """The body of `vt.verify`."""
    source = bundles.database_of(kernel.declaration) if is_bundled else database
    if not (stored := _without_namesakes(kernel, source.live(kernel.name, kernel.judge_id))):
        hint = missing_file_hint(source.store) + _hint(kernel, source, is_bundled)
        log.warning("%s has no entries in %s.%s", kernel.name, source.store.name, hint)
        return []
    found = verify_entries(kernel, stored, options, database, sizes, calls, is_dry_run=is_dry_run)
    found.sort(key=lambda verification: resolve.reading_order(verification.entry))
    if is_dry_run:
        return [replace(v, status=_IF_NOT_WRITTEN.get(v.status, v.status), stored=None) for v in found]
    return found


def verify_entries(
    kernel: Kernel,
    stored: list[Entry],
    options: Options,
    database: Database,
    sizes: Shape,
    calls: Sequence[Any],
    *,
    is_dry_run: bool = False,
) -> list[Verification]:
    """Checks those of `stored` that are for this device, and writes the outcomes to `database`."""
    database.add([])  # A database that cannot be written fails now.
    if isinstance(kernel, KernelWithOwnJobs):

        def verify_one(one: Kernel, entries: list[Entry], call: Call) -> list[Verification]:
            return verify_entries(one, entries, options, database, {}, [call], is_dry_run=is_dry_run)

        return kernel.verify(stored, options, sizes, calls, verify_one)
    with rebuilding(kernel, options, sizes, calls) as rebuilder:
        if not is_dry_run:
            staleness.save_sources(kernel)
        entries = _for_this_device(stored, kernel, rebuilder.processes.device)
        found = list(_Verifier(kernel, database, options, stored, rebuilder).verify(entries))
        if entries and not found and not kernel.declaration.is_autotuned:  # That goes on to a search.
            log.warning("All of %s's entries are known to be wrong here. Tune it.", kernel.name)
    return found


def _without_namesakes(kernel: Kernel, stored: list[Entry]) -> list[Entry]:
    """A bare name means the built-in kernel, which must not adopt the entries of a user's own `matmul`."""
    if not (kernel.declaration.address or "").startswith("veritune.kernels."):
        return stored
    others = {entry.origin.declared_in for entry in stored if entry.origin.package not in (None, "veritune")}
    for module in sorted(map(str, others)):
        name = kernel.name
        log.warning("%s is the built-in kernel. For the entries of yours, name %s:%s.", name, module, name)
    return [entry for entry in stored if entry.origin.declared_in not in others]


def _hint(kernel: Kernel, database: Database, is_bundled: bool) -> str:
    """Where the entries may be, when a database has none for a kernel."""
    # Other tools' files are stored under those tools' names for a kernel, unless the user gave one.
    imported = {index.scope.kernel for index in database.indexes() if index.scope.is_imported}
    if names := sorted(imported - {kernel.name})[:5]:
        return (
            f" Files were imported as {listing(names)}. To use them, import them with --kernel {kernel.name}."
        )
    return " To check its bundle, pass --bundled." if kernel.declaration.bundled and not is_bundled else ""


def _for_this_device(stored: list[Entry], kernel: Kernel, device: Device) -> list[Entry]:
    """In the order to check them: the served, then the stale from the newest scope on, then the imported."""
    own = [entry for entry in stored if entry.scope.hardware == device.hardware]
    newest = {entry.scope.id: entry.origin.created for entry in sorted(own, key=lambda e: e.origin.created)}
    current = kernel.code.digest, kernel.code.compiler_version(device)
    own.sort(key=lambda entry: newest[entry.scope.id], reverse=True)
    own.sort(key=lambda entry: (entry.scope.code, entry.scope.compiler) != current)
    imported = [entry for entry in stored if entry.scope.is_imported]
    # Where this device has no imported entries, another's are a fair start: they are checked like any other.
    if any(model_name(entry.device) == model_name(device.name) for entry in imported):
        imported = [entry for entry in imported if model_name(entry.device) in ("", model_name(device.name))]
    if not own and not imported:
        devices = listing(sorted({entry.device for entry in stored}))
        log.warning("%s has no entries for %s, only for %s.", kernel.name, device.name, devices)
    return own + imported


@dataclass(frozen=True)
class _EntryToVerify:
    """A stored entry, with a workload like the one that it was tuned on, and its config in today's terms."""

    entry: Entry
    workload: Workload
    config: Config | None  # None if the entry's config cannot run here.

    @classmethod
    def of(cls, entry: Entry, workload: Workload) -> "_EntryToVerify":
        config = entry.config if entry.scope.id == workload.scope.id else fitted(entry.config, workload)
        fits = config is not None and applies(workload.declaration, config, workload.shape)
        return cls(entry, workload, config if fits else None)

    @property
    def is_served(self) -> bool:
        return self.entry.scope.id == self.workload.scope.id and self.workload.is_served(self.entry)

    @property
    def is_as_imported(self) -> bool:
        """Whether what runs is what another tool's file said, on the device that it named."""
        is_same_device = model_name(self.entry.device) == model_name(self.workload.scope.device)
        return self.entry.scope.is_imported and self.config == self.entry.config and is_same_device

    def ended(
        self,
        status: VerificationStatus,
        reason: str | None = None,
        winner: Winner | None = None,
        stored: Entry | None = None,
    ) -> Verification:
        return Verification(
            entry=self.entry,
            status=status,
            shape=self.workload.shape,
            config=self.workload.in_order(self.config or self.entry.config),
            reason=reason,
            time_us=winner.time_us if winner else None,
            default_us=winner.default_us if winner else None,
            stored=stored,
        )


class _Verifier:
    """Takes the entries in turn. Outcomes are stored as trials, so configs are revoked as in a search."""

    def __init__(
        self,
        kernel: Kernel,
        database: Database,
        options: Options,
        stored: Sequence[Entry],
        rebuilder: Rebuilder,
    ) -> None:
        self._kernel, self._database, self._options = kernel, database, options
        self._rebuilder, self._budget = rebuilder, rebuilder.budget
        others = (e for e in stored if e.scope.code != kernel.code.digest and not e.scope.is_imported)
        self._other_code_tuned = max((entry.origin.created for entry in others), default="")
        self._adopted: dict[str, Bucket] = {}  # This job's new entries, with the buckets they were to cover.

    def verify(self, entries: Sequence[Entry]) -> Iterator[Verification]:
        def has_successor(entry: Entry, shape: Shape) -> bool:
            return any(resolve.supersedes(other, entry, shape) for other in entries)

        items = []
        for entry in entries:
            try:
                item = _EntryToVerify.of(entry, self._rebuilder.workload(entry))
            except InputError as error:
                if not has_successor(entry, entry.shape):
                    why = str(error)
                    yield Verification(
                        entry=entry, status="unchecked", shape=entry.shape, config=entry.config, reason=why
                    )
                continue
            is_dtype_a_guess = entry.scope.is_imported and not (entry.dtype or self._options.dtype)
            if not (is_dtype_a_guess and has_successor(entry, item.workload.shape)):
                items.append(item)
        expected = self._start_compiles(items)
        reporter = ProgressReporter(self._options, expected)
        # The filter is lazy, because an entry that is adopted may make later ones needless.
        for number, item in enumerate(filter(self._is_due, items), 1):
            reporter.begin(item.workload, min(number, expected) or 1, 0, 1)
            reporter.tell("check", [], None)
            yield self._verify(item)
            item.workload.release()

    def _start_compiles(self, items: Sequence[_EntryToVerify]) -> int:
        """Has the first entry of each bucket compile, all side by side. Returns the number of buckets."""
        buckets = set()
        for item in items:
            workload = item.workload
            bucket = workload.scope.id, key_of(workload.bucket)
            if item.config and bucket not in buckets and self._is_due(item):
                buckets.add(bucket)
                if workload.processes.compiles:
                    rivals = [] if item.is_served else [workload.default]
                    workload.start_compiles([item.config, *rivals], self._budget)
                    workload.bucket_shapes(item.config, self._budget)
                    workload.release()
        return len(buckets)

    def _is_due(self, item: _EntryToVerify) -> bool:
        """An entry is left out if it is known to be wrong here, or if another is served in its place."""
        entry, workload = item.entry, item.workload

        def takes_its_place(served: Entry) -> bool:
            if not {*served.backward} >= {*entry.backward}:
                return False
            if served.id in self._adopted:
                return self._adopted[served.id].encloses(workload.bucket)
            # A file that was imported since, such as a table's next version, may have something new.
            if item.config and entry.scope.is_imported and entry.origin.created > served.origin.created:
                return served.config == item.config and served.bucket.encloses(workload.bucket)
            return True

        if item.config and self._is_revoked(item.config, workload, entry):
            return False
        return item.is_served or not any(map(takes_its_place, self._served(workload)))

    def _verify(self, item: _EntryToVerify) -> Verification:
        entry, workload, config = item.entry, item.workload, item.config
        if config is None:
            default = words(workload.default)
            return item.ended("failed", f"It does not fit the kernel, whose default is {default}.")
        trials = TrialLog(workload, self._database)
        try:
            compute_expected(workload, self._budget)
        except NothingToCheckAgainst as error:
            if isinstance(error, NothingCouldFail) and self._was_tuned_on_blind_inputs(item):
                self._database.add([Replacement(scope=entry.scope, entry=entry.id)])
                return item.ended(
                    "unchecked",
                    f"{error} It was tuned on such inputs too, so `verify` stops it being served.",
                )
            return item.ended("unchecked", str(error))
        if isinstance(outcome := self._qualify(config, workload, trials), Winner):
            return (self._confirm if item.is_served else self._adopt)(item, outcome, trials)
        trial, is_confirmed = outcome
        if is_confirmed and item.is_as_imported:
            # Unless it is revoked in the other tool's scope too, `export` writes it to that tool's files.
            there = entry.model_dump(include={"scope", "config", "shape"})
            self._database.add(
                [Revocation.model_validate(there | {"reason": trial.reason, "created": now()})]
            )
        status: VerificationStatus = "revoked" if self._is_revoked(config, workload, entry) else "failed"
        if trial.cause is Cause.OUTVOTED and item.is_served and entry.evidence == "reference":
            status = "unchecked"  # The kernel has lost its reference, and a vote does not end such an entry.
        return item.ended(status, with_command(trial, workload).reason)

    def _was_tuned_on_blind_inputs(self, item: _EntryToVerify) -> bool:
        """Whether the first release tuned a served entry on this very `inputs`. It took any values."""
        entry, workload = item.entry, item.workload
        is_from_first_release = not hasattr(entry.origin, "definition")
        has_same_inputs = workload.spec.sizes is not None and entry.judge == self._kernel.judge_id()
        is_served = any(each.id == entry.id for each in self._served(workload))
        return is_from_first_release and has_same_inputs and is_served

    def _confirm(self, item: _EntryToVerify, winner: Winner, trials: TrialLog) -> Verification:
        """Ends the check of an entry that is served here already."""
        entry = item.entry
        for shape, why in winner.qualified.unchecked[:1]:
            return item.ended("unchecked", f"{words(shape)} could not be checked ({why}).")
        if entry.origin.created >= self._other_code_tuned and {*item.workload.backward} <= {*entry.backward}:
            return item.ended("ok", winner=winner)
        # The entry is stored anew, because more gradients have been checked, or because the code has gone
        # back to what it was and `list` and `prune` go by dates.
        winner, _ = self._race(winner, item.workload, trials)
        self._database.add([stored := make_entry(item.workload, winner, [entry], search=entry.search)])
        return item.ended("ok", winner=winner, stored=stored)

    def _adopt(self, item: _EntryToVerify, winner: Winner, trials: TrialLog) -> Verification:
        """Stores an entry for a stale or imported config that passed, or for a rival that is faster."""
        workload = item.workload
        incumbents = [entry for entry in self._served(workload) if entry.id not in self._adopted]
        winner, faster = self._race(winner, workload, trials, [entry.config for entry in incumbents])
        best, notes = winner, []
        for config, time_us in faster:
            rival = None if self._is_revoked(config, workload) else self._qualify(config, workload, trials)
            if isinstance(rival, Winner):
                name = "The default" if config == workload.default else "The config that was served"
                best = Winner(rival.qualified, time_us, winner.default_us)
                notes.append(f"{name} is faster, and takes its place.")
                break
        beaten = [entry for entry in incumbents if entry.config in trials]
        # An entry whose `where` or `shape` has changed is replaced. One for other values is kept for those.
        if item.entry.scope.id == workload.scope.id and workload.has_values_of(item.entry):
            beaten.append(item.entry)
        self._database.add([stored := make_entry(workload, best, beaten)])
        self._adopted[stored.id] = workload.bucket
        reason = " ".join([*notes, *stored.notes]) or None
        return item.ended("adopted" if best is winner else "slower", reason, winner, stored)

    def _qualify(self, config: Config, workload: Workload, trials: TrialLog) -> Winner | tuple[Trial, bool]:
        """Returns the winner that a config would be, or its rejection and whether that holds for good."""
        outcome: Timing | Qualified | Failure
        if isinstance(outcome := workload.trial(config, self._budget), Timing):
            trials.record([(config, timing := outcome)])
            outcome = qualify(config, workload, self._budget)
            if isinstance(outcome, Qualified):
                return Winner(outcome, timing.time_us, None)
        [trial] = trials.record([(config, outcome)])
        trial = replace(trial, cause=outcome.cause)
        if not outcome.revokes or workload.declaration.reference is None:
            return trial, False
        # If another config passes on that shape, the check is not what is wrong.
        shape = outcome.shape or workload.shape
        others = (c for c in workload.declaration.untuned(shape, workload.processes.device) if c != config)
        if is_sound := any(self._passes(c, shape, workload) for c in itertools.islice(others, _WITNESSES)):
            trials.confirm_revocations([shape])
        return trial, is_sound

    def _passes(self, config: Config, shape: Shape, workload: Workload) -> bool:
        if shape == workload.shape:
            return not isinstance(workload.check(config, self._budget), Failure)
        coverage = workload.sweep(config, [shape], self._budget)
        return not isinstance(coverage, Failure) and bool(coverage.checked)

    def _race(
        self, winner: Winner, workload: Workload, trials: TrialLog, served: Sequence[Config] = ()
    ) -> tuple[Winner, list[tuple[Config, float]]]:
        """Times a winner beside the default and `served`.

        Returns it with its new times, and the rivals that beat it by more than the noise, fastest first.
        """
        own, default = key_of(winner.qualified.config), key_of(workload.default)
        configs: dict[str, Config] = {own: winner.qualified.config}
        for key, rival in {key_of(each): each for each in (workload.default, *served)}.items():
            if key != own:
                trials.record([(rival, outcome := workload.trial(rival, self._budget))])
                configs |= {key: rival} if isinstance(outcome, Timing) else {}
        race = Race(workload, configs, self._budget)
        race.run(list(configs))
        times = {key: race.time_us(key) for key in configs if key in race}
        faster = [key for key in times if key != own and own in times and race.beats(key, own)]
        timed = Winner(winner.qualified, times.get(own, winner.time_us), times.get(default))
        return timed, [(configs[key], times[key]) for key in sorted(faster, key=times.__getitem__)]

    def _served(self, workload: Workload) -> list[Entry]:
        holding = self._database.holding(workload.scope, workload.shape, self._kernel.judge_id)
        return list(filter(workload.is_served, holding))

    def _is_revoked(self, config: Config, workload: Workload, entry: Entry | None = None) -> bool:
        """A wrong gradient ends an `entry` for inference only once another config has got it right."""
        found = filter(workload.is_bound_by, self._database.revocations(workload.scope, [config]))
        return any(not entry or entry.backward or resolve.binding(r, self._kernel.judge_id) for r in found)
