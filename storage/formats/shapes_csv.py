"""The rows of a table of shapes, from under whatever a spreadsheet or a person has put around them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from veritune.storage.errors import InputError
from veritune.storage.formats.cells import readings
from veritune.storage.formats.places import located
from veritune.storage.formats.shape_sizes import Sizes
from veritune.storage.wording import listing

_HEADER_WITHIN, _LONGEST_HEADER = 200, 10_000  # Lines, and characters.
_SEP = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)
# A spreadsheet's errors, such as #N/A and #REF!, are values, and so is #3 in a column of row numbers.
_COMMENT = re.compile(r'\s*"?(?:#(?!N/A|[A-Z/0]+[!?]|[0-9]+"?[,;\t|])|//|sep=)')
_REMARK = re.compile(r"(?:^|\s)#(?!N/A|[A-Z/0]+[!?]|#+$)")
_RULE = re.compile(r":?[-=]+:?|")  # The line under a header in Markdown.
_AS_TEXT = re.compile(r"""="(.*)"|'([^']*)'?""")  # Two ways to keep a spreadsheet from touching a cell.


def _cleaned(cell: str) -> str:
    cell = cell.strip()
    found = cell.startswith(("=", "'")) and _AS_TEXT.fullmatch(cell)
    return (found[1] or found[2] or "").strip() if found else cell


def _spaced(line: str, delimiter: str) -> str:
    return " ".join(line.split()) + "\n" if delimiter == " " else line


class Table:
    """Rows as (place, titles, cells). A header that comes again, as in joined files, holds from there on."""

    def __init__(self, text: str, source: str, sizes: Sizes, needed: Sequence[str]) -> None:
        self._lines, self._source = io.StringIO(text, newline="").readlines(), source
        self._sizes, self._needed = sizes, needed
        self._start, self.delimiter, self._header = self._find_header()

    def _named(self, titles: Sequence[str]) -> set[str]:
        return {name for title in titles for name in self._sizes.meanings(title) if self._sizes.is_size(name)}

    def _candidates(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each way to read an early line as the header. Spaces come last: a title has them too."""
        head = [line[:_LONGEST_HEADER].rstrip("\r\n") for line in self._lines[:_HEADER_WITHIN]]
        declared = next((found[1] for line in head if (found := _SEP.match(line)) and found[1] != '"'), "")
        for delimiters, in_comments in itertools.product((f"{declared},;\t|", " "), (False, True)):
            for index, line in enumerate(head):
                if bool(_COMMENT.match(line)) == in_comments:
                    bare = line.lstrip("#/ ") if in_comments else line
                    for delimiter in delimiters:
                        yield index, delimiter, self._split(_spaced(bare, delimiter), delimiter)

    def _split(self, line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [_cleaned(cell) for cell in cells]

    def _find_header(self) -> tuple[int, str, list[str]]:
        sizes, candidates = self._sizes, [(self._named(each[2]), each) for each in self._candidates()]
        for named, (index, delimiter, titles) in candidates:
            if named and named >= set(self._needed) and self._is_no_title(index, delimiter, titles):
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

    def _is_no_title(self, index: int, delimiter: str, titles: list[str]) -> bool:
        """Where prose could pass for it, the header is the line that has numbers under it."""
        if self._sizes.names is not None and delimiter != " ":
            return True
        later = self._lines[index + 1 : index + _HEADER_WITHIN]
        line = next((line for line in later if not _COMMENT.match(line) and line.strip("-=:| \t\r\n")), "")
        below = self._split(_spaced(line[:_LONGEST_HEADER], delimiter), delimiter)
        return len(below) >= len(titles) and any(readings(cell) for cell in below)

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
            for cells in csv.reader(feed(), delimiter=self.delimiter, skipinitialspace=True):
                if len(taken) > 1:  # A stray quote must not swallow the rows after it.
                    whole = (line for _, line in taken)
                    list(csv.reader(whole, delimiter=self.delimiter, skipinitialspace=True, strict=True))
                is_open = not self._lines[taken[-1][0] - 1].endswith(("\n", "\r"))
                yield f"{self._source}, line {taken[0][0]}", [_cleaned(cell) for cell in cells], is_open
                taken.clear()
        except csv.Error as error:
            raise InputError(
                f"{self._source}, line {taken[0][0]} cannot be read: {error}. "
                "Is a quote left open, or the file cut short?"
            ) from error

    def __iter__(self) -> Iterator[tuple[str, tuple[str, ...], Sequence[object]]]:
        named, known = self._named(self._header), {title.casefold() for title in self._header if title}
        titles = self._titles(self._header, f"{self._source}, line {self._start + 1}")
        was_full = True
        for place, cells, is_open in self._records():
            if all(_RULE.fullmatch(cell) for cell in cells):
                continue
            if any(cell.casefold() in known for cell in cells) and self._named(cells) >= named:
                titles = self._titles(cells, place)
                continue
            is_cut = is_open and was_full and len(cells) < self._titled
            cells, was_full = self._without_remark(cells), len(cells) >= self._titled
            if cause := "Is the file cut short?" if is_cut else self._misfit(cells, len(titles)):
                raise InputError(f"{place} has {len(cells)} cells under {self._titled} columns. {cause}")
            yield place, titles, cells

    def _titles(self, header: list[str], place: str) -> tuple[str, ...]:
        with located(place):
            names = [self._sizes.meaning(title) for title in header]
        self._titled = max(at for at, title in enumerate(header, 1) if title)
        self._filled = max((at for at, name in enumerate(names, 1) if name in self._needed), default=1)
        return tuple(header)

    def _without_remark(self, cells: list[str]) -> list[str]:
        """Less a comment at the end of the line."""
        for at in range(self._titled - 1, len(cells)):
            if found := _REMARK.search(cells[at]):
                return [*cells[:at], cells[at][: found.start()].strip()]
        return cells

    def _misfit(self, cells: list[str], width: int) -> str | None:
        """Why a row's cells may not stand under their own titles."""
        if len(cells) < (self._titled if self.delimiter == " " else self._filled):
            return "Is the file cut short? If the line is a note, start it with #."
        has_spilt = self.delimiter == "," and "".join(cells[self._titled : self._titled + 1]).isdigit()
        if has_spilt or any(cells[width:]):
            return "Does a number hold a comma, or a column lack its title?"
        return None
