"""Works out from a set of records which entries are live, which one wins, and which have successors.

The order in which the records were written never changes an answer, and no clock changes a winner.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from veritune.storage.bucket import Bucket, is_size
from veritune.storage.records import Entry, Evidence, Lift, Record, Replacement, Revocation
from veritune.storage.values import Shape, key_of

# Returns the fingerprint of a kernel's check. It is lazy because it may import what the reference imports.
Judge = Callable[[], str] | None
# A record that bears on whether an entry is live.
Ending = Revocation | Lift | Replacement
EVIDENCE_RANK = {"reference": 0, "consensus": 1, "imported": 2}


def live(entries: Sequence[Entry], endings: Sequence[Ending], judge: Judge = None) -> list[Entry]:
    """The entries that are neither replaced nor revoked, best first. `judge` is the asking kernel's check."""
    revocations = defaultdict(list)
    # Keyed by scope too. If a record could act on another scope, exporting one scope could revive an entry.
    replaced = {(entry.scope.id, id) for entry in entries for id in entry.replaces}
    replaced.update((each.scope.id, each.entry) for each in endings if isinstance(each, Replacement))
    for revocation in in_force(endings):
        revocations[revocation.scope.id, key_of(revocation.config)].append(revocation)

    def is_ended(entry: Entry) -> bool:
        return (entry.scope.id, entry.id) in replaced or (bool(revocations) and revoked(entry))

    def revoked(entry: Entry) -> bool:
        kernels_judge = entry.judge and entry.judge.partition("+")[0]  # Less its workload's extra checks.
        return any(
            entry.bucket.holds(revocation.shape)
            and (revocation.judge in (kernels_judge, entry.judge) or binding(revocation, judge))
            and not (revocation.is_voted and entry.evidence == "reference")
            and holds_under(revocation, entry.assumed_values.get)
            for revocation in revocations.get((entry.scope.id, key_of(entry.config)), ())
        )

    return sorted(itertools.filterfalse(is_ended, entries) if replaced or revocations else entries, key=rank)


def in_force(records: Sequence[Record]) -> list[Revocation]:
    """The revocations among some records that none of them lifts."""
    lifted = {(r.scope.id, key_of(r.config), r.revocation) for r in records if isinstance(r, Lift)}
    revocations = (record for record in records if isinstance(record, Revocation))
    return [r for r in revocations if not lifted or (r.scope.id, key_of(r.config), r.id) not in lifted]


def binding(revocation: Revocation, judge: Judge) -> bool:
    """Whether a revocation holds for a kernel with this check. One without a judge holds for every check."""
    return revocation.judge is None or (judge is not None and revocation.judge == judge())


def holds_under(record: Record, value_of: Callable[[str], str | None]) -> bool:
    """Whether none of the conditions under which a record was made is known to have another value."""
    return all(value_of(name) in (None, was) for name, was in record.assumed_values.items())


def rank(entry: Entry) -> tuple[int, tuple[int, int], bool, float, str]:
    """A sort key, best first: by evidence, then the narrower bucket, then the gain over the default.

    An entry that was timed with its backward pass comes after one that was not, and `for_gradients` turns
    that round for the calls that need it.
    """
    # A ratio, because times taken on two machines, or on two shapes of a bucket, cannot be compared.
    ratio = entry.time_us / entry.default_us if entry.time_us is not None and entry.default_us else math.inf
    return EVIDENCE_RANK[entry.evidence], entry.bucket.width, bool(entry.backward), ratio, entry.id


def for_gradients(ranked: Iterable[Entry], needed: Collection[str]) -> list[Entry]:
    """The entries for a call that needs these arguments' gradients: first those that have them checked."""
    return sorted(ranked, key=lambda entry: len({*needed} - {*entry.backward}))


def winner_key(entry: Entry) -> tuple[str, ...]:
    """Entries compete to be the winner if they share this: a scope, a bucket and a set of gradients."""
    return entry.scope.id, key_of(entry.bucket), *entry.backward


def winners(ranked: Iterable[Entry]) -> list[Entry]:
    """The best entry for each `winner_key`, from live entries sorted best first.

    An entry that assumes other values than the better ones wins too, since it serves where they do not.
    """
    found = defaultdict[tuple[str, ...], list[Entry]](list)
    for entry in ranked:
        better = found[winner_key(entry)]
        if not any(holds_under(other, entry.assumed_values.get) for other in better):
            better.append(entry)
    return [entry for some in found.values() for entry in some]


def served(entry: Entry) -> bool:
    """Whether a lookup may return an entry. One from another tool's file was never checked."""
    return entry.evidence != "imported"


def reading_order(record: Entry | Revocation) -> tuple[object, ...]:
    """A sort key for lists that people read: by kernel, device and dtype, then by size."""
    sizes = [(n, v, "") if is_size(v) else (n, 0, str(v)) for n, v in record.shape.items()]
    scope = record.scope
    return scope.kernel, scope.device, scope.dtype or "", sizes, scope.compiler, scope.code, record.id


def supersedes(successor: Entry, entry: Entry, shape: Shape | None = None) -> bool:
    """Whether the call that `entry` was tuned on has been tuned since, in another scope, as `successor`.

    The other scope has, for example, edited code or another compiler. Both entries must be of one kernel and
    one kind of device, and a vote does not supersede a reference. `verify` skips a superseded entry, and
    passes as `shape` the one that it rebuilt from the entry, if any. `prune` also demands the same project,
    and a compiler that is no older.
    """
    if successor.scope.id == entry.scope.id or successor.origin.created <= entry.origin.created:
        return False
    shape = entry.shape if shape is None else shape
    if not entry.scope.is_imported:
        is_as_good = EVIDENCE_RANK[successor.evidence] <= EVIDENCE_RANK[entry.evidence]
        is_as_good &= {*successor.backward} >= {*entry.backward}
        return is_as_good and _call(successor) == _call(entry) and successor.bucket.holds(shape)
    # Another tool's file may leave out the dtype and some sizes, which `verify` was then given.
    shared = {name: size for name, size in shape.items() if name in successor.bucket}
    is_held = successor.bucket.admits(shared) and bool(shared or not shape)
    return served(successor) and entry.dtype in (None, successor.dtype) and is_held


def retuned_in(current: Iterable[Entry]) -> Callable[[Entry], bool]:
    """A test of whether one of the `current` entries has the very bucket of a stale or imported one.

    Lists use this in place of `supersedes`: they know which entries are current, whatever their dates.
    """

    def subject(entry: Entry) -> tuple[object, ...]:
        return entry.kernel, entry.device, _call(entry), key_of(entry.bucket), *entry.backward

    origins = defaultdict(list)
    for entry in current:
        origins[subject(entry)].append(entry.origin)
    return lambda entry: any(map(entry.origin.is_same_project, origins.get(subject(entry), ())))


def replaced_by(bucket: Bucket, evidence: Evidence, rivals: Iterable[Entry]) -> list[str]:
    """The `replaces` of a new entry: the ids of the `rivals` that it covers whole, with evidence as good.

    The rivals are entries of its own scope, such as those that it was timed against.
    """
    return sorted(
        rival.id
        for rival in rivals
        if bucket.encloses(rival.bucket) and EVIDENCE_RANK[rival.evidence] >= EVIDENCE_RANK[evidence]
    )


def _call(entry: Entry) -> tuple[str | None, str, str]:
    """What tells apart the calls of one kernel on one device, besides their shapes."""
    return entry.dtype, key_of(entry.scope.arguments), key_of(entry.scope.conditions)
