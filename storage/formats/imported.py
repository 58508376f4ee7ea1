"""What another tool's file becomes: entries that are not served, and trials that guide a search."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.records import IMPORTED, Entry, Origin, Scope, StoredTrial
from veritune.storage.values import Config, Shape, Status, Value, is_number, key_of
from veritune.storage.wording import listing, shown

_UNNAMED = re.compile(r"size_(\d{1,4})")


@dataclass(frozen=True)
class Labels:
    """What the user says about another tool's file, where the file itself does not say it."""

    kernel: str | None = None
    device: str | None = None
    dtype: str | None = None
    sizes: Sequence[str] | Shape | None = None

    def scope(
        self,
        tool: str,
        kernel: str,
        device: str = "",
        dtype: str | None = None,
        compiler: str = "",
        **arguments: str,
    ) -> Scope:
        """The scope of a file's records, from what the file says and what the user does."""
        return Scope(
            kernel=self.kernel or kernel,
            code=tool,
            device=device or self.model,
            arch=IMPORTED,
            sm_count=0,
            compiler=compiler,
            dtype=dtype or self.dtype,
            arguments=arguments,
        )

    @property
    def model(self) -> str:
        """The device if it names a model, and not just "cuda" or "cpu"."""
        device = str(self.device or "")
        return "" if re.fullmatch(r"(?i)(cuda|gpu)(:\d+)?|cpu", device) else device

    @property
    def given(self) -> Shape:
        """The shape, if `sizes` gives values and not just names."""
        values = dict(self.sizes) if isinstance(self.sizes, Mapping) else {}
        return values and checked_config(values, "sizes")

    def shape(self, values: Sequence[Value], source: str) -> dict[str, Value]:
        """The shape of a file that gives these sizes without names."""
        if self.given:
            return dict(self.given)
        names = [self.sizes] if isinstance(self.sizes, str) else list(self.sizes or ())
        if names and len(set(names)) != len(values):
            raise InputError(
                f"{source} has {len(values)} sizes ({listing(values)}), which do not fit the names "
                f"{listing(names)}. Name each once, or give the whole shape as name=value words."
            )
        return dict(zip(names or (f"size_{n}" for n in range(len(values))), values, strict=True))


def size_names(shape: Shape, known: Sequence[str]) -> dict[str, str]:
    """Maps the sizes of an imported entry to the `known` ones of a kernel. Unnamed ones match by order."""
    numbers = {name: int(found[1]) for name in shape if (found := _UNNAMED.fullmatch(name))}
    if len(numbers) == len(shape) == len(known) and not set(shape) & set(known):
        return dict(zip(sorted(numbers, key=numbers.__getitem__), known, strict=True))
    return {name: name for name in shape}


@dataclass(frozen=True)
class Measurement:
    """One config's recorded outcome. Only an `ok` one can have a time."""

    config: Config
    status: Status
    time_us: float | None = None
    compile_s: float | None = None


@dataclass(frozen=True)
class ImportedFile:
    """The records that one file of another tool becomes. They share a scope."""

    source: str
    entries: list[Entry]
    trials: list[StoredTrial] = field(default_factory=list)

    @property
    def scope(self) -> Scope:
        return self.entries[0].scope

    @classmethod
    def measured(
        cls, source: str, scope: Scope, shape: dict[str, Value], rows: Sequence[Measurement]
    ) -> "ImportedFile":
        """For the results of a search on one shape. Each is a trial, and the fastest is also the entry."""
        if not (ran := [row for row in rows if row.status == "ok"]):
            raise InputError(f"{source} holds no config that ran.")
        best = min(ran, key=lambda row: row.time_us or 0.0)
        trials = []
        for row in rows:
            reason = None if row.status == "ok" else f"recorded as {row.status}"
            trials.append(
                StoredTrial(scope=scope, shape=shape, reason=reason, judge=IMPORTED, created="", **vars(row))
            )
        return cls(source, [imported_entry(scope, Bucket.exact(shape), shape, best)], trials)


def imported_entry(
    scope: Scope, bucket: Bucket, shape: dict[str, Value], row: Measurement, **notes: Any
) -> Entry:
    """The entry for a config that another tool chose. `notes` are kept in its origin."""
    return Entry(
        scope=scope,
        bucket=bucket,
        config=dict(row.config),
        shape=shape,
        time_us=row.time_us,
        evidence="imported",
        origin=Origin(tool=scope.code, host="", **notes),
    )


def distinct(rows: Iterable[Measurement]) -> list[Measurement]:
    """The first measurement of each config. A file may log a search that came back to one."""
    firsts: dict[str, Measurement] = {}
    for row in rows:
        firsts.setdefault(key_of(row.config), row)
    return list(firsts.values())


def checked_config(values: Any, where: str) -> Config:
    """A config from a file, if it is one. `where` is its place in the file, for the error."""
    if not isinstance(values, dict) or not values:
        raise InputError(f"{where} has no config: it needs a value for at least one parameter.")
    for name, value in values.items():
        if not (value is None or isinstance(value, bool | str) or is_number(value)):
            raise InputError(
                f"{where}: {shown(name)} is {shown(value)}. "
                "A parameter is a finite number, a bool, a string or null."
            )
    return values


def checked_time(value: Any, where: str, name: str, to_us: float = 1.0) -> float:
    """A time from a file in microseconds, if it is a valid one. `to_us` converts from the file's unit."""
    if not is_number(value) or not 0 < value * to_us <= sys.float_info.max:
        found = "missing" if value is None else shown(value)
        raise InputError(f"{where}: {name} is {found}. A config that ran needs a time above zero.")
    return float(value * to_us)
