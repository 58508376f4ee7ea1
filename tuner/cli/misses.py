"""The commands about calls that missed: listing them, and saying why one does."""

from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.values import words
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_sizes, stored_name
from veritune.tuner.cli.output import (
    device_and_compiler,
    plain,
    print_json,
    print_table,
    say,
    stdout_to_stderr,
)

if TYPE_CHECKING:
    from veritune.storage.misses import Missed


def misses(
    name: Annotated[str | None, typer.Argument(help="Only this kernel's.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this device's.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also those that have been tuned since.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the calls that found no entry, the most frequent first."""
    from veritune.storage.database import Database
    from veritune.storage.misses import summed
    from veritune.storage.selection import Selection, other_devices
    from veritune.tuner.lookup.cures import for_miss

    database = Database(db)
    selection = Selection(name and stored_name(name, database.miss_records), device)
    shown = [each for each in summed(database, selection) if everything or not each.is_tuned]
    if as_json:
        print_json([each.to_json() for each in shown])
    elif shown:
        print_misses(shown)
        if commands := dict.fromkeys(for_miss(each.last) for each in shown if not each.is_tuned):
            say("\n  ".join(["To tune them, run these, for the code that you trust:", *commands]))
    else:
        scopes = (each.scope for each in database.miss_records(selection.kernel))
        hint = other_devices(scopes, device, "It has misses")
        say(f"There are no misses{selection} in {database.store.name}.{hint}")


def print_misses(shown: list["Missed"]) -> None:
    from veritune.storage.selection import unusual_arguments

    rows = [
        [
            *(str(each.count), (scope := each.last.scope).kernel, words(each.last.shape), scope.dtype or "-"),
            *(", ".join(unusual_arguments(scope)) or "-", device_and_compiler(scope)),
            each.last.created[:16].replace("T", " ") + (", tuned since" if each.is_tuned else ""),
        ]
        for each in shown
    ]
    print_table(["calls", "kernel", "shape", "dtype", "arguments", "device", "last seen (UTC)"], rows)


def explain(
    address: Annotated[
        str, typer.Argument(metavar="KERNEL", help="A built-in name, package.module:name or file.py:name.")
    ],
    sizes: Sizes = None,
    dtype: Annotated[str, typer.Option(help="Such as bfloat16 or bf16.")] = "float32",
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Say which config a call of these sizes would run on this machine, and why."""
    from veritune.storage.database import Database

    shapes, database = parse_sizes(sizes), Database(db)
    database.store.read([])  # A lookup would pass over a database that cannot be read.
    with stdout_to_stderr():
        from veritune.tuner.cli.loading import load_kernel
        from veritune.tuner.lookup.serving import use

        kernel = load_kernel(address, to_look_up=True)
        use(database)
        lookups = [kernel.lookup_sizes(shape, dtype, device) for shape in shapes]
    origins = (entry.origin for entry in database.entries(address)) if ":" not in address else ()
    for module in sorted({str(o.declared_in) for o in origins if o.package not in (None, "veritune")}):
        say(f"{address} is the built-in kernel. For yours, name {module}:{address}.")
    answers = [
        {"kernel": kernel.name, "shape": shape, "source": lookup.source, "config": dict(lookup.config)}
        | {"reason": lookup.reason, "entry": lookup.entry and lookup.entry.to_json()}
        for shape, lookup in zip(shapes, lookups, strict=True)
    ]
    if as_json:
        print_json(answers[0] if len(answers) == 1 else answers)
    for shape, lookup in () if as_json else zip(shapes, lookups, strict=True):
        print(plain(f"{words(shape)}: runs {words(lookup.config)} ({lookup.source})\n  {lookup.reason}."))
    raise typer.Exit(int(any(lookup.source != "exact" for lookup in lookups)))
