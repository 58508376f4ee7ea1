"""The `veritune` command. Exit status: 0 done, 1 no winner or no entry, 2 bad input."""

import atexit
import copy
import gc
import logging
import sys

import typer

import veritune
from veritune.storage.errors import VerituneError
from veritune.tuner.cli import entries, queue, run, serve, sharing, submit, tuning, worker
from veritune.tuner.cli.output import say

# Typer does not export the base of its usage errors.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

app = typer.Typer(
    help=veritune.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Those print local variables, and with them passwords.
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
app.command()(tuning.replay)
app.command()(submit.submit)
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


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A record has a `brief` where a command's summary says the rest.
        say(f"warning: {getattr(record, 'brief', None) or record.getMessage()}")


def _only(first: list[str]) -> typer.Typer:
    """Typer builds every command's options at each start, which `get` would wait for."""
    narrow = copy.copy(app)
    named = [c for c in app.registered_commands if [c.name or getattr(c.callback, "__name__", "")] == first]
    narrow.registered_commands = named or app.registered_commands
    return narrow


def main() -> None:
    logging.getLogger("veritune").addHandler(_Warnings(logging.WARNING))
    logging.getLogger("veritune").propagate = False
    if sys.argv[1:2] == ["get"]:
        atexit.register(gc.freeze)  # Collecting every module on the way out would take a fifth of the time.
    try:
        sys.exit(_only(sys.argv[1:2])(prog_name="veritune", standalone_mode=not sys.argv[1:]))
    except (VerituneError, _UsageError) as error:
        message = getattr(error, "format_message", error.__str__)()
        say(f"error: {' '.join(message.split())}")
        sys.exit(2)
    except typer.Abort:
        sys.exit(130)
