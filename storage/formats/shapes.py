"""Reads files of shapes: CSV, JSON or JSON Lines, as people and spreadsheets write them.

`_ShapeTable` and `_json_rows` split a file into rows of titles and values. `ShapesFile` then matches the
titles with a kernel's `DeclaredSizes`, and converts the values. What is ambiguous is refused, not guessed.
"""

import csv
import io
import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from veritune.storage.errors import InputError, located
from veritune.storage.formats import cells
from veritune.storage.formats.files import is_json, not_json, read_text
from veritune.storage.values import LITERALS, Value, dtype_name, power
from veritune.storage.wording import listing, refuse_unknown_sizes, shown, suggestion

log = logging.getLogger("veritune")

MAX_BYTES, MAX_LINES, MAX_ROWS = 16 << 20, 250_000, 10_000
_NO_VALUE = ("", "-", "na", "n/a", "nan")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?]|#+)")
# A row as the file has it: its place for messages, its titles or keys, and its values.
_RawRow = tuple[str, tuple[str, ...], Sequence[object]]
# The meaning, value and type of each cell of a row that has a meaning. The type tells 1 from True.
_Picked = tuple[tuple[str, Any, type], ...]

# What a row may say besides its sizes.
DTYPE, _KERNEL = "dtype", "kernel"
_OTHER_COLUMNS = {"dtype": DTYPE, "dtypes": DTYPE, "datatype": DTYPE, "torchdtype": DTYPE, "kernel": _KERNEL}
_SHORTENED = re.compile(r"[0-9][.,]([0-9]+)E\+([0-9]{1,3})")  # How a spreadsheet saves a narrow column.
_LARGEST = 2**63 - 1

_HEADER_WITHIN, _LONGEST_HEADER = 200, 10_000  # Lines, and characters.
_SEP = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)
# A spreadsheet's errors, such as #N/A and #REF!, are values, and so is #3 in a column of row numbers.
_COMMENT = re.compile(r'\s*"?(?:#(?!N/A|[A-Z/0]+[!?]|[0-9]+"?[,;\t|])|//|sep=)')
_REMARK = re.compile(r"(?:^|\s)#(?!N/A|[A-Z/0]+[!?]|#+$)")
_UNDERLINE = re.compile(r":?[-=]+:?|")  # The line under a header in Markdown.
_AS_TEXT = re.compile(r"""="(.*)"|'([^']*)'?""")  # Two ways to keep a spreadsheet from touching a cell.

_JSON_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)  # Safe, because no JSON string spans lines.
_BETWEEN = re.compile(r"[\s,]*")
_LISTS, _NESTED = ("shapes", "workloads"), ("shape", "sizes")


@dataclass(frozen=True)
class DeclaredSizes:
    """What a kernel expects of a shape. `names` is None if its declaration does not list its sizes."""

    kernel: str
    names: tuple[str, ...] | None
    required: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, type] = field(default_factory=dict)  # Only for sizes with a declared type.
    bucketed: Collection[str] = ()
    is_closed: bool = True  # False if `inputs` takes `**sizes`: only a child can then refuse a name.

    def meanings(self, title: str) -> list[str]:
        """What a column's title may stand for. Letter case counts only where it tells two sizes apart."""
        names, loose = self.names or (), _loosely(title)
        if title in names:
            return [title]
        if found := [name for name in names if _loosely(name) == loose]:
            return found
        if loose in _OTHER_COLUMNS:
            return [_OTHER_COLUMNS[loose]]
        return [title] if self.names is None and title.isidentifier() else []

    def meaning(self, title: str) -> str | None:
        """A title's only meaning, or None if it has none. Several meanings are an error."""
        meanings = self.meanings(title)
        if len(meanings) > 1:
            raise InputError(
                f"{shown(title)} fits {self.kernel}'s sizes {listing(meanings)} alike. Use one of them."
            )
        return meanings[0] if meanings else None

    def is_size(self, name: str | None) -> bool:
        """Whether a column with this meaning holds a size. A convolution may have one called `kernel`."""
        return name in (self.names or ()) or name not in (None, DTYPE, _KERNEL)

    def check(self, given: Collection[str]) -> None:
        """Raises if these names include an unknown size, or lack a required one."""
        if self.names is not None and self.is_closed:
            refuse_unknown_sizes(self.kernel, given, self.names)
        if missing := [name for name in self.required if name not in given]:
            raise InputError(f"{self.kernel} needs a value for {listing(missing)}. {self.sentence}")

    @property
    def sentence(self) -> str:
        """Names the sizes, for the end of an error."""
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


