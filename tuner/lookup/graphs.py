"""The plan for a call that is being traced, with guards that keep its graph to the shapes that share it."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from veritune.storage import resolve
from veritune.storage.bucket import Bucket, is_range, is_size
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.declare.call import Arguments, map_leaves
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Choice, Query, applies, lenders, nearest
from veritune.tuner.lookup.dispatch import LaunchPlan, Planner
from veritune.tuner.scope.symbols import hint, in_any, is_traced, pinned


class Graphs:
    """Graphs are guarded on `stamp`. A refresh changes it only if it changes what they were made from."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self.stamp = planner, "0"
        self._made_from: dict[str, tuple[Query, object]] = {}

    def plan(self, arguments: Arguments, declined: int) -> LaunchPlan:
        """The plan that an eager call would come to after so many had declined."""
        planner, declaration = self._planner, self._planner.declaration
        try:
            sizes = declaration.sizes_in(arguments)
        except Exception:  # It may insist on real numbers.
            sizes = declaration.sizes_in(map_leaves(lambda _, value: pinned(value), arguments))
        shape = declaration.checked_shape({name: hint(size) for name, size in sizes.items()})
        sizes = {name: size if is_size(shape[name]) else pinned(size) for name, size in sizes.items()}
        question = planner.question(arguments, shape)
        plan = next(itertools.islice(planner.candidates(question), declined, None), None)
        if plan is None:
            raise NotApplicable(f"No config can run {question}: each declines, or is known to be wrong.")
        self._made_from.setdefault(question.scope.id, (question, _deciding_records(question, afresh=False)))
        plan.source.evaluate(functools.partial(_guard, question, sizes, plan.choice))
        return plan

    def review(self) -> None:
        try:
            is_same = all(
                question.scope.code == self._planner.code.digest
                and _deciding_records(question, afresh=True) == records
                for question, records in list(self._made_from.values())
            )
        except InputError:
            is_same = False  # The next call says what is wrong with the database's name.
        if not is_same:
            self._made_from, self.stamp = {}, str(int(self.stamp) + 1)


def _deciding_records(question: Query, *, afresh: bool) -> object:
    def read(database: Database) -> object:
        layers = LayeredDatabase(question.declaration, database)
        scopes = [question.scope, *lenders(question, database)]
        entries = [entry.id for scope in scopes for entry in layers.in_scope(scope, question.judge)]
        return entries, sorted(revocation.id for revocation in layers.revocations(question.scope))

    return serving.database().evaluate(read, afresh=afresh)


def _guard(question: Query, sizes: Shape, choice: Choice, database: Database) -> None:
    """Asks of the symbols all that the choice depended on."""
    declaration, layers = question.declaration, LayeredDatabase(question.declaration, database)

    def up_to_the_choice(configs: Iterable[Config]) -> None:
        for config in configs:
            if applies(declaration, config, sizes) and config == choice.config:
                break

    def tell_apart(scope: Scope) -> None:
        # The scan of the scope is cached, and may be older than the entries that the choice came from.
        holding = layers.holding(scope, question.shape, question.judge)
        entries = {entry.id: entry for entry in (*layers.in_scope(scope, question.judge), *holding)}
        _tell_apart(question, sizes, entries.values())

    try:
        tell_apart(question.scope)
        if choice.source == "exact":
            return
        for group in _by_config(layers.revocations(question.scope)).values():
            _holds(question, sizes, [Bucket.exact(each.shape) for each in group])
        up_to_the_choice(entry.config for entry in nearest(question, sizes, database))
        for scope in lenders(question, database):
            tell_apart(scope)
        if choice.source == "default":
            up_to_the_choice(declaration.untuned(sizes, question.device))
    except Exception:  # The author's functions cannot take symbols, so this graph is for this shape alone.
        for size in sizes.values():
            pinned(size)


def _tell_apart(question: Query, sizes: Shape, entries: Iterable[Entry]) -> None:
    """Buckets with the same winner share a graph, unless they overlap one with another."""
    groups = _by_config(filter(resolve.served, entries)).values()
    holding = [group for group in groups if _holds(question, sizes, [each.bucket for each in group])]
    for group in holding:
        applies(question.declaration, group[0].config, sizes)
        for entry in group if len(holding) > 1 else ():
            _holds(question, sizes, [entry.bucket])


def _by_config(records: Iterable[Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for record in records:
        groups.setdefault(key_of(record.config), []).append(record)
    return groups


def _holds(question: Query, sizes: Shape, buckets: list[Bucket]) -> bool:
    """Whether any of them holds the shape."""
    free = [name for name, size in sizes.items() if is_traced(size)]
    fixed = {name: size for name, size in question.shape.items() if name not in free}
    return in_any(
        [
            [(sizes[name], *bucket[name]) for name in free]
            for bucket in buckets
            if bucket.keys() == sizes.keys() and all(is_range(bucket[name]) for name in free)
            if bucket.admits(fixed)
        ]
    )
