"""Deciding which config runs for one scope and shape: the winner, a fallback, or the default."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

from veritune.storage import resolve
from veritune.storage.bucket import is_range, is_size
from veritune.storage.database import Database
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, at_shape, key_of, words
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.lookup import assumptions, hints
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.reading_cache import ReadingCache
from veritune.tuner.scope.devices import Device

ConfigSource = Literal["exact", "nearest", "borrowed", "default"]


@dataclass(frozen=True)
class Lookup:
    """Which config a call runs, and why. `Kernel.lookup` returns one.

    Attributes:
        config: The config.
        source: "exact" if it was checked for this kind of call and this bucket, in your database or the
            kernel's bundle. "nearest" if it won the nearest other bucket, and "borrowed" if it won this
            bucket on another device; both need the kernel's `fallback`. "default" if it is the default
            config, or else the first that applies and is not known to be wrong.
        reason: Why this config was chosen, in words.
        entry: The `Entry` that it comes from. None for the default.
    """

    config: Config
    source: ConfigSource
    reason: str
    entry: Entry | None = None


@dataclass(frozen=True)
class Query:
    """A call, reduced to what it is looked up by."""

    declaration: Declaration
    judge: resolve.Judge
    device: Device
    scope: Scope
    shape: Shape
    readings: ReadingCache
    implied: Mapping[str, str]  # See `Conditions.implied`.
    gradients: tuple[str, ...] = field(default=(), kw_only=True)  # The arguments that need them.

    def resized(self, shape: Shape) -> "Query":
        """The query of a call that differs only in its shape. `dataclasses.replace` is too slow."""
        other = object.__new__(Query)
        other.__dict__.update(self.__dict__, shape=MappingProxyType(shape))
        return other

    def why_not(self, entry: Entry) -> str | None:
        """Why an entry of this scope does not hold for the call after all, as part of a sentence."""
        change = assumptions.changed_value(entry, self.readings, self.implied)
        change = change or assumptions.changed_declaration(entry, self.declaration, self.readings, self.shape)
        return change and f"{change} ({hints.to_renew(self.declaration)} checks its entry again)"

    def value_of(self, name: str) -> str | None:
        """The present value of a condition that the scope leaves out, if the call has it."""
        return self.readings.value_of(name, self.implied)

    def __str__(self) -> str:
        return f"{self.declaration.name}{at_shape(self.shape)} ({self.scope.dtype}, {self.device.name})"


@dataclass(frozen=True)
class Choice:
    """A config that may run a call.

    Attributes:
        passed_over: Why a stored config that came before this one does not run, as part of a sentence.
        follows_compile_error: That stored config no longer compiles.
        known_wrong: A default that came before this one, and is revoked on this shape.
        other_values: If an entry was passed over for the values that it assumes, those that the call has.
    """

    config: Config
    source: ConfigSource
    entry: Entry | None = None
    is_bundled: bool = False
    passed_over: str | None = None
    follows_compile_error: bool = False
    known_wrong: Config | None = None
    other_values: Mapping[str, str] | None = None


def choices(query: Query, compile_errors: Mapping[str, str], database: Database) -> Iterator[Choice]:
    """The configs that may run, in order: one stored config at most, then the default, then any other.

    Each is tried only if the kernel declines the one before. `compile_errors` has the compiler's message for
    each entry that has failed to compile, by the entry's id.
    """
    declaration, shape = query.declaration, query.shape
    layers = LayeredDatabase(declaration, database)
    passed_over, is_compile_error, known_wrong, values = None, False, None, None
    for source, entry, is_bundled in stored_entries(query, layers):
        config: Config = MappingProxyType(entry.config)
        if (change := query.why_not(entry)) is not None:
            passed_over = passed_over or (change if source == "exact" else None)
            if source == "exact" and assumptions.changed_value(entry, query.readings, query.implied):
                now = {name: query.value_of(name) for name in entry.assumed_values}
                values = {name: text for name, text in now.items() if text is not None}
        elif entry.id in compile_errors:
            passed_over = f"the stored config {words(config)} no longer compiles ({compile_errors[entry.id]})"
            is_compile_error = True
        elif applies(declaration, config, shape):
            if source == "exact" or not revoked_here(query, layers, [config]):
                yield Choice(config, source, entry, is_bundled, passed_over, is_compile_error, None, values)
                passed_over, is_compile_error = f"it declined the stored config {words(config)}", False
                break
        elif source == "exact":
            passed_over, is_compile_error = f"the stored config {words(config)} does not apply", False
    for config in declaration.untuned(shape, query.device):
        if revoked_here(query, layers, [config]):
            known_wrong = known_wrong or config
        else:
            yield Choice(config, "default", None, False, passed_over, is_compile_error, known_wrong, values)


def stored_entries(query: Query, layers: LayeredDatabase) -> Iterator[tuple[ConfigSource, Entry, bool]]:
    """The entries that may serve a call, best first, each with whether it is bundled."""
    scope, shape, judge = query.scope, query.shape, query.judge
    own = resolve.for_gradients(layers.own.holding(scope, shape, judge), query.gradients)
    for evidence in ("reference", "consensus"):  # The user's own entries come first among equals.
        yield from (("exact", entry, False) for entry in own if entry.evidence == evidence)
        bundled = resolve.for_gradients(layers.bundled(scope, judge, shape), query.gradients)
        yield from (("exact", entry, True) for entry in bundled if entry.evidence == evidence)
    for entry in nearest(query, shape, layers):
        yield "nearest", entry, layers.is_bundled(entry)
    for other in scopes_on_other_devices(query, layers):
        for entry in filter(resolve.served, layers.holding(other, shape, judge)):
            yield "borrowed", entry, layers.is_bundled(entry)


def applies(declaration: Declaration, config: Config, shape: Shape) -> bool:
    """Whether a stored config applies. It does not if `where` reads a parameter that was added since."""
    try:
        return declaration.applies(config, shape)
    except DeclarationError:
        return False


def revoked_here(
    query: Query, layers: LayeredDatabase, configs: list[Config] | None = None
) -> list[Revocation]:
    """The revocations that were found on this very shape: of these configs, or else of any."""
    return [
        revocation
        for revocation in layers.revocations(query.scope, configs)
        if resolve.binding(revocation, query.judge)
        and key_of(revocation.shape) == key_of(query.shape)
        and resolve.holds_under(revocation, query.value_of)
    ]


def nearest(query: Query, shape: Shape, layers: LayeredDatabase) -> Iterator[Entry]:
    """With `fallback="nearest"`, the entries of other buckets, nearest first. `shape` may hold symbols."""
    if "nearest" not in query.declaration.fallback:
        return
    entries = filter(resolve.served, layers.in_scope(query.scope, query.judge))
    near = [(ratio, entry) for entry in entries if (ratio := _distance(query, shape, entry))]
    # Not `sorted`: each comparison of symbols adds a guard, and most callers need only the first entry.
    while near:
        best = near[0]
        for other in near[1:]:
            if other[0][0] * best[0][1] < best[0][0] * other[0][1]:
                best = other
        near = [pair for pair in near if pair is not best]
        yield best[1]


def _distance(query: Query, shape: Shape, entry: Entry) -> tuple[int, int] | None:
    """The factor by which a shape lies outside an entry's bucket, as a numerator and a denominator.

    None if it lies inside, or differs in a size that must be exact.
    """
    if entry.bucket.keys() != shape.keys():
        return None
    numerator, denominator, is_outside = 1, 1, False
    for name, size in shape.items():
        part, plain = entry.bucket[name], query.shape[name]
        if not (is_size(plain) and is_range(part)):
            if not entry.bucket.admits({name: plain}):
                return None
            continue
        low, high = part
        if size < low or (high is not None and size > high):
            if query.declaration.buckets.is_exact(name) or size < 0 or low < 0:
                return None
            small, large = (size, low) if size < low else (high, size)
            numerator, denominator, is_outside = numerator * (large + 1), denominator * (small + 1), True
    return (numerator, denominator) if is_outside else None


def scopes_on_other_devices(query: Query, layers: LayeredDatabase) -> list[Scope]:
    """With `fallback="borrowed"`, the scopes of the same call on other devices, the most similar first."""
    if "borrowed" not in query.declaration.fallback:
        return []
    scope = query.scope

    def difference(other: Scope) -> tuple[bool, bool, int, str]:
        sm_gap = abs(other.sm_count - scope.sm_count)
        return other.arch != scope.arch, other.compiler != scope.compiler, sm_gap, other.id

    alike = (each for each in layers.scopes() if _call(each) == _call(scope))
    return sorted((other for other in alike if other.hardware != scope.hardware), key=difference)


def _call(scope: Scope) -> tuple[object, ...]:
    return scope.code, scope.arguments, scope.conditions
