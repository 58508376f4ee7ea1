"""Guards that keep a compiled graph to the shapes and the entries that its config was chosen for.

Torch adds a guard whenever a symbolic size is compared. So this module repeats on the symbols every test that
the choice made on the real sizes, and ignores most of the answers.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from veritune.storage import resolve
from veritune.storage.bucket import Bucket, is_range, is_size
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.declare.call import Arguments, map_leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.lookup import assumptions, serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Choice, Query, applies, nearest, scopes_on_other_devices
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.scope.symbols import hint, is_traced, pinned

_R = TypeVar("_R", Entry, Revocation)
_Box = Sequence[tuple[Any, int, int | None]]  # Each dynamic size, with its lowest and highest value.
_MOST_BOXES = 24


def traced_shape(declaration: Declaration, arguments: Arguments) -> tuple[Shape, Shape]:
    """A traced call's shape twice: with symbols for its dynamic sizes, and with their present values."""
    try:
        sizes = declaration.sizes_in(arguments)
    except Exception:  # The kernel's `shape` may insist on real numbers.
        sizes = declaration.sizes_in(map_leaves(lambda _, value: pinned(value), arguments))
    shape = declaration.checked_shape({name: hint(size) for name, size in sizes.items()})
    return {name: size if is_size(shape[name]) else pinned(size) for name, size in sizes.items()}, shape


class GraphGuards:
    """Guards one kernel's graphs. Each depends on `generation`, so changing that has them compiled again."""

    def __init__(self) -> None:
        self.generation = "0"  # A string, because Dynamo would turn an int that changes into a symbol.
        self._records: dict[str, tuple[Query, object]] = {}  # What the graphs were made from, by scope.

    def guard(self, query: Query, sizes: Shape, choice: Choice, database: ServingDatabase) -> None:
        """Guards the graph that is being traced on all that a choice depended on."""
        self._records.setdefault(query.scope.id, (query, _record_ids(query, database)))
        database.evaluate(functools.partial(_guard_sizes, query, sizes, choice))

    def invalidate_if_changed(self, code: Callable[[], str]) -> None:
        """After a refresh, starts a new generation if the kernel's code or its records have changed."""
        try:
            is_same = all(
                query.scope.code == code()
                and _record_ids(query, serving.database(), uncached=True) == records
                for query, records in list(self._records.values())
            )
        except InputError:
            is_same = False  # The next call says what is wrong with the database's name.
        if not is_same:
            self._invalidate()

    def renewal(self, database: ServingDatabase) -> Callable[[], None]:
        """The same for a background refresh: it reads now, and the function that it returns acts."""
        known = self._records.copy()
        is_same = all(_record_ids(query, database) == records for query, records in known.values())
        return lambda: None if is_same and known.keys() == self._records.keys() else self._invalidate()

    def _invalidate(self) -> None:
        self._records, self.generation = {}, str(int(self.generation) + 1)


def _record_ids(query: Query, source: ServingDatabase, *, uncached: bool = False) -> object:
    """The entries and revocations that can decide a call in the query's scope."""

    def read(database: Database) -> object:
        layers = LayeredDatabase(query.declaration, database)
        scopes = [query.scope, *scopes_on_other_devices(query, layers)]
        entries = [entry.id for scope in scopes for entry in layers.in_scope(scope, query.judge)]
        return entries, sorted(revocation.id for revocation in layers.revocations(query.scope))

    return source.evaluate(read, uncached=uncached)


def _guard_sizes(query: Query, sizes: Shape, choice: Choice, database: Database) -> None:
    """Follows `choices` step by step, on the symbols in `sizes`."""
    declaration, layers = query.declaration, LayeredDatabase(query.declaration, database)

    def guard_up_to_choice(configs: Iterable[Config]) -> None:
        for config in configs:
            if applies(declaration, config, sizes) and config == choice.config:
                break

    def guard_scope(scope: Scope) -> None:
        # The scan of the scope is cached, and may be older than the entries that the choice came from.
        holding = layers.holding(scope, query.shape, query.judge)
        entries = {entry.id: entry for entry in (*layers.in_scope(scope, query.judge), *holding)}
        _guard_buckets(query, sizes, entries.values())
        if any(assumptions.changed_declaration(entry, declaration, query.readings) for entry in holding):
            for size in sizes.values():  # Such an entry holds for some of its bucket's shapes at most.
                pinned(size)

    try:
        guard_scope(query.scope)
        if choice.source == "exact":
            return
        for group in _by_config(layers.revocations(query.scope)):
            _any_holds(query, sizes, [Bucket.exact(each.shape) for each in group])
        guard_up_to_choice(entry.config for entry in nearest(query, sizes, layers))
        for scope in scopes_on_other_devices(query, layers):
            guard_scope(scope)
        if choice.source == "default":
            guard_up_to_choice(declaration.untuned(sizes, query.device))
    except Exception:  # The author's functions cannot take symbols, so this graph is for this shape alone.
        for size in sizes.values():
            pinned(size)


def _guard_buckets(query: Query, sizes: Shape, entries: Iterable[Entry]) -> None:
    """Buckets with the same winner share a graph, except where they overlap one with another winner."""
    groups = _by_config(filter(resolve.served, entries))
    holding = [group for group in groups if _any_holds(query, sizes, [each.bucket for each in group])]
    for group in holding:
        applies(query.declaration, group[0].config, sizes)
        for entry in group if len(holding) > 1 else ():
            _any_holds(query, sizes, [entry.bucket])


def _by_config(records: Iterable[_R]) -> Iterable[list[_R]]:
    groups: dict[str, list[_R]] = {}
    for record in records:
        groups.setdefault(key_of(record.config), []).append(record)
    return groups.values()


def _any_holds(query: Query, sizes: Shape, buckets: list[Bucket]) -> bool:
    """Whether any of the buckets holds the shape. It adds one guard, whichever bucket that is.

    It uses arithmetic, because SymPy takes seconds to simplify even two buckets joined by `and` and `or`.
    """
    dynamic = [name for name, size in sizes.items() if is_traced(size)]
    static = {name: size for name, size in query.shape.items() if name not in dynamic}
    boxes: list[_Box] = [
        [(sizes[name], *bucket[name]) for name in dynamic]
        for bucket in buckets
        if bucket.keys() == sizes.keys() and all(is_range(bucket[name]) for name in dynamic)
        if bucket.admits(static)
    ]
    if len(boxes) > _MOST_BOXES:
        return _in_any_by_edges(boxes)
    least: Any = 1
    for box in boxes:
        gaps = [low - size for size, low, _ in box] + [size - top for size, _, top in box if top is not None]
        widest: Any = functools.reduce(torch.sym_max, [0, *gaps])
        least = torch.sym_min(least, widest)
    return bool(least <= 0)


def _in_any_by_edges(boxes: Sequence[_Box]) -> bool:
    """Guards each size between the nearest edges of any box. That needs more graphs, but is quick."""
    for spans in zip(*boxes, strict=True):
        size = spans[0][0]
        starts = {low for _, low, _ in spans} | {top + 1 for _, _, top in spans if top is not None}
        if below := [start for start in starts if start <= hint(size)]:
            bool(size >= max(below))
        if above := [start for start in starts if start > hint(size)]:
            bool(size < min(above))
    return any(
        all(low <= hint(n) and (top is None or hint(n) <= top) for n, low, top in box) for box in boxes
    )
