"""Which stored entries `verify` still has to look at, and which have a successor already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.jobs.results import Verification
from veritune.tuner.jobs.seeds import fitted
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.lookup.kernel import Kernel


@dataclass(frozen=True)
class Candidate:
    """A stored entry, with a workload like the one that it was tuned on."""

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


def candidate_for(entry: Entry, workload: Workload) -> Candidate:
    config = entry.config if entry.scope.id == workload.scope.id else fitted(entry.config, workload)
    try:
        applies = config is not None and workload.declaration.applies(config, workload.shape)
    except DeclarationError:
        applies = False  # `where` asks for a parameter that the space has gained since.
    return Candidate(entry, workload, config if applies else None)


class Succession:
    def __init__(self, kernel: Kernel, database: Database) -> None:
        self._kernel, self._database = kernel, database
        self.adopted: dict[str, Bucket] = {}  # This job's new entries, with the bucket each was to cover.

    def is_due(self, candidate: Candidate) -> bool:
        """Not if it is known to be wrong here, nor if another entry has taken its place."""
        workload = candidate.workload
        if candidate.config and self.is_revoked(candidate.config, workload):
            return False
        return candidate.is_served or not any(self._stands_for(e, candidate) for e in self.serving(workload))

    def serving(self, workload: Workload) -> list[Entry]:
        holding = self._database.holding(workload.scope, workload.shape, self._kernel.judge_id)
        return list(filter(resolve.served, holding))

    def _stands_for(self, entry: Entry, candidate: Candidate) -> bool:
        bucket, offered = candidate.workload.bucket, candidate.entry
        if entry.id in self.adopted:
            return self.adopted[entry.id].encloses(bucket)
        # A file that was imported since, such as a table's next version, may hold news.
        if candidate.config and offered.scope.is_imported and offered.origin.created > entry.origin.created:
            return entry.config == candidate.config and entry.bucket.encloses(bucket)
        return True

    def is_revoked(self, config: Config, workload: Workload) -> bool:
        return any(
            resolve.binding(revocation, self._kernel.judge_id) and workload.bucket.holds(revocation.shape)
            for revocation in self._database.revocations(workload.scope, [config])
        )


def has_successor(entry: Entry, shape: Shape, entries: Sequence[Entry]) -> bool:
    """For an entry with no sure call to go by: whether it was tuned again, or adopted, since."""

    def succeeds(other: Entry) -> bool:
        if not entry.scope.is_imported:
            is_same_call = (other.dtype, other.scope.arguments) == (entry.dtype, entry.scope.arguments)
            return is_same_call and other.bucket.holds(shape)
        # What its file left out was given to the run that adopted it.
        shared = {name: size for name, size in shape.items() if name in other.bucket}
        is_held = other.bucket.admits(shared)
        return entry.dtype in (None, other.dtype) and is_held and bool(shared or not shape)

    later = (e for e in entries if e.scope.id != entry.scope.id and e.origin.created > entry.origin.created)
    return any(map(succeeds, filter(resolve.served, later)))