@dataclass(frozen=True)
class ShapeRow:
    """A shape as a file gives it, which may leave sizes out. `place` is for messages."""

    place: str
    sizes: dict[str, Value]
    dtype: str | None


class ShapesFile:
    """A file of shapes. Opening it needs no kernel, so a damaged file is refused before torch is imported."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.source, self._text = str(path), read_text(path, MAX_BYTES, "a file of shapes")
        # Repeats and empty rows count too: the millions that fit in MAX_BYTES would take most of a minute.
        if max(map(self._text.count, "\n\r{")) > MAX_LINES:
            raise InputError(
                f"{self.source} has more than {MAX_LINES} lines or objects. Take the repeats out."
            )
        is_table = not is_json(_JSON_COMMENT.sub("", self._text))
        self._documents = None if is_table else _json_documents(self._text, self.source)

    def rows(self, sizes: DeclaredSizes, given: Collection[str] = ()) -> list[ShapeRow]:
        """The different rows, in the order of the file. The sizes in `given` need no column."""
        rows: Iterable[_RawRow]
        if self._documents is None:
            rows = _ShapeTable(self._text, self.source, sizes, [n for n in sizes.required if n not in given])
        else:
            rows = _json_rows(self._documents, self.source)
        picked = _of_kernel(self._picked(rows, sizes), sizes, self.source)
        delimiter = rows.delimiter if isinstance(rows, _ShapeTable) else None
        mark = _decimal_mark(picked, sizes, delimiter)
        found = []
        for row, place in picked.items():
            with located(place):
                if delimiter == ",":
                    _refuse_split_numbers(row, sizes)
                values = _values(row, sizes, mark)
            dtype = values.pop(DTYPE, None)
            found.append(ShapeRow(place, values, dtype))
        if not found:
            raise InputError(f"{self.source} holds no shapes.")
        return found

    def _picked(self, rows: Iterable[_RawRow], sizes: DeclaredSizes) -> dict[_Picked, str]:
        """The distinct rows, cut down to the cells that have a meaning, with the place of each."""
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


def _is_blank(value: object, name: str, sizes: DeclaredSizes) -> bool:
    if value is None:  # Null is a value only for a size with neither a default nor a declared type.
        return name in sizes.defaults or name in sizes.kinds or not sizes.is_size(name)
    return isinstance(value, str) and value.strip().lower() in _NO_VALUE


def _of_kernel(picked: dict[_Picked, str], sizes: DeclaredSizes, source: str) -> dict[_Picked, str]:
    """Drops the rows of other kernels. A `kernel` column that never names this one is taken for labels."""
    if sizes.is_size(_KERNEL):
        return picked
    named = {row: {str(v).strip().casefold() for name, v, _ in row if name == _KERNEL} for row in picked}
    ours = {sizes.kernel.casefold()}
    if ours in named.values() and (others := set().union(*named.values()) - ours):
        log.warning("%s: leaving out the rows of %s.", source, listing(map(shown, sorted(others)[:8])))
        picked = {row: place for row, place in picked.items() if named[row] <= ours}
    return {tuple(cell for cell in row if cell[0] != _KERNEL): place for row, place in picked.items()}


def _values(row: _Picked, sizes: DeclaredSizes, mark: str | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, given, _ in row:
        if isinstance(given, str) and _SPREADSHEET_ERROR.fullmatch(given):
            raise InputError(f"{name} is {shown(given)}, a spreadsheet's error. Fix the cell.")
        value = dtype_name(given) if name == DTYPE else sizes.value(name, given, mark)
        if values.setdefault(name, value) != value:
            raise InputError(
                f"{name} is given twice, as {shown(values[name])} and as {shown(value)}. Keep one of them."
            )
    return values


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


def _texts(row: _Picked, sizes: DeclaredSizes) -> Iterator[tuple[str, str]]:
    """The cells of a row that are text, but may hold a number."""
    return ((name, v.strip()) for name, v, kind in row if kind is str and sizes.kinds.get(name) is not str)


def _decimal_mark(rows: Iterable[_Picked], sizes: DeclaredSizes, delimiter: str | None) -> str | None:
    """The decimal mark that the sizes agree on. If they show none, commas between cells imply a point."""
    readings = (cells.readings(text) for row in rows for _, text in _texts(row, sizes))
    marks = {mark for each in readings if len(each) == 1 for mark in each}
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _refuse_split_numbers(row: _Picked, sizes: DeclaredSizes) -> None:
    for name, text in _texts(row, sizes):
        if re.fullmatch(r"0[0-9]{2}", text):
            raise InputError(f"{name} is {shown(text)}, like the end of 4,096. Write numbers without commas.")


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


class _ShapeTable:
    """The rows of a table, without the titles, notes and comments that surround them.

    Files that were joined end to end have several headers. Each applies to the rows under it.
    """

    def __init__(self, text: str, source: str, sizes: DeclaredSizes, needed: Sequence[str]) -> None:
        self._lines, self._source = io.StringIO(text, newline="").readlines(), source
        self._sizes, self._needed = sizes, needed
        self._start, self.delimiter, self._header = self._find_header()

    def _sizes_named(self, titles: Sequence[str]) -> set[str]:
        return {name for title in titles for name in self._sizes.meanings(title) if self._sizes.is_size(name)}

    def _candidates(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each way to read an early line as the header. Spaces are tried last, since a title has them too."""
        head = [line[:_LONGEST_HEADER].rstrip("\r\n") for line in self._lines[:_HEADER_WITHIN]]
        declared = next((found[1] for line in head if (found := _SEP.match(line)) and found[1] != '"'), "")
        for delimiters, in_comments in itertools.product((f"{declared},;\t|", " "), (False, True)):
            for index, line in enumerate(head):
                if bool(_COMMENT.match(line)) == in_comments:
                    bare = line.lstrip("#/ ") if in_comments else line
                    for delimiter in delimiters:
                        yield index, delimiter, self._split(_spaced(bare, delimiter), delimiter)

    def _split(self, line: str, delimiter: str) -> list[str]:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [_cleaned(cell) for cell in row]

    def _find_header(self) -> tuple[int, str, list[str]]:
        sizes, candidates = self._sizes, [(self._sizes_named(each[2]), each) for each in self._candidates()]
        for named, (index, delimiter, titles) in candidates:
            if named and named >= set(self._needed) and self._is_header(index, delimiter, titles):
                return index, delimiter, titles
        partial = [(named, index) for named, (index, *_) in candidates if not named >= set(self._needed)]
        named, index = max(partial, key=lambda each: len(each[0]), default=(set(), 0))
        if named:
            missing = [name for name in self._needed if name not in named]
            raise InputError(
                f"{self._source}, line {index + 1}: {sizes.kernel} needs a column for {listing(missing)}. "
                f"{sizes.sentence} Add the column, or give one value for every row, as in {missing[0]}=8."
            )
        raise InputError(
            f"{self._source} has no header: no early line names a size of {sizes.kernel}. {sizes.sentence}"
        )

    def _is_header(self, index: int, delimiter: str, titles: list[str]) -> bool:
        """Tells a header from prose that happens to name the sizes: it has numbers under it."""
        if self._sizes.names is not None and delimiter != " ":
            return True
        later = self._lines[index + 1 : index + _HEADER_WITHIN]
        line = next((line for line in later if not _COMMENT.match(line) and line.strip("-=:| \t\r\n")), "")
        below = self._split(_spaced(line[:_LONGEST_HEADER], delimiter), delimiter)
        return len(below) >= len(titles) and any(cells.readings(cell) for cell in below)

    def _records(self) -> Iterator[tuple[str, list[str], bool]]:
        """Each row's place, its cells, and whether the file ends in it with no line break."""
        lines = ((n, line) for n, line in enumerate(self._lines, 1) if n > self._start + 1)
        taken: list[tuple[int, str]] = []

        def feed() -> Iterator[str]:
            # The empty line at the end lets a quote that is open there show as a row of two lines.
            for number, line in itertools.chain(lines, [(0, "\n")]):
                if taken or not _COMMENT.match(line):
                    taken.append((number, _spaced(line, self.delimiter)))
                    yield taken[-1][1]

        try:
            for row in csv.reader(feed(), delimiter=self.delimiter, skipinitialspace=True):
                if len(taken) > 1:  # A stray quote must not swallow the rows after it.
                    whole = (line for _, line in taken)
                    list(csv.reader(whole, delimiter=self.delimiter, skipinitialspace=True, strict=True))
                is_open = not self._lines[taken[-1][0] - 1].endswith(("\n", "\r"))
                yield f"{self._source}, line {taken[0][0]}", [_cleaned(cell) for cell in row], is_open
                taken.clear()
        except csv.Error as error:
            raise InputError(
                f"{self._source}, line {taken[0][0]} cannot be read: {error}. "
                "Is a quote left open, or the file cut short?"
            ) from error

    def __iter__(self) -> Iterator[_RawRow]:
        named, known = self._sizes_named(self._header), {title.casefold() for title in self._header if title}
        titles = self._titles(self._header, f"{self._source}, line {self._start + 1}")
        was_full = True
        for place, row, is_open in self._records():
            if all(_UNDERLINE.fullmatch(cell) for cell in row):
                continue
            if any(cell.casefold() in known for cell in row) and self._sizes_named(row) >= named:
                titles = self._titles(row, place)
                continue
            is_cut = is_open and was_full and len(row) < self._titled_width
            row, was_full = self._without_remark(row), len(row) >= self._titled_width
            if cause := "Is the file cut short?" if is_cut else self._why_misaligned(row, len(titles)):
                raise InputError(f"{place} has {len(row)} cells under {self._titled_width} columns. {cause}")
            yield place, titles, row

    def _titles(self, header: list[str], place: str) -> tuple[str, ...]:
        with located(place):
            names = [self._sizes.meaning(title) for title in header]
        self._titled_width = max(at for at, title in enumerate(header, 1) if title)
        self._needed_width = max((at for at, name in enumerate(names, 1) if name in self._needed), default=1)
        return tuple(header)

    def _without_remark(self, row: list[str]) -> list[str]:
        """A row without the comment at the end of its line."""
        for at in range(self._titled_width - 1, len(row)):
            if found := _REMARK.search(row[at]):
                return [*row[:at], row[at][: found.start()].strip()]
        return row

    def _why_misaligned(self, row: list[str], width: int) -> str | None:
        """A hint for the user if a row's cells do not line up with the titles, and otherwise None."""
        if len(row) < (self._titled_width if self.delimiter == " " else self._needed_width):
            return "Is the file cut short? If the line is a note, start it with #."
        has_split_number = (
            self.delimiter == "," and "".join(row[self._titled_width : self._titled_width + 1]).isdigit()
        )
        if has_split_number or any(row[width:]):
            return "Does a number hold a comma, or a column lack its title?"
        return None


