"""Winners as a CSV file for a spreadsheet, in which no cell can be taken for a formula."""

import csv
import io
import re
from collections.abc import Sequence

from veritune.storage.records import Entry
from veritune.storage.selection import named_conditions, varying_values
from veritune.storage.values import Value

# Also the full-width forms, which some locales convert.
_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_FIRST_COLUMNS = ["kernel", "device", "compiler", "dtype", "arguments"]


def text_of(entries: Sequence[Entry]) -> str:
    """A row for each entry, with a column for each size and each parameter.

    There are columns for conditions and gradients only if some entry has those.
    """
    values_of = varying_values(entries)
    rows = [_row(entry, values_of(entry)) for entry in entries]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = sorted(names, key=lambda name: (name.startswith("config."), name.startswith("shape.")))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return "\ufeff" + text.getvalue()  # Excel needs the BOM to take it for UTF-8.


def starts_one(text: str) -> bool:
    """Whether a file that starts with this text has our first columns, also as a spreadsheet saves them."""
    return re.split(r'["\s,;]+', text.lstrip('"'), maxsplit=5)[:5] == _FIRST_COLUMNS


def _row(entry: Entry, values: Sequence[str]) -> dict[str, Value]:
    times = {"time_us": entry.time_us, "default_us": entry.default_us, "reference_us": entry.reference_us}
    conditions = "; ".join([*named_conditions(entry.scope, entry.scope.conditions), *values])
    optional = {"conditions": conditions, "backward": ", ".join(entry.backward)}
    return {
        "kernel": entry.kernel,
        "device": entry.device,
        "compiler": entry.scope.compiler,
        "dtype": entry.dtype or "",
        "arguments": "; ".join(f"{name}: {words}" for name, words in entry.scope.arguments.items()),
        "bucket": entry.bucket.label,
        **{name: "" if time is None else time for name, time in times.items()},
        "evidence": entry.evidence,
        "created": entry.origin.created,
        "code": entry.scope.code,
        "id": entry.id,
        **{name: text for name, text in optional.items() if text},
        **{f"shape.{name}": value for name, value in entry.shape.items()},
        **{f"config.{name}": value for name, value in entry.config.items()},
    }


def _cell(value: Value) -> str | float:
    """A value as a cell. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after one, quotes or not.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(_FORMULA) else part for part in text.split(";")
    )
