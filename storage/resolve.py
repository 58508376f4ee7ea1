"""Working out the winner from a set of records. No order of writes, and no clock, changes the answer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from veritune.storage import ranges
from veritune.storage.records import Entry, Revocation
from veritune.storage.values import key_of

# Gives the fingerprint of a kernel's check. It is seldom needed, and may import what the reference imports.
Judge = Callable[[], str] | None
EVIDENCE_RANK = {"reference": 0, "consensus": 1, "imported": 2}


def binding(revocation: Revocation, judge: Judge) -> bool:
    """Whether a revocation holds against a check."""
    return revocation.judge is None or (judge is not None and revocation.judge == judge())


def live(entries: Sequence[Entry], revocations: Iterable[Revocation], judge: Judge = None) -> list[Entry]:
    """The entries that are neither replaced nor revoked, best first. `judge` is the asking kernel's check."""
    against = defaultdict(list)
    for revocation in revocations:
        against[revocation.scope.id, key_of(revocation.config)].append(revocation)
    replaced = {id for entry in entries for id in entry.replaces}

    def revoked(entry: Entry) -> bool:
        return any(
            ranges.holds(entry.bucket, revocation.shape)
            and (revocation.judge == entry.judge or binding(revocation, judge))
            for revocation in against.get((entry.scope.id, key_of(entry.config)), ())
        )

    return sorted((entry for entry in entries if entry.id not in replaced and not revoked(entry)), key=rank)


def rank(entry: Entry) -> tuple[int, tuple[int, int], float, str]:
    # A ratio, because times taken on two machines, or on two shapes of a bucket, cannot be compared.
    ratio = entry.time_us / entry.default_us if entry.time_us is not None and entry.default_us else math.inf
    return EVIDENCE_RANK[entry.evidence], ranges.width(entry.bucket), ratio, entry.id


def served(entry: Entry) -> bool:
    return entry.evidence != "imported"
