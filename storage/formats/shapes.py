"""Files of shapes: CSV, JSON or JSON Lines, which the contents decide and the name does not."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import InputError
from veritune.storage.formats import cells, shapes_json
from veritune.storage.formats.files import is_json
from veritune.storage.formats.measurement import shown
from veritune.storage.formats.places import located
from veritune.storage.formats.saved_text import read_saved
from veritune.storage.formats.shape_sizes import DTYPE, KERNEL, Sizes
from veritune.storage.formats.shapes_csv import Table
from veritune.storage.values import Value
from veritune.storage.wording import listing, suggestion

log = logging.getLogger("veritune")

MAX_BYTES, MAX_LINES, MAX_ROWS = 16 << 20, 250_000, 10_000
_NO_VALUE = ("", "-", "na", "n/a", "nan")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?]|#+)")
# A row's columns that mean something: each one's meaning, its value, and the value's type, as 1 == True.
_Picked = tuple[tuple[str, Any, type], ...]


@dataclass(frozen=True)
class Row:
    """A shape as a file gives it, which may leave sizes out. `place` is for messages."""

    place: str
    sizes: dict[str, Value]
    dtype: str | None


class ShapesFile:
    """Reading needs no kernel, so a damaged file is refused before torch is imported."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.source, self._text = str(path), read_saved(path, MAX_BYTES, "a file of shapes")
        # Repeats and empty rows count too: the millions that fit in MAX_BYTES would take most of a minute.
        if max(map(self._text.count, "\n\r{")) > MAX_LINES:
            raise InputError(
                f"{self.source} has more than {MAX_LINES} lines or objects. Take the repeats out."
            )
        is_table = not is_json(shapes_json.COMMENT.sub("", self._text))
        self._documents = None if is_table else shapes_json.documents(self._text, self.source)

    def rows(self, sizes: Sizes, given: Collection[str] = ()) -> list[Row]:
        """The different rows, in the order of the file. The sizes in `given` need no column."""
        rows: Iterable[tuple[str, tuple[str, ...], Sequence[object]]]
        if self._documents is None:
            rows = Table(self._text, self.source, sizes, [n for n in sizes.required if n not in given])
        else:
            rows = shapes_json.rows(self._documents, self.source)
        picked = _of_kernel(self._picked(rows, sizes), sizes, self.source)
        delimiter = rows.delimiter if isinstance(rows, Table) else None
        mark = _decimal_mark(picked, sizes, delimiter)
        found = []
        for row, place in picked.items():
            with located(place):
                if delimiter == ",":
                    _refuse_split_numbers(row, sizes)
                values = _values(row, sizes, mark)
            dtype = values.pop(DTYPE, None)
            found.append(Row(place, values, dtype))
        if not found:
            raise InputError(f"{self.source} holds no shapes.")
        return found

    def _picked(
        self, rows: Iterable[tuple[str, tuple[str, ...], Sequence[object]]], sizes: Sizes
    ) -> dict[_Picked, str]:
        meanings: dict[str, str | None] = {}
        picked: dict[_Picked, str] = {}
        for place, titles, values in rows:
            row = []
            for title, value in zip(titles, values, strict=False):
                if title not in meanings:
                    with located(place):
                        meanings[title] = sizes.meaning(title)
                if (name := meanings[title]) and not _is_blank(value, name, sizes):
                    if isinstance(value, list | dict):
                        raise InputError(f"{place}: {name} is {shown(value)}. A row has one value for each.")
                    row.append((name, value, type(value)))
            if row or (self._documents is not None and titles):
                picked.setdefault(tuple(row), place)
            if len(picked) > MAX_ROWS:
                raise InputError(f"{self.source} has more than {MAX_ROWS} different rows. Split it.")
        if ignored := [title for title, name in meanings.items() if title and not name]:
            absent = [name for name in sizes.names or () if name not in meanings.values()]
            hint = next(filter(None, (suggestion(title.lower(), absent) for title in ignored[:8])), "")
            names = listing([*map(shown, ignored[:8]), *["others"] * (len(ignored) > 8)])
            log.warning("%s: ignoring %s: %s has no such size.%s", self.source, names, sizes.kernel, hint)
        return picked


def _is_blank(value: object, name: str, sizes: Sizes) -> bool:
    if value is None:  # A value only for a size that has no default and may be None.
        return name in sizes.defaults or name in sizes.kinds or not sizes.is_size(name)
    return isinstance(value, str) and value.strip().lower() in _NO_VALUE


def _of_kernel(picked: dict[_Picked, str], sizes: Sizes, source: str) -> dict[_Picked, str]:
    """A log of several kernels names them in a column. One that never names this kernel holds labels."""
    if sizes.is_size(KERNEL):
        return picked
    named = {row: {str(v).strip().casefold() for name, v, _ in row if name == KERNEL} for row in picked}
    ours = {sizes.kernel.casefold()}
    if ours in named.values() and (others := set().union(*named.values()) - ours):
        log.warning("%s: leaving out the rows of %s.", source, listing(map(shown, sorted(others)[:8])))
        picked = {row: place for row, place in picked.items() if named[row] <= ours}
    return {tuple(cell for cell in row if cell[0] != KERNEL): place for row, place in picked.items()}


def _texts(row: _Picked, sizes: Sizes) -> Iterator[tuple[str, str]]:
    return ((name, v.strip()) for name, v, kind in row if kind is str and sizes.kinds.get(name) is not str)


def _decimal_mark(rows: Iterable[_Picked], sizes: Sizes, delimiter: str | None) -> str | None:
    """The mark that the sizes show, if they agree. If none shows, commas between cells imply a point."""
    readings = (cells.readings(text) for row in rows for _, text in _texts(row, sizes))
    marks = {mark for each in readings if len(each) == 1 for mark in each}
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _refuse_split_numbers(row: _Picked, sizes: Sizes) -> None:
    for name, text in _texts(row, sizes):
        if re.fullmatch(r"0[0-9]{2}", text):
            raise InputError(f"{name} is {shown(text)}, like the end of 4,096. Write numbers without commas.")


def _values(row: _Picked, sizes: Sizes, mark: str | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, given, _ in row:
        if isinstance(given, str) and _SPREADSHEET_ERROR.fullmatch(given):
            raise InputError(f"{name} is {shown(given)}, a spreadsheet's error. Mend the cell.")
        value = dtype_name(given) if name == DTYPE else sizes.value(name, given, mark)
        if values.setdefault(name, value) != value:
            raise InputError(
                f"{name} is given twice, as {shown(values[name])} and as {shown(value)}. Keep one of them."
            )
    return values
