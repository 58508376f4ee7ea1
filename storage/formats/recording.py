"""Recordings: the outcome of each config on one workload, against which a search can be replayed.

Our format is CSV, with a column for each parameter, then status, time_us and compile_s. Other tuners' results
can be replayed too.
"""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, cast, get_args

from veritune.storage.errors import InputError
from veritune.storage.formats import cells, kernel_tuner
from veritune.storage.formats.files import MAX_BYTES, is_json, read_text, replacing
from veritune.storage.formats.imported import Measurement, checked_config, checked_time
from veritune.storage.values import Config, Status, is_number, key_of
from veritune.storage.wording import shown

_OUTCOME = ("status", "time_us", "compile_s")
_HEADER_WITHIN = 50  # Lines, since titles and notes may come before the header.
_NO_VALUE = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")


def read_recording(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> list[Measurement]:
    """Each config of our CSV, a Kernel Tuner cache or a T4 file, once, in the order of the file."""
    text, source = read_text(path, max_bytes, "a recording"), str(path)
    if is_json(text):
        rows = kernel_tuner.measurements(kernel_tuner.load_document(text, source), source)
    else:
        rows = _parse_csv(text, source)
    if not rows:
        raise InputError(f"{path} holds no configs.")
    return rows


def write_recording(path: str | os.PathLike[str], trials: Iterable[Any]) -> None:
    """Writes the whole file or leaves it as it was. A parameter that a config lacks is an empty cell."""
    rows = [Measurement(trial.config, trial.status, trial.time_us, trial.compile_s) for trial in trials]
    names = list(dict.fromkeys(name for row in rows for name in row.config))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*(cells.quoted(n) if _outcome_in(n) else cells.spell(n) for n in names), *_OUTCOME])
    for row in rows:
        values = [cells.spell(row.config[name]) if name in row.config else "" for name in names]
        times = [None if time is None else f"{time:.12g}" for time in (row.time_us, row.compile_s)]
        writer.writerow([*values, row.status, *times])
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def starts_one(text: str) -> bool:
    """Whether a file that starts with this text is a recording in our own format."""
    return tuple(text.partition("\n")[0].rstrip().split(",")[-3:]) == _OUTCOME


def _parse_csv(text: str, source: str) -> list[Measurement]:
    """Each config of a recording once, also after a spreadsheet has saved the file."""
    (header_line, header), *rows = _rows(text, source)
    parameters, outcomes = _columns(header, f"{source}, line {header_line}")
    width = max([*parameters.values(), *outcomes.values()]) + 1
    rows = [(line, row) for line, row in rows if row != header]  # Files joined end to end repeat it.
    for line, row in rows:
        if len(row) < width or any(row[len(header) :]):
            cause = "Is the file cut short?" if len(row) < width else "Does a cell hold the delimiter?"
            raise InputError(f"{source}, line {line} has {len(row)} cells under {width} columns. {cause}")

    # Columns added on the right, such as remarks or a throughput, are parameters only if configs need them.
    left = {name: at for name, at in parameters.items() if at < max(outcomes.values())}
    if left and len({tuple(row[at] for at in left.values()) for _, row in rows}) == len(rows):
        parameters = left

    times = [(line, row[at]) for line, row in rows for name, at in outcomes.items() if name != "status"]
    mark = cells.decimal_mark(cell for _, cell in times)
    if mark is None:
        line, cell = next((line, cell) for line, cell in times if "," in cell)
        raise InputError(
            f"{source}, line {line}: the comma in {shown(cell)} may mark decimals or thousands. "
            "Write times with a decimal point."
        )

    found: dict[str, tuple[int, Measurement]] = {}
    for line, row in rows:
        where = f"{source}, line {line}"
        config = {name: cells.parse(row[at], mark) for name, at in parameters.items() if row[at]}
        measurement = _measurement(config, {name: row[at] for name, at in outcomes.items()}, mark, where)
        first_line, first = found.setdefault(key_of(config), (line, measurement))
        if first != measurement:
            raise InputError(f"{where} has the config of line {first_line} with another outcome. Keep one.")
    return [measurement for _, measurement in found.values()]


def _rows(text: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows under it that hold anything, each with its line number."""
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(lines, source)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(stripped := [cell.strip() for cell in row]):
                yield start + reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"{source}, line {start + reader.line_num}: {error}.") from error


def _find_header(lines: list[str], source: str) -> tuple[int, str]:
    """The header's index, and the delimiter that it uses."""
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|":
            titles = {_outcome_in(title.strip().strip('"').strip()) for title in line.split(delimiter)}
            if {"status", "time_us"} <= titles:
                return index, delimiter
    raise InputError(
        f"{source} is not a recording: it has no header with the columns status and time_us. "
        "Give a CSV file from `veritune tune --record`, a Kernel Tuner cache or a T4 file."
    )


def _columns(header: list[str], where: str) -> tuple[dict[str, int], dict[str, int]]:
    """The positions of the parameters and of the outcomes. A column with no title is neither."""
    parameters: dict[str, int] = {}
    outcomes: dict[str, int] = {}
    for at, title in enumerate(header):
        if title:
            outcome = _outcome_in(title)
            columns, name = (outcomes, outcome) if outcome else (parameters, cells.unquoted(title))
            if columns.setdefault(name, at) != at:
                raise InputError(f"{where}: two columns are named {shown(name)}. Remove or rename one.")
    if not {"status", "time_us"} <= outcomes.keys():
        raise InputError(f"{where}: the header needs the columns status and time_us. Check its quotes.")
    return parameters, outcomes


def _outcome_in(title: str) -> str | None:
    """Which outcome a column holds, or None for a parameter."""
    name = re.sub(r"[ -]", "_", title.lower())
    return name if name in _OUTCOME else None


def _measurement(config: Config, outcome: dict[str, str], mark: str, where: str) -> Measurement:
    status = outcome["status"].lower()
    if status not in get_args(Status):
        raise InputError(
            f"{where}: status is {shown(outcome['status'])}. Use one of {', '.join(get_args(Status))}."
        )
    time, compile_s = (
        None if cell.lower() in _NO_VALUE else cells.parse(cell, mark)
        for cell in (outcome["time_us"], outcome.get("compile_s", ""))
    )
    if compile_s is not None and not (is_number(compile_s) and float(compile_s) >= 0):
        raise InputError(f"{where}: compile_s is {shown(compile_s)}. Give seconds, or leave it empty.")
    return Measurement(
        checked_config(config, where),
        cast(Status, status),
        checked_time(time, where, "time_us") if status == "ok" else None,
        None if compile_s is None else float(compile_s),
    )