def _cleaned(cell: str) -> str:
    """A cell without its spaces, and without the quoting that marks it as text in a spreadsheet."""
    cell = cell.strip()
    found = cell.startswith(("=", "'")) and _AS_TEXT.fullmatch(cell)
    return (found[1] or found[2] or "").strip() if found else cell


def _spaced(line: str, delimiter: str) -> str:
    """Where spaces separate the cells, makes each run of them one."""
    return " ".join(line.split()) + "\n" if delimiter == " " else line


class _JsonObject(dict[str, Any]):
    """An object that remembers its pairs, since a key may be there twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json_documents(text: str, source: str) -> list[tuple[int, Any]]:
    """Each value at the top of a file, with the line on which it starts."""
    text, decoder = _JSON_COMMENT.sub("", text), json.JSONDecoder(object_pairs_hook=_JsonObject)
    found, line, start, end = [], 1, 0, 0
    try:
        while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
            line, start = line + text.count("\n", start, between.end()), between.end()
            document, end = decoder.raw_decode(text, start)
            found.append((line, document))
    except (ValueError, RecursionError) as error:
        raise not_json(error, source, line) from error
    return found


def _json_rows(found: list[tuple[int, Any]], source: str) -> Iterator[_RawRow]:
    """The rows of a list of objects, of an object that holds such a list, or of one object after another."""
    for line, document in found:
        place, shared = f"{source}, line {line}", []
        if isinstance(document, _JsonObject) and (key := _key_holding(document, _LISTS, list)):
            document, shared = document[key], [pair for pair in document.pairs if pair[0] != key]
        if not isinstance(document, list):
            yield _json_row(document, place, [])
            continue
        for number, item in enumerate(document, 1):
            if item is not None:
                yield _json_row(item, f"{source if len(found) == 1 else place}, row {number}", shared)


def _json_row(item: Any, place: str, shared: list[tuple[str, Any]]) -> _RawRow:
    if not isinstance(item, _JsonObject):
        raise InputError(f'{place} is {shown(item)}. A shape is an object of sizes, such as {{"rows": 64}}.')
    pairs = item.pairs
    if key := _key_holding(item, _NESTED, _JsonObject):  # As `tune --json` and `list --json` print a shape.
        pairs = [*item[key].pairs, *(pair for pair in pairs if pair[0] != key)]
    own = {key.strip().casefold() for key, _ in pairs} if shared else ()
    pairs = [*pairs, *(pair for pair in shared if pair[0].strip().casefold() not in own)]
    return place, tuple(key.strip() for key, _ in pairs), [value for _, value in pairs]


def _key_holding(item: _JsonObject, keys: Sequence[str], kind: type) -> str | None:
    """The first of an object's keys that is one of `keys`, in any case, and has a value of this type."""
    return next((key for key, value in item.items() if key.lower() in keys and isinstance(value, kind)), None)
