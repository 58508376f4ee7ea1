"""What another tool's file becomes: entries that are not served, and trials that guide a search."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.formats.recording import Measurement, checked_config
from veritune.storage.records import IMPORTED, Entry, Origin, Scope, StoredTrial
from veritune.storage.values import Shape, Value
from veritune.storage.wording import listing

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
        return (
            checked_config(dict(self.sizes), "sizes")
            if isinstance(self.sizes, Mapping) and self.sizes
            else {}
        )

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
        best = min(
            (row for row in rows if row.status == "ok"), key=lambda row: row.time_us or 0.0, default=None
        )
        if best is None:
            raise InputError(f"{source} holds no config that ran.")
        entry = Entry(
            scope=scope,
            bucket=Bucket.exact(shape),
            config=dict(best.config),
            shape=shape,
            time_us=best.time_us,
            evidence="imported",
            origin=Origin(tool=scope.code, host=""),
        )
        trials = [
            StoredTrial(
                scope=scope,
                shape=shape,
                config=dict(row.config),
                status=row.status,
                time_us=row.time_us,
                reason=None if row.status == "ok" else f"recorded as {row.status}",
                compile_s=row.compile_s,
                judge=IMPORTED,
                created="",
            )
            for row in rows
        ]
        return cls(source, [entry], trials)
