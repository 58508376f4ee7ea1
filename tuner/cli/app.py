"""The `veritune` command. Exit status: 0 done, 1 no winner or no entry, 2 bad input."""

import atexit
import gc
import logging
import sys

import typer

import veritune
from veritune.storage.errors import VerituneError
from veritune.tuner.cli import entries, jobs, replay
from veritune.tuner.cli.output import say

app = typer.Typer(
    help=veritune.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Those print local variables, and with them passwords.
    rich_markup_mode=None,
)
app.command()(jobs.tune)
app.command()(jobs.check)
app.command()(entries.get)
app.command("list")(entries.list_entries)
app.command()(replay.replay)


def _version(asked: bool) -> None:
    if asked:
        print(f"veritune {veritune.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def main() -> None:
    atexit.register(gc.freeze)  # Collecting every module on the way out is a fifth of what `get` takes.
    logging.getLogger("veritune").addHandler(_Warnings(logging.WARNING))
    logging.getLogger("veritune").propagate = False
    try:
        app(prog_name="veritune")
    except VerituneError as error:
        say(f"error: {' '.join(str(error).split())}")
        sys.exit(2)
