"""Printing. Text from kernels and databases is printed as text: no markup, no control characters."""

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
from veritune.storage.values import words
from veritune.storage.wording import redact_text
from veritune.tuner.jobs.results import Progress

if TYPE_CHECKING:
    from veritune.storage.records import Scope

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    return _CONTROL.sub("?", redact_text(text).encode(errors="replace").decode())


def say(text: str) -> None:
    """To standard error, which is for people even when standard output is for a program."""
    print(plain(text), file=sys.stderr, flush=True)


def remind_of_dry_run(dry_run: bool) -> None:
    if dry_run:
        say("This was a dry run: nothing was written.")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def microseconds(time_us: float | None) -> str:
    return "-" if time_us is None else wording.duration(time_us)


def gain(baseline_us: float | None, time_us: float | None) -> str:
    return f"{baseline_us / time_us:.2f}x" if baseline_us and time_us else "-"


def device_and_compiler(scope: "Scope") -> str:
    return ", ".join(filter(None, [scope.device, scope.compiler])) or "-"


def dtypes_and_flags(scopes: Sequence["Scope"]) -> list[str]:
    """A cell for each scope: its dtype, and the arguments that set it apart from its kernel's others."""
    from veritune.storage.selection import unusual_arguments, varying_arguments

    groups = defaultdict(list)
    for scope in scopes:
        groups[scope.kernel, scope.dtype, *sorted(scope.arguments)].append(scope)
    varying = {group: varying_arguments(members) for group, members in groups.items()}

    def cell(scope: "Scope") -> str:
        names = varying[scope.kernel, scope.dtype, *sorted(scope.arguments)]
        return ", ".join([scope.dtype or "-", *unusual_arguments(scope, names)])

    return [cell(scope) for scope in scopes]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Wrapped to fit a terminal; elsewhere a line for each row, however long, so that grep finds it."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        is_number = name == "time" or name.startswith("vs ")
        table.add_column(name, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """While the user's code runs. What it prints, from Python or from C, must not end up in the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


_PLAIN_EVERY_S = 5.0


def _line(progress: Progress) -> str:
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


@contextlib.contextmanager
def status_line(first: str) -> Iterator[tuple[Callable[[str], None], bool]]:
    """How to show a line, and whether each takes the place of the last."""
    if not sys.stderr.isatty():
        yield say, False
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(first) as status:
        yield lambda line: status.update(Text(plain(line))), True


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[Progress], None]]:
    last: dict[tuple[int, str, bool], float] = {}
    with status_line("starting child processes") as (show, is_live):

        def tell(progress: Progress) -> None:
            now, key = time.monotonic(), (progress.number, progress.stage, progress.done > 0)
            if is_live or key not in last or now - last[key] > _PLAIN_EVERY_S:
                last[key] = now
                show(_line(progress))

        yield tell
