"""Rules: the other shapes for which `choices` would come to the same choice, so that they need not ask it.

A choice depends on the shape in two ways: by the buckets that hold it, and by what the author's functions say
of it. A rule has a box in which the first cannot change, and asks those functions again for each shape.
"""

from collections.abc import Iterable
from types import MappingProxyType
from typing import NamedTuple

from veritune.storage.bucket import Bucket, is_range
from veritune.storage.database import Database
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.space import Space
from veritune.tuner.lookup import assumptions
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import (
    Choice,
    Query,
    applies,
    revoked_here,
    scopes_on_other_devices,
    stored_entries,
)

_Box = dict[str, tuple[int, float]]  # The lowest and highest value of each size that may vary.


class Rule(NamedTuple):
    """The choice for `query`, and the shapes of its declared bucket that share it.

    Attributes:
        verdicts: The configs up to the chosen one, each with whether `where` allowed it.
        untuned: The `repr` of a chosen default, if another shape may have another.
    """

    query: Query
    choice: Choice
    box: _Box
    verdicts: list[tuple[Config, bool]]
    untuned: str | None

    def covers(self, shape: Shape) -> bool:
        """Whether the choice is that of a shape in the same bucket. Loops are quicker than `all` here."""
        declaration = self.query.declaration
        for name, (low, high) in self.box.items():
            if not low <= shape[name] <= high:
                return False
        for config, verdict in self.verdicts:
            if applies(declaration, config, shape) is not verdict:
                return False
        return not self.untuned or self.untuned == repr(
            next(declaration.untuned(shape, self.query.device), None)
        )


def rule_for(query: Query, choice: Choice, database: Database, *, may_scan: bool) -> Rule | None:
    """The rule for a query's first choice. None if that is not known to hold for any other shape.

    `may_scan` allows it to read all of a scope's entries, if nothing less will do.
    """
    declaration, shape, layers = query.declaration, query.shape, LayeredDatabase(query.declaration, database)
    bucket, is_exact = declaration.buckets.of(shape), choice.source == "exact"
    if not bucket.spans or (not is_exact and "nearest" in declaration.fallback):
        return None  # Which entry is nearest changes from size to size.
    entries = []
    for _, entry, _ in stored_entries(query, layers):
        entries.append(entry)
        if choice.entry is not None and entry.id == choice.entry.id:
            break
    stored: list[Config] = [MappingProxyType(entry.config) for entry in entries]
    configs = [] if is_exact else [*stored, choice.config]
    is_edited = any(assumptions.changed_declaration(each, declaration, query.readings) for each in entries)
    if is_edited or choice.known_wrong is not None or (configs and revoked_here(query, layers, configs)):
        return None

    edges = [entry.bucket for entry in entries]
    edges += (
        [Bucket.exact(each.shape) for each in layers.revocations(query.scope, configs)] if configs else []
    )
    is_users_own = is_exact and not choice.is_bundled and entries[-1].evidence == "reference"
    for scope in [query.scope, *(() if is_exact else scopes_on_other_devices(query, layers))]:
        if (near := database.buckets_near(scope, shape, bucket.spans, may_scan=may_scan)) is None:
            return None
        edges += near + ([] if is_users_own else [each.bucket for each in layers.bundle.holding(scope, None)])

    # Most defaults do not depend on the shape, and `where` then decides alone.
    where, default, untuned = declaration.where, declaration.default, None
    if choice.entry is None and isinstance(default, dict) and choice.config == default:
        stored.append(choice.config)
    elif choice.entry is None and (where or default or not isinstance(declaration.space, Space)):
        untuned = repr(choice.config)
    try:
        verdicts = [(config, applies(declaration, config, shape)) for config in stored if where is not None]
    except Exception:  # `where` cannot take a config that the choice passed over without asking it.
        return None
    return Rule(query, choice, _box(bucket, shape, edges), verdicts, untuned)


def _box(bucket: Bucket, shape: Shape, others: Iterable[Bucket]) -> _Box:
    """The part of a bucket around a shape that no edge of the other buckets crosses."""
    box: _Box = {name: _limits(part) for name, part in bucket.spans.items()}
    fixed = {name: size for name, size in shape.items() if name not in box}
    for other in others:
        if not (
            other.keys() == shape.keys() and other.admits(fixed) and all(is_range(other[n]) for n in box)
        ):
            continue
        limits = {name: _limits(other[name]) for name in box}
        if any(limits[name][0] > high or limits[name][1] < low for name, (low, high) in box.items()):
            continue
        for name, (first, last) in limits.items():
            size, (low, high) = shape[name], box[name]
            if size < first:
                box[name] = low, min(high, first - 1)
            elif size > last:
                box[name] = max(low, int(last) + 1), high
            else:
                box[name] = max(low, first), min(high, last)
    return box


def _limits(part: tuple[int, int | None]) -> tuple[int, float]:
    return part[0], float("inf") if part[1] is None else part[1]
