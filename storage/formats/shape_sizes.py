"""What a kernel expects of a shape, and how the names and values that people write become one."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats import cells
from veritune.storage.formats.measurement import shown
from veritune.storage.values import LITERALS, Value, power
from veritune.storage.wording import listing, refuse_unknown_sizes

# What a row may say besides its sizes.
DTYPE, KERNEL = "dtype", "kernel"
_OTHERS = {"dtype": DTYPE, "dtypes": DTYPE, "datatype": DTYPE, "torchdtype": DTYPE, "kernel": KERNEL}
_SHORTENED = re.compile(r"[0-9][.,]([0-9]+)E\+([0-9]{1,3})")  # What a narrow column shows, and saves.
_LARGEST = 2**63 - 1


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


@dataclass(frozen=True)
class Sizes:
    """A kernel's sizes. `names` is None where its declaration does not spell them out."""

    kernel: str
    names: tuple[str, ...] | None
    required: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, type] = field(default_factory=dict)  # Only those that are declared.
    bucketed: Collection[str] = ()
    is_closed: bool = True  # False if `inputs` takes `**sizes`: only a child can then refuse a name.

    def meanings(self, title: str) -> list[str]:
        """What a column's title may stand for. Letter case counts only where it tells two sizes apart."""
        names, loose = self.names or (), _loosely(title)
        if title in names:
            return [title]
        if found := [name for name in names if _loosely(name) == loose]:
            return found
        if loose in _OTHERS:
            return [_OTHERS[loose]]
        return [title] if self.names is None and title.isidentifier() else []

    def meaning(self, title: str) -> str | None:
        meanings = self.meanings(title)
        if len(meanings) > 1:
            raise InputError(
                f"{shown(title)} fits {self.kernel}'s sizes {listing(meanings)} alike. Use one of them."
            )
        return meanings[0] if meanings else None

    def is_size(self, name: str | None) -> bool:
        """Whether a column with this meaning holds a size. A convolution may have one called `kernel`."""
        return name in (self.names or ()) or name not in (None, DTYPE, KERNEL)

    def check(self, given: Collection[str]) -> None:
        if self.names is not None and self.is_closed:
            refuse_unknown_sizes(self.kernel, given, self.names)
        if missing := [name for name in self.required if name not in given]:
            raise InputError(f"{self.kernel} needs a value for {listing(missing)}. {self.sentence}")

    @property
    def sentence(self) -> str:
        return f"Its sizes are {listing(self.names)}." if self.names else "Name each size."

    def value(self, name: str, given: Any, mark: str | None = None) -> Value:
        """A size from a cell, or from JSON or TOML. `mark` is the file's decimal mark, if it shows one."""
        kind = self.kinds.get(name)
        if kind is str and isinstance(given, str):
            return cells.unquoted(given.strip())
        value = _parsed(name, given.strip(), mark) if isinstance(given, str) else given
        if not (value is None or isinstance(value, bool | int | float | str)):
            raise InputError(f"{name} is {shown(given)}. A size is one number, bool or string.")
        if isinstance(value, int | float) and not isinstance(value, bool):
            if not abs(value) <= _LARGEST:
                raise InputError(f"{name} is not a finite number below 2^63.")
            value = float(value) if kind is float or value != int(value) else int(value)
            if kind is bool and value in (0, 1):
                return bool(value)
            if name in self.bucketed and not (isinstance(value, int) and value >= 0):
                raise InputError(f"{name} is {shown(given)}. It must be a whole number, 0 or more.")
        if kind is not None and type(value) is not kind:
            wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
            raise InputError(f"{name} is {shown(given)}. It must be {wanted[kind]}.")
        return value


def _parsed(name: str, text: str, mark: str | None) -> Value:
    if text.lower() in LITERALS:
        return LITERALS[text.lower()]
    if (raised := power(text)) is not None:
        return raised
    if (shortened := _SHORTENED.fullmatch(text)) and len(shortened[1]) < int(shortened[2]):
        raise InputError(f"{name} is {shown(text)}, which a spreadsheet may have rounded. Write every digit.")
    numbers = cells.readings(text.replace("_", " "))
    if len(set(numbers.values())) > 1:
        if mark is None:
            small, large = sorted(numbers.values())
            raise InputError(
                f"{name} is {shown(text)}, which may mean {large} or {small:g}. "
                "Write it without a thousands separator, or with another number of decimals."
            )
        return numbers[mark]
    return next(iter(numbers.values())) if numbers else cells.unquoted(text)
