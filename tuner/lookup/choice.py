"""Deciding what runs for one scope and shape: the winner, a fallback, or the default."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from veritune.storage import resolve
from veritune.storage.bucket import is_size
from veritune.storage.database import Database
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.scope.devices import Device

Source = Literal["exact", "nearest", "borrowed", "default"]


@dataclass(frozen=True)
class Lookup:
    """The config that a call launches, where it comes from, and why. `entry` is None for the default."""

    config: Config
    source: Source
    reason: str
    entry: Entry | None = None


@dataclass(frozen=True)
class Query:
    """One call, as a database sees it."""

    declaration: Declaration
    judge: resolve.Judge
    device: Device
    scope: Scope
    shape: Shape

    def __str__(self) -> str:
        return f"{self.declaration.name} at {words(self.shape)} ({self.scope.dtype}, {self.device.name})"


@dataclass(frozen=True)
class Choice:
    """A config that may run. `passed_over` says what became of a stored one that came before it.

    `follows_broken` is true where that one no longer compiles.
    """

    config: Config
    source: Source
    entry: Entry | None = None
    passed_over: str | None = None
    known_wrong: Config | None = None
    is_bundled: bool = False
    follows_broken: bool = False


def choices(question: Query, broken: Mapping[str, str], database: Database) -> Iterator[Choice]:
    """What may run, in order: the next is for when the kernel declines the one before.

    `broken` has the ids of entries that do not compile, each with what Triton said.
    """
    declaration, shape = question.declaration, question.shape
    layers, passed_over, known_wrong = LayeredDatabase(declaration, database), None, None
    is_broken = False
    for source, entry, is_bundled in _entries(question, layers):
        config: Config = MappingProxyType(entry.config)
        if entry.id in broken:
            passed_over = f"the stored config {words(config)} no longer compiles ({broken[entry.id]})"
            is_broken = True
        elif applies(declaration, config, shape):
            if source == "exact" or not revoked_here(question, layers, [config]):
                yield Choice(config, source, entry, passed_over, None, is_bundled, is_broken)
                passed_over, is_broken = f"it declined the stored config {words(config)}", False
                break
        elif source == "exact":
            passed_over, is_broken = f"the stored config {words(config)} does not apply", False
    for config in declaration.untuned(shape, question.device):
        if revoked_here(question, layers, [config]):
            known_wrong = known_wrong or config
        else:
            yield Choice(config, "default", None, passed_over, known_wrong, follows_broken=is_broken)


def applies(declaration: Declaration, config: Config, shape: Shape) -> bool:
    try:
        return declaration.applies(config, shape)
    except DeclarationError:
        return False  # `where` asks for a parameter that the space has gained since.


def _entries(question: Query, layers: LayeredDatabase) -> Iterator[tuple[Source, Entry, bool]]:
    """Each with whether it is bundled. A call that the user has tuned does not read the bundle."""
    scope, shape, judge = question.scope, question.shape, question.judge
    for entry in filter(resolve.served, layers.own.holding(scope, shape, judge)):
        yield "exact", entry, False
    for entry in filter(resolve.served, layers.bundled(scope, judge, shape)):
        yield "exact", entry, True
    for entry in nearest(question, shape, layers.own):
        yield "nearest", entry, layers.is_bundled(entry)
    for other in lenders(question, layers.own):
        for entry in filter(resolve.served, layers.holding(other, shape, judge)):
            yield "borrowed", entry, layers.is_bundled(entry)


def nearest(question: Query, shape: Shape, database: Database) -> Iterator[Entry]:
    """The entries of other buckets that the kernel may fall back on. `shape` may hold symbols."""
    if "nearest" not in question.declaration.fallback:
        return
    layers = LayeredDatabase(question.declaration, database)
    entries = filter(resolve.served, layers.in_scope(question.scope, question.judge))
    near = [(ratio, entry) for entry in entries if (ratio := _distance(question, shape, entry))]
    while near:
        best = near[0]
        for other in near[1:]:
            if other[0][0] * best[0][1] < best[0][0] * other[0][1]:
                best = other
        near = [pair for pair in near if pair is not best]
        yield best[1]


def lenders(question: Query, database: Database) -> list[Scope]:
    """The scopes on other devices that the kernel may borrow from, the most alike first."""
    scope = question.scope
    if "borrowed" not in question.declaration.fallback:
        return []
    indexes = LayeredDatabase(question.declaration, database).indexes()
    others = {index.scope.id: index.scope for index in indexes if _lends(index.scope, scope)}
    return sorted(others.values(), key=lambda other: _unlikeness(other, scope))


def revoked_here(
    question: Query, layers: LayeredDatabase, configs: list[Config] | None = None
) -> list[Revocation]:
    """What is known to be wrong on this very shape: of these configs, or else of any."""
    return [
        revocation
        for revocation in layers.revocations(question.scope, configs)
        if resolve.binding(revocation, question.judge) and key_of(revocation.shape) == key_of(question.shape)
    ]


def _distance(question: Query, shape: Shape, entry: Entry) -> tuple[int, int] | None:
    """The factor from a shape to another bucket, as a fraction. None across an exact size."""
    if entry.bucket.keys() != shape.keys():
        return None
    above, below, is_outside = 1, 1, False
    for name, value in shape.items():
        part, plain = entry.bucket[name], question.shape[name]
        if not (is_size(plain) and isinstance(part, tuple)):
            if not entry.bucket.admits({name: plain}):
                return None
        elif value < part[0] or (part[1] is not None and value > part[1]):
            if question.declaration.buckets.is_exact(name) or value < 0 or part[0] < 0:
                return None
            small, large = (value, part[0]) if value < part[0] else (part[1] or 0, value)
            above, below, is_outside = above * (large + 1), below * (small + 1), True
    return (above, below) if is_outside else None


def _lends(other: Scope, scope: Scope) -> bool:
    same_call = (other.code, other.arguments) == (scope.code, scope.arguments)
    return same_call and other.hardware != scope.hardware


def _unlikeness(other: Scope, scope: Scope) -> tuple[bool, bool, int, str]:
    return (
        other.arch != scope.arch,
        other.compiler != scope.compiler,
        abs(other.sm_count - scope.sm_count),
        other.id,
    )
