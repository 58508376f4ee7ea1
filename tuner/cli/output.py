"""Prints results, tables and progress.

Results go to standard output, and everything else to standard error. Text from kernels and databases is
not trusted: passwords and control characters are taken out, and nothing in it is read as markup.
"""

import contextlib
import itertools
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import pydantic_core

from veritune.storage import wording
from veritune.storage.errors import VerituneError
from veritune.storage.records import Record, Scope
from veritune.storage.selection import (
    named_conditions,
    unusual_arguments,
    varying_arguments,
    varying_conditions,
    varying_values,
)
from veritune.storage.values import words
from veritune.storage.wording import redact_text

if TYPE_CHECKING:
    from veritune.tuner.jobs.results import Progress

T = TypeVar("T")
INTERRUPTED = 130  # The exit status after Ctrl-C.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOGGED_PROGRESS_S = 5.0  # The time between lines of progress, when standard error is not a terminal.
_NOT_ASCII = re.compile(r"[^\x00-\x7e]+")
_MEASURED_ROWS = 2000  # A table's columns are made to fit this many rows before any is printed.


class OutputLost(VerituneError):
    """Standard output is full or closed. It is no OSError, which other code might take for its own."""


class GuardedOutput:
    """Takes the place of `sys.stdout`, and raises `OutputLost` when a write fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @classmethod
    def install(cls) -> None:
        """A closed stream gets a stand-in, since the next file to be opened would take its descriptor."""
        if sys.stdin is None:
            sys.stdin = open(os.devnull)  # noqa: SIM115
        if sys.stdout is None:
            sys.stdout = open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115
        if sys.stderr is None:
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        sys.stdout = cls(sys.stdout)

    def write(self, text: str) -> int:
        return self._guarded(self._stream.write, text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @staticmethod
    def _guarded(action: Callable[..., T], *arguments: str) -> T:
        try:
            return action(*arguments)
        except OSError as error:
            raise OutputLost(f"Standard output cannot be written: {error.strerror}.") from error


def plain(text: str) -> str:
    """Removes passwords and control characters."""
    if text.isprintable() and "://" not in text:
        return text
    return _CONTROL.sub("?", redact_text(text).encode(errors="replace").decode())


def say(text: str) -> None:
    """Prints to standard error, which people read even when a program reads standard output."""
    try:
        print(plain(text), file=sys.stderr, flush=True)
    except OSError:  # A full log must neither end a job nor change the exit status.
        discard(2)


def discard(descriptor: int) -> None:
    """Sends a stream that cannot be written to /dev/null, or Python would fail on it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def print_text(text: str) -> None:
    print(plain(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_list(values: Iterable[object]) -> None:
    """As `print_json` prints a list, but each value as it comes, and many times faster."""
    before = "["
    for value in values:
        text = pydantic_core.to_json([value], indent=2)[1:-2].decode()
        if not text.isascii() or "\x7f" in text:
            text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
        sys.stdout.write(before + text)
        before = ","
    print("[]" if before == "[" else "\n]")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, is_aside: bool = False) -> None:
    """Wraps the cells to fit a terminal. In a pipe each row stays on one line, so that grep finds it.

    So it does in a long table, whose rows are printed as they come. An aside goes to standard error.
    """
    stream, rows = sys.stderr if is_aside else sys.stdout, iter(rows)
    batch = list(itertools.islice(rows, _MEASURED_ROWS))
    if stream.isatty() and len(batch) < _MEASURED_ROWS:
        _print_wrapped(header, batch, stream)
        return
    batch.insert(0, header)
    widths = [0] * len(header)
    while batch:
        columns = []
        for number, cells in enumerate(zip(*batch, strict=True)):
            texts = {cell: plain(cell).replace("\n", " ").expandtabs() for cell in set(cells)}
            widths[number] = max(widths[number], *map(_width, texts.values()))
            align = str.rjust if _is_numeric(header[number]) else str.ljust
            padded = {cell: align(t, widths[number] + len(t) - _width(t)) for cell, t in texts.items()}
            columns.append(map(padded.__getitem__, cells))
        stream.write("".join("  ".join(line) + "\n" for line in zip(*columns, strict=True)))
        stream.flush()
        batch = list(itertools.islice(rows, _MEASURED_ROWS))


def _is_numeric(title: str) -> bool:
    return title in ("time", "share", "launches", "tuning") or title.startswith("vs ")


def _width(text: str) -> int:
    """The columns that a text takes on a screen."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _print_wrapped(header: Sequence[str], rows: Sequence[Sequence[str]], stream: TextIO) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        is_number = _is_numeric(name)
        table.add_column(name, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(file=stream).print(table)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects what the user's code prints, from Python or from C, so that it cannot end up in the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def microseconds(time_us: float | None) -> str:
    return "-" if time_us is None else wording.duration(time_us)


def gain(baseline_us: float | None, time_us: float | None) -> str:
    return wording.times(baseline_us / time_us) if baseline_us and time_us else "-"


def device_and_compiler(scope: Scope) -> str:
    return ", ".join(filter(None, [scope.device, scope.compiler])) or "-"


def dtypes_and_flags(records: Sequence[Record]) -> list[str]:
    """Returns a table cell for each record: its dtype, and the arguments and settings that set it apart."""
    groups = defaultdict(list)
    for scope in {each.scope.id: each.scope for each in records}.values():
        groups[scope.kernel, scope.dtype, *sorted(scope.arguments)].append(scope)
    cells = {}
    for members in groups.values():
        arguments, settings = varying_arguments(members), varying_conditions(members)
        for scope in members:
            cells[scope.id] = ", ".join(
                [scope.dtype or "-", *unusual_arguments(scope, arguments), *named_conditions(scope, settings)]
            )
    values_of = varying_values(records)
    return [", ".join([cells[each.scope.id], *values_of(each)]) for each in records]


@contextlib.contextmanager
def status_line(first: str) -> Iterator[tuple[Callable[[str], None], bool]]:
    """Yields a function that shows a line, and whether each line replaces the last, as on a terminal."""
    if not sys.stderr.isatty():
        yield say, False
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(first) as status:
        yield lambda line: status.update(Text(plain(line))), True


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[["Progress"], None]]:
    """Yields a job's `progress` callback. A log gets a line for each stage, then one every few seconds."""
    shown_at: dict[tuple[int, str, bool], float] = {}
    with status_line("starting child processes") as (show, is_live):

        def report(progress: "Progress") -> None:
            now, stage = time.monotonic(), (progress.number, progress.stage, progress.done > 0)
            if is_live or stage not in shown_at or now - shown_at[stage] > _LOGGED_PROGRESS_S:
                shown_at[stage] = now
                show(_describe_progress(progress))

        yield report


def _describe_progress(progress: "Progress") -> str:
    which = f"[{progress.number}/{progress.workloads}] " if progress.workloads > 1 else ""
    parts = [f"{progress.done}/{progress.expected} {'configs' if progress.stage == 'check' else 'trials'}"]
    if progress.rejected:
        parts.append(f"{progress.rejected} rejected")
    if progress.best:
        parts.append(f"best {microseconds(progress.best.time_us)}")
    if progress.stage == "finalists":
        parts.append("checking the finalists")
    elif progress.seconds_left is not None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts.append(f"about {minutes}:{seconds:02} left")
    return f"{which}{progress.kernel} {words(progress.shape)}: {', '.join(parts)}"
