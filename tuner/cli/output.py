"""Prints results, tables and progress.

Results go to standard output, and everything else to standard error. Text from kernels and databases is
not trusted: passwords and control characters are taken out, and nothing in it is read as markup.
"""

import contextlib
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from veritune.storage import wording
from veritune.storage.records import Scope
from veritune.storage.selection import unusual_arguments, varying_arguments, varying_conditions
from veritune.storage.values import words
from veritune.storage.wording import redact_text

if TYPE_CHECKING:
    from veritune.tuner.jobs.results import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOGGED_PROGRESS_S = 5.0  # The time between lines of progress, when standard error is not a terminal.


def plain(text: str) -> str:
    """Removes passwords and control characters."""
    return _CONTROL.sub("?", redact_text(text).encode(errors="replace").decode())


def say(text: str) -> None:
    """Prints to standard error, which people read even when a program reads standard output."""
    print(plain(text), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(plain(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, is_aside: bool = False) -> None:
    """Wraps the cells to fit a terminal. In a pipe each row stays on one line, so that grep finds it.

    An aside goes to standard error.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        is_number = name in ("time", "share", "launches", "tuning") or name.startswith("vs ")
        table.add_column(name, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    stream = sys.stderr if is_aside else sys.stdout
    Console(file=stream, width=None if stream.isatty() else 10_000).print(table)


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
    return f"{baseline_us / time_us:.2f}x" if baseline_us and time_us else "-"


def device_and_compiler(scope: Scope) -> str:
    return ", ".join(filter(None, [scope.device, scope.compiler])) or "-"


def dtypes_and_flags(scopes: Sequence[Scope]) -> list[str]:
    """Returns a table cell for each scope: its dtype, and the arguments and settings that set it apart."""
    keys = [(scope.kernel, scope.dtype, *sorted(scope.arguments)) for scope in scopes]
    groups = defaultdict(list)
    for key, scope in zip(keys, scopes, strict=True):
        groups[key].append(scope)
    varying = {key: varying_arguments(members) for key, members in groups.items()}
    settings = {key: varying_conditions(members) for key, members in groups.items()}
    return [
        ", ".join(
            [scope.dtype or "-", *unusual_arguments(scope, varying[key])]
            + [f"{name}: {scope.conditions.get(name, 'unset')}" for name in settings[key]]
        )
        for key, scope in zip(keys, scopes, strict=True)
    ]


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
