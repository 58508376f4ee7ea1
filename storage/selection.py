"""Chooses scopes by what a user can name: a kernel, a device, a dtype, and plain arguments.

A launch knows its exact scope. Commands, `Database.best` and the server do not have the kernel's code, so
they choose among the stored scopes in this way. No record acts outside its scope, so leaving scopes out never
revives an entry.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from veritune.storage import resolve, settings
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, EntryIndex, Record, Scope
from veritune.storage.values import Shape
from veritune.storage.wording import listing, refuse_unknown_sizes


@dataclass(frozen=True)
class Selection:
    """Which records a command works on. None stands for any kernel or device. `trials` includes misses."""

    kernel: str | None = None
    device: str | None = None
    trials: bool = True

    def __post_init__(self) -> None:
        if "://" in f"{self.kernel} {self.device}":
            raise InputError("A URL is neither a kernel nor a device. Give a database with --db.")

    def __str__(self) -> str:
        """For example " for topk on H200", to append to a noun."""
        return f"{f' for {self.kernel}' if self.kernel else ''}{f' on {self.device}' if self.device else ''}"

    @property
    def is_filtered(self) -> bool:
        """Whether it names a kernel or a device."""
        return bool(self.kernel or self.device)

    def admits(self, scope: Scope) -> bool:
        return self.kernel in (None, scope.kernel) and is_on(scope, self.device)


def is_on(scope: Scope, device: object) -> bool:
    """Whether a scope is on the device that a user named. A model's name matches whole: H20 is not H200."""
    if device is None:
        return True
    word = str(device).strip().lower()
    is_gpu = scope.sm_count > 0 or scope.is_imported
    if word.partition(":")[0] in ("cuda", "gpu"):
        return is_gpu
    if word == "cpu" and not is_gpu:
        return (scope.arch == "interpreter") == settings.interpreting()
    return model_name(word) == model_name(scope.device) or word == scope.arch.lower()


def model_name(device: object) -> str:
    """One spelling of a device's model. Other tools put underscores in, and people leave the maker out."""
    words = re.sub(r"[\s_]+", " ", str(device).lower()).strip()
    return words.removeprefix("nvidia ").removeprefix("amd ")


def other_devices(scopes: Iterable[Scope], device: object, opening: str = "It has entries") -> str:
    """A sentence that names the scopes' devices if none is on `device`, and otherwise nothing.

    It helps those who type H100 for the "NVIDIA H100 80GB HBM3".
    """
    named = [scope for scope in scopes if scope.device]
    if not named or any(is_on(scope, device) for scope in named):
        return ""
    return f" {opening} for {listing(sorted({scope.device for scope in named}))}."


def candidates(indexes: Iterable[EntryIndex], dtype: str | None, device: object) -> list[EntryIndex]:
    """The indexes of this dtype and device whose entries may be served. None stands for any."""
    typed = (index for index in indexes if dtype is None or index.scope.dtype in (dtype, None))
    return [index for index in typed if not index.scope.is_imported and is_on(index.scope, device)]


def by_flags(indexes: Sequence[EntryIndex], given: Shape) -> tuple[list[EntryIndex], Shape]:
    """The indexes that match the flags in `given`, such as largest=True, and the rest of `given`."""
    sizes = {name for index in indexes for name in index.grain}
    flags = {name for index in indexes for name in index.scope.arguments if name in given} - sizes
    wanted = {flag: json.dumps(given[flag], default=str) for flag in flags}
    chosen = [index for index in indexes if wanted.items() <= index.scope.arguments.items()]
    return chosen, {name: value for name, value in given.items() if name not in flags}


def newest_first(live: Iterable[Entry]) -> list[Entry]:
    """Each scope's winner, newest first. `live` has the live entries that hold one shape, best first."""
    by_scope: dict[str, Entry] = {}
    for entry in filter(resolve.served, live):
        by_scope.setdefault(entry.scope.id, entry)
    return sorted(by_scope.values(), key=lambda entry: (entry.origin.created, entry.id), reverse=True)


