"""Working out the winner from a set of records. No order of writes, and no clock, changes the answer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from veritune.storage.bucket import is_size
from veritune.storage.records import Entry, Replacement, Revocation
from veritune.storage.values import key_of

# Gives the fingerprint of a kernel's check. It is seldom needed, and may import what the reference imports.
Judge = Callable[[], str] | None
EVIDENCE_RANK = {"reference": 0, "consensus": 1, "imported": 2}


def binding(revocation: Revocation, judge: Judge) -> bool:
    """Whether a revocation holds against a check."""
    return revocation.judge is None or (judge is not None and revocation.judge == judge())


def live(
    entries: Sequence[Entry], endings: Iterable[Revocation | Replacement], judge: Judge = None
) -> list[Entry]:
    """The entries that are neither replaced nor revoked, best first. `judge` is the asking kernel's check."""
    against = defaultdict(list)
    # With the scope: no record may reach into another, or a filter could part it from what it ends.
    replaced = {(entry.scope.id, id) for entry in entries for id in entry.replaces}
    for ending in endings:
        if isinstance(ending, Replacement):
            replaced.add((ending.scope.id, ending.entry))
        else:
            against[ending.scope.id, key_of(ending.config)].append(ending)

    def revoked(entry: Entry) -> bool:
        return any(
            entry.bucket.holds(revocation.shape)
            and (revocation.judge == entry.judge or binding(revocation, judge))
            for revocation in against.get((entry.scope.id, key_of(entry.config)), ())
        )

    return sorted((e for e in entries if (e.scope.id, e.id) not in replaced and not revoked(e)), key=rank)


def winners(ranked: Iterable[Entry]) -> dict[tuple[str, str], Entry]:
    """The first of the live entries of each scope and bucket."""
    first: dict[tuple[str, str], Entry] = {}
    for entry in ranked:
        first.setdefault((entry.scope.id, key_of(entry.bucket)), entry)
    return first


def reading_order(record: Entry | Revocation) -> tuple[object, ...]:
    sizes = [(n, v, "") if is_size(v) else (n, 0, str(v)) for n, v in record.shape.items()]
    scope = record.scope
    return scope.kernel, scope.device, scope.dtype or "", sizes, scope.compiler, scope.code, record.id


def rank(entry: Entry) -> tuple[int, tuple[int, int], float, str]:
    # A ratio, because times taken on two machines, or on two shapes of a bucket, cannot be compared.
    ratio = entry.time_us / entry.default_us if entry.time_us is not None and entry.default_us else math.inf
    return EVIDENCE_RANK[entry.evidence], entry.bucket.width, ratio, entry.id


def served(entry: Entry) -> bool:
    return entry.evidence != "imported"
