"""What an entry was checked under that its scope leaves out: `where`, `shape`, and the implied conditions.

`where` and `shape` are recorded by what they do, so an edit that changes nothing for an entry loses nothing.
The calls on which `shape` is tried are part of the stored format, and must never change.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, ValidationError

from veritune.storage.bounded import Bounded
from veritune.storage.records import Entry, Model
from veritune.storage.values import Shape, digest, key_of, words
from veritune.storage.wording import listing
from veritune.tuner.declare.applicability import allows, bucket_shapes, refusals
from veritune.tuner.declare.call import Arguments, declared_parameters
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.lookup.reading_cache import ReadingCache
from veritune.tuner.scope.arguments import dtype_of
from veritune.tuner.scope.probes import PLAIN_TENSORS

_MOST_NAMED = 5
_SIZES = (0, 1, 2, 3, 7, 16, 100, 129, 1000, 4096, 65537, 2**20 + 3)


class Assumptions(Model):
    """An entry's `assumes`. An entry that has none, as those of earlier releases, is taken on trust.

    Attributes:
        values: The implied conditions, and the environment variables that only a job saw the kernel read.
        refused: The config's `refusals`, in hex.
        shape: The fingerprint of `shape`.
        call, sizes: The arguments that `shape` read, and a digest of what it makes of calls like that.
    """

    values: dict[str, str] = Field(default_factory=dict)
    refused: str = Field(default="0", pattern="^[0-9a-f]+$")
    shape: str | None = None
    call: dict[str, Any] | None = None
    sizes: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Assumptions":
        if (found := _parsed.get(entry.id)) is None:
            try:
                found = cls.model_validate(getattr(entry, "assumes", {}))
            except ValidationError:
                found = cls(shape="unreadable")
            _parsed.put(entry.id, found)
        return found


_parsed = Bounded[str, Assumptions]()  # By the id of the entry.


@dataclass
class Observation:
    """What a job's runner has seen a kernel read beyond its scope.

    Attributes:
        values: The implied conditions, and the environment variables that reading the code did not show.
        unseen: What it reads that no condition covers.
        call: The `sketch` of the tuned call.
        compilers: Those that it uses, and that veritune has no `Compiler` for.
    """

    values: dict[str, str]
    unseen: set[str]
    call: dict[str, Any] | None
    compilers: frozenset[str] = frozenset()

    def add(self, later: "Observation") -> None:
        self.values, self.unseen = later.values | self.values, later.unseen | self.unseen
        self.compilers |= later.compilers

    @property
    def notes(self) -> list[str]:
        names = sorted(self.unseen)
        named = listing([*names[:_MOST_NAMED], *["more"] * (len(names) > _MOST_NAMED)])
        note = (
            f"The kernel reads {named}. veritune cannot see a change there, so change the kernel's "
            "`version` when you make one."
        )
        unknown = (
            f"The kernel compiles with {listing(sorted(self.compilers))}, which veritune does not know. Its "
            "configs compile one at a time. That compiler's version, its options and its headers are not in "
            "the scope, so change the kernel's `version` with them. Memory that it allocates has no guards, "
            "and only torch's current stream is timed."
        )
        return [note] * bool(names) + [unknown] * bool(self.compilers)


def record(
    entry: Entry, declaration: Declaration, readings: ReadingCache, seen: Observation
) -> dict[str, Any]:
    """The field `assumes` for a new entry, or no field."""
    fields: dict[str, Any] = {"values": readings.of_process().implied | seen.values}
    if not declaration.is_autotuned:  # Its `where` ignores the shape, and its `shape` is its key.
        fields["refused"] = f"{refusals(declaration, entry.config, entry.bucket, entry.shape):x}"
        if declaration.shape is not None:
            sizes = _sizes_digest(declaration, seen.call) if seen.call is not None else None
            fields |= {"shape": readings.shape.digest, "call": seen.call if sizes else None, "sizes": sizes}
    assumes = Assumptions(**fields).model_dump(exclude_defaults=True)
    return {"assumes": assumes} if assumes else {}


def sketch(declaration: Declaration, arguments: Arguments) -> dict[str, Any] | None:
    """The arguments that `shape` names, with a dtype and sizes for a tensor. None if one is anything else."""
    named = {p.name for p in declared_parameters(declaration.shape) or ()} if declaration.shape else set()
    call = {
        name: [dtype_of(value), *value.shape] if type(value) in PLAIN_TENSORS else value
        for name, value in arguments.items()
        if name in named
    }
    is_plain = all(type(arguments[n]) in (*PLAIN_TENSORS, int, bool, type(None)) for n in call)
    return call if is_plain else None


def changed_value(entry: Entry, readings: ReadingCache, implied: Mapping[str, str]) -> str | None:
    """Names a condition that is not as the entry was checked, as a clause."""
    values = Assumptions.of(entry).values
    now = {name: readings.value_of(name, implied) for name in values}
    changed = (
        f"{name} is {now[name]}, tuned as {was}"
        for name, was in values.items()
        if now[name] not in (None, was)
    )
    return next(changed, None)


def changed_declaration(
    entry: Entry, declaration: Declaration, readings: ReadingCache, shape: Shape | None = None
) -> str | None:
    """Says how `shape` or `where` now lets an entry reach calls that it was not checked for, as a clause.

    With `shape`, only calls of that shape are asked about.
    """
    if (found := readings.changes.get(entry.id)) is None:
        found = readings.changes.put(entry.id, _change(entry, declaration, readings))
    change, still_checked = found
    return None if change is None or (shape is not None and key_of(shape) in still_checked) else change


def _change(entry: Entry, declaration: Declaration, readings: ReadingCache) -> tuple[str | None, set[str]]:
    """What has changed, with the keys of the shapes for which the entry is known to hold all the same."""
    assumed = Assumptions.of(entry)
    is_edited = assumed.shape is not None and assumed.shape != readings.shape.digest
    if is_edited and (assumed.call is None or assumed.sizes != _sizes_digest(declaration, assumed.call)):
        return "`shape` has changed", set()
    refused = int(assumed.refused, 16)
    shapes = list(bucket_shapes(entry.bucket, entry.shape)) if refused else []
    for at, shape in enumerate(shapes):
        if refused >> at & 1 and allows(declaration, entry.config, shape):
            admitted = (each for at, each in enumerate(shapes) if not refused >> at & 1)
            return f"`where` now lets it run at {words(shape)}", {*map(key_of, (*entry.checked, *admitted))}
    return None, set()


def _sizes_digest(declaration: Declaration, call: Mapping[str, Any]) -> str | None:
    """A digest of what `shape` makes of calls like this one, of many sizes. None if it takes none of them."""
    numbers = (n for part in call.values() for n in (part[1:] if isinstance(part, list) else [part]))
    distinct = list(dict.fromkeys(number for number in numbers if type(number) is int and number > 0))
    # Sizes that were equal stay equal, since `shape` may insist on that, except in the last calls.
    changes = [{old: new} for old in distinct for new in _SIZES] + [{}]
    trials = [(change, 0) for change in changes] + [({}, 1), ({}, 1000)]
    outcomes: list[object] = []
    for change, growth in trials:
        steps = itertools.count(growth, growth)
        try:
            arguments = {name: _resized(part, change, steps) for name, part in call.items()}
            outcomes.append(sorted(declaration.shape_of(arguments).items()))
        except Exception:
            outcomes.append(None)
    return digest(ascii(outcomes).encode()) if any(outcomes) else None


def _resized(part: Any, change: Mapping[int, int], steps: Iterator[int]) -> Any:
    """An argument from its sketch, with other sizes. A tensor takes no memory."""
    if not isinstance(part, list):
        return change.get(part, part) if type(part) is int else part
    sizes = [change.get(size, size) + next(steps) for size in part[1:]]
    return torch.empty(sizes, dtype=vars(torch)[part[0]], device="meta")
