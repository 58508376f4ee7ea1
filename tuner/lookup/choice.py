"""Deciding what runs for one scope and shape: the winner, a fallback, or the default."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from veritune.storage import ranges, resolve
from veritune.storage.database import Database
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.platform.devices import Device

Source = Literal["exact", "nearest", "borrowed", "default"]


@dataclass(frozen=True)
class Lookup:
    """The config that a call launches, where it comes from, and why. `entry` is None for the default."""

    config: Config
    source: Source
    reason: str
    entry: Entry | None = None


@dataclass(frozen=True)
class Question:
    """One call, as a database sees it."""

    declaration: Declaration
    judge: resolve.Judge
    device: Device
    scope: Scope
    shape: Shape

    def __str__(self) -> str:
        return f"{self.declaration.name} at {words(self.shape)} ({self.scope.dtype}, {self.device.name})"


def choices(question: Question, database: Database) -> Iterator[Lookup]:
    """What may run, in order: the next is for when the kernel declines the one before."""
    declaration, shape = question.declaration, question.shape
    miss = f"{question} is not tuned in {database.store.name}"
    for source, entry in _entries(question, database):
        config: Config = MappingProxyType(entry.config)
        try:
            applies = declaration.applies(config, shape)
        except DeclarationError:
            applies = False  # `where` asks for a parameter that the space has gained since.
        if applies and (source == "exact" or not _known_wrong(question, database, config)):
            where = f"{ranges.describe(entry.bucket)} on {entry.device}"
            reason = f"tuned for {where}" if source == "exact" else f"{miss}; this is the winner for {where}"
            yield Lookup(config, source, reason, entry)
            miss = f"{question} declined the stored config {words(config)}"
            break
        if source == "exact":
            miss = f"the stored config {words(config)} does not apply to {question}"
    for config in declaration.untuned(shape, question.device):
        if _known_wrong(question, database, config):
            miss = (
                f"{miss}, and {words(config)} is known to be wrong there"
                if "known to be" not in miss
                else miss
            )
        else:
            yield Lookup(config, "default", miss)


def _entries(question: Question, database: Database) -> Iterator[tuple[Source, Entry]]:
    scope, shape, judge = question.scope, question.shape, question.judge
    for entry in filter(resolve.served, database.holding(scope, shape, judge)):
        yield "exact", entry
    if "nearest" in question.declaration.fallback:
        near = [(_distance(question, entry), entry) for entry in database.in_scope(scope, judge)]
        for distance, entry in sorted(near, key=lambda pair: pair[0]):
            if 0 < distance < math.inf and resolve.served(entry):
                yield "nearest", entry
    if "borrowed" in question.declaration.fallback:
        others = {i.scope.id: i.scope for i in database.indexes(scope.kernel) if _lends(i.scope, scope)}
        for other in sorted(others.values(), key=lambda other: _unlikeness(other, scope)):
            for entry in filter(resolve.served, database.holding(other, shape, judge)):
                yield "borrowed", entry


def _known_wrong(question: Question, database: Database, config: Config) -> bool:
    return any(
        resolve.binding(revocation, question.judge) and key_of(revocation.shape) == key_of(question.shape)
        for revocation in database.revocations(question.scope, [config])
    )


def _distance(question: Question, entry: Entry) -> float:
    """Doublings from a shape to a bucket. Infinite across an exact size, which may change the answer."""
    if entry.bucket.keys() != question.shape.keys():
        return math.inf
    total = 0.0
    for name, value in question.shape.items():
        part = entry.bucket[name]
        if ranges.holds({name: part}, {name: value}):
            continue
        if question.declaration.buckets.is_exact(name) or not ranges.is_size(value) or value < 0:
            return math.inf
        if not isinstance(part, tuple) or part[0] < 0:
            return math.inf
        total += min(abs(math.log2((value + 1) / (edge + 1))) for edge in part if edge is not None)
    return total


def _lends(other: Scope, scope: Scope) -> bool:
    same_call = (other.code, other.arguments) == (scope.code, scope.arguments)
    return same_call and (other.device, other.arch, other.sm_count) != (
        scope.device,
        scope.arch,
        scope.sm_count,
    )


def _unlikeness(other: Scope, scope: Scope) -> tuple[bool, bool, int, str]:
    return (
        other.arch != scope.arch,
        other.compiler != scope.compiler,
        abs(other.sm_count - scope.sm_count),
        other.id,
    )
