"""The `veritune` command. Its exit status is 0 when done, 1 for no winner or no entry, and 2 for bad input.

Every start imports all the commands. So each imports what is slow (torch, Optuna, FastAPI, RQ) when it runs.
"""

import atexit
import copy
import gc
import logging
import os
import signal
import sys

import typer

import veritune
from veritune.storage.errors import VerituneError
from veritune.tuner.cli import entries, queue, run, serve, sharing, tables, tuning, worker
from veritune.tuner.cli.output import INTERRUPTED, GuardedOutput, OutputLost, discard, say

# Typer does not export the base of its usage errors.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

app = typer.Typer(
    help=veritune.__doc__,
    epilog="Run `veritune COMMAND --help` for the options of a command.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Typer's tracebacks print local variables, which may hold passwords.
    rich_markup_mode=None,
)
app.command()(tuning.tune)
app.command()(tuning.check)
app.command()(entries.get)
app.command("list")(entries.list_entries)
app.command()(entries.misses)
app.command()(entries.explain)
app.command()(tuning.verify)
app.command()(sharing.export)
app.command("import")(sharing.import_files)
app.command()(sharing.sync)
app.command()(sharing.diff)
app.command()(sharing.prune)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(tables.tables)
app.command()(tuning.replay)
app.command()(queue.submit)
app.command()(queue.jobs)
app.command()(queue.workers)
app.command()(worker.worker)
app.command()(serve.serve)
app.command()(serve.report)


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


class _WarningPrinter(logging.Handler):
    """Prints the warnings that the library logs."""

    def emit(self, record: logging.LogRecord) -> None:
        # A warning has a shorter text, `brief`, if the command's summary gives the details.
        say(f"warning: {getattr(record, 'brief', None) or record.getMessage()}")


def _narrowed(first: list[str]) -> typer.Typer:
    """Keeps only the command named by the first word, as Typer takes time to build each one's options."""
    narrow = copy.copy(app)
    named = [c for c in app.registered_commands if [c.name or getattr(c.callback, "__name__", "")] == first]
    narrow.registered_commands = named or app.registered_commands
    return narrow


def _skip_needless_work() -> None:
    """For a command that only reads the database. Collecting garbage would double the time of `list`."""
    gc.disable()
    atexit.register(_skip_last_collection)
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # Looking for them opens every installed package.


def _skip_last_collection() -> None:
    """Collecting every module on the way out would take a fifth of the time.

    A kernel's imports must be collected, or extensions such as Triton's report their objects as leaked.
    """
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    logging.getLogger("veritune").addHandler(_WarningPrinter(logging.WARNING))
    logging.getLogger("veritune").propagate = False
    if sys.argv[1:2] in (["get"], ["list"], ["--help"]):
        _skip_needless_work()
    GuardedOutput.install()
    try:
        try:
            sys.exit(_narrowed(sys.argv[1:2])(prog_name="veritune", standalone_mode=not sys.argv[1:]))
        finally:
            sys.stdout.flush()
    except (VerituneError, _UsageError) as error:
        if isinstance(error, OutputLost):
            discard(1)
            if isinstance(error.__cause__, BrokenPipeError):
                sys.exit(128 + signal.SIGPIPE)  # Its reader, such as `head`, has all that it wants.
        message = getattr(error, "format_message", error.__str__)()
        say(f"error: {' '.join(message.split())}")
        sys.exit(2)
    except typer.Abort:
        sys.exit(INTERRUPTED)
