"""Values as the cells of a CSV file: how we write them, and how spreadsheets write them back."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from veritune.storage.values import LITERALS, Value

_BARE_TEXT = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_SPACES = "' \u00a0\u202f\u2019"  # These also separate thousands.


def _pattern(mark: str, separators: str) -> re.Pattern[str]:
    """Matches a number with this decimal mark, and any of these separators of thousands."""
    whole = rf"[0-9]{{1,400}}|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}}){{1,9}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")


_SEPARATORS = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBERS = {mark: _pattern(mark, separators) for mark, separators in _SEPARATORS.items()}
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", **dict.fromkeys(separators)}) for mark, separators in _SEPARATORS.items()
}


def quoted(text: str) -> str:
    """Text in JSON's quotes, so that no reader takes it for a number, a word such as None, or a formula."""
    return json.dumps(text)


def spell(value: Value) -> str:
    """A value as a cell that `parse` reads back as the same value."""
    if not isinstance(value, str):
        return str(value)
    return value if _BARE_TEXT.fullmatch(value) and value.lower() not in LITERALS else quoted(value)


def unquoted(cell: str) -> str:
    """The inverse of `quoted`. Any other cell is returned as it is."""
    if cell.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(cell))
    return cell


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that these numbers show, or None if each of them reads both ways, as 1,234 does."""
    votes = {".": 0, ",": 0}
    has_commas = False
    for cell in cells:
        marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
        if len(marks) == 1:
            votes[marks[0]] += 1
        has_commas |= bool(marks) and "," in cell
    if not any(votes.values()):
        return None if has_commas else "."
    return max(votes, key=votes.__getitem__)


def parse(cell: str, mark: str) -> Value:
    """The value in a cell of a file whose decimal mark is `mark`."""
    if cell.lower() in LITERALS:
        return LITERALS[cell.lower()]
    # A spreadsheet does not convert the numbers that it took for text, so some may still have a point.
    for tried in (mark, "."):
        if _NUMBERS[tried].fullmatch(cell):
            return _number(cell, tried)
    return unquoted(cell)


def readings(cell: str) -> dict[str, int | float]:
    """The number in a cell under each decimal mark that fits it: 4,096 has two readings, and 4096,0 one."""
    return {mark: _number(cell, mark) for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)}


def _number(cell: str, mark: str) -> int | float:
    plain = cell.translate(_TO_PYTHON[mark])
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)