class StoredSizes:
    """The names of the sizes in a kernel's entries, against which a shape that a user typed is checked."""

    def __init__(self, kernel: str, indexes: Sequence[EntryIndex]) -> None:
        self._kernel, indexes = kernel, candidates(indexes, None, None)
        self._known = {frozenset(index.grain): list(index.grain) for index in indexes}
        arguments = {name for index in indexes for name in index.scope.arguments}
        self._flags = arguments.difference(*self._known)  # Like largest=True, which is part of the scope.

    def are_lacking(self, given: Shape) -> bool:
        """Whether a shape leaves some sizes out. A name that the kernel does not have is an `InputError`."""
        if not self._known or (names := frozenset(given) - self._flags) in self._known:
            return False
        refuse_unknown_sizes(self._kernel, [name for name in given if name in names], self._closest(given))
        return True

    def completed(self, given: Shape, implied: Shape) -> Shape:
        """The shape, with the sizes that it lacks taken from `implied`, which `implied_sizes` gives."""
        sizes = self._closest(given)
        if missing := [size for size in sizes if size not in given and size not in implied]:
            raise InputError(
                f"{self._kernel} needs a value for {listing(missing)}. Its sizes are {listing(sizes)}."
            )
        return {**given, **{size: implied[size] for size in sizes if size not in given}}

    def _closest(self, given: Shape) -> list[str]:
        return max(self._known.values(), key=lambda sizes: len(given.keys() & sizes))


def implied_sizes(entries: Iterable[Entry]) -> Shape:
    """The sizes that a user may leave out: those with one string in all entries, and those with defaults."""
    served = sorted(filter(resolve.served, entries), key=lambda entry: entry.origin.created)
    defaults = {name: value for entry in served for name, value in entry.origin.defaults.items()}
    first, *others = [entry.shape for entry in served] or [{}]
    words = {name: value for name, value in first.items() if isinstance(value, str)}
    return defaults | {n: word for n, word in words.items() if all(shape.get(n) == word for shape in others)}


def differences(scopes: Sequence[Scope]) -> list[str]:
    """The names of the fields and arguments in which some scopes of one kernel differ."""
    fields = {"device": "hardware", "compiler": "compiler", "code": "code", "dtype": "dtype"}
    found = [word for word, field in fields.items() if len({getattr(scope, field) for scope in scopes}) > 1]
    return found + ([] if "dtype" in found else varying_arguments(scopes)) + varying_conditions(scopes)


def varying_conditions(scopes: Sequence[Scope]) -> list[str]:
    """The names of the conditions in which the scopes differ."""
    names = dict.fromkeys(name for scope in scopes for name in scope.conditions)
    return [name for name in names if len({scope.conditions.get(name) for scope in scopes}) > 1]


def named_conditions(scope: Scope, names: Iterable[str]) -> list[str]:
    """`name: value` for each of these conditions."""
    return [f"{name}: {scope.conditions.get(name, 'unset')}" for name in names]


def varying_values(records: Iterable[Record]) -> Callable[[Record], list[str]]:
    """A function that gives `name: value` for those of a record's assumed values that vary in its scope."""
    seen = defaultdict[tuple[str, str], set[str]](set)
    for each in records:
        for name, text in each.assumed_values.items():
            seen[each.scope.id, name].add(text)

    def named(record: Record) -> list[str]:
        values = record.assumed_values.items()
        return [f"{name}: {text}" for name, text in values if len(seen[record.scope.id, name]) > 1]

    return named


def varying_arguments(scopes: Sequence[Scope]) -> list[str]:
    """The names of the arguments in which the scopes differ."""
    names = dict.fromkeys(name for scope in scopes for name in scope.arguments)
    return [name for name in names if len({scope.arguments.get(name) for scope in scopes}) > 1]


def unusual_arguments(scope: Scope, names: Sequence[str] | None = None) -> list[str]:
    """`name: words` for each argument, or each of `names`, that is not a plain tensor of its dtype."""
    texts = (
        (name, scope.arguments.get(name, "none")) for name in (scope.arguments if names is None else names)
    )
    described = ((name, text.removeprefix(f"{scope.dtype} ")) for name, text in texts)
    return [f"{name}: {text}" for name, text in described if text != scope.dtype]
