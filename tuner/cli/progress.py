"""A live line on a terminal, and a plain line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from veritune.storage.values import words
from veritune.tuner.cli.output import microseconds, plain, say
from veritune.tuner.jobs.results import Progress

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
