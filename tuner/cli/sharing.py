"""The commands that move records. They import neither torch nor any kernel."""

from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.stores.urls import redact
from veritune.storage.wording import counted, listing, suggestion
from veritune.tuner.cli.arguments import Db, DryRun, Json, parse_sizes, stored_name
from veritune.tuner.cli.output import (
    plain,
    print_json,
    remind_of_dry_run,
    say,
)
from veritune.tuner.cli.selecting import Device, Kernel, Side, chosen

if TYPE_CHECKING:
    from veritune.storage.sharing.delivery import Counts


def export(
    file: Annotated[str, typer.Argument(help="A file; a folder for tables; or a database to add to.")],
    kernel: Annotated[
        list[str] | None, typer.Option(help="Only these kernels' records: repeat it, or use commas.")
    ] = None,
    device: Device = None,
    trials: Annotated[
        bool, typer.Option("--trials", help="Also every trial, so that searches can go on.")
    ] = False,
    format: Annotated[
        str | None, typer.Option(help="json, csv, vllm or sglang. [default: csv for *.csv, else json]")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the database to a file that can be served, committed or imported."""
    from veritune.storage.database import Database
    from veritune.storage.selection import is_on

    database = Database(db)
    given = [
        part for word in kernel or () for part in ([word] if database.indexes(word) else word.split(","))
    ]
    names = [stored_name(name.strip(), database.indexes) for name in given]
    model = chosen(None, device)["device"]
    counts = database.export(file, kernel=names or None, device=model, trials=trials, format=format)
    if as_json:
        print_json(counts.to_json())
    else:
        print(plain(f"{redact(file) if '://' in file else file}: {_summary(counts, 'wrote')}"))
    absent = [name for name in names if not any(is_on(each.scope, model) for each in database.indexes(name))]
    for name in absent:  # A build must not ship a file without them unawares.
        known = {index.scope.kernel for index in database.indexes()}
        ending = f" on {model}." if name in known else f".{suggestion(name, known)}"
        say(f"{name} has no entries{ending}")
    raise typer.Exit(int(bool(absent)))


def import_files(
    files: Annotated[
        list[str], typer.Argument(help="Exports, databases, other tools' files, or folders of those.")
    ],
    kernel: Annotated[
        list[str] | None,
        typer.Option(help="Only this kernel's records. For other tools' files: the name to store under."),
    ] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="Only this device's records; also for files that name none.")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="json, vllm, sglang, triton, kernel-tuner or t4. [default: by the contents]"),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="For other tools' files that name none.")] = None,
    sizes: Annotated[
        str | None,
        typer.Option(help="For other tools' files: names for their sizes (M,N,K), or the shape (M=64,N=8)."),
    ] = None,
    dry_run: DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add the records of files or other databases: all of them, or none."""
    from veritune.storage.database import Database

    parts = (sizes or "").replace(",", " ").split()
    shape = parse_sizes(parts)[0] if "=" in (sizes or "") else parts
    database = Database(db)
    counts = database.import_(
        *files, **chosen(kernel, device), format=format, dtype=dtype, sizes=shape, dry_run=dry_run
    )
    if as_json:
        print_json(counts.to_json() | {"dry_run": dry_run})
    else:
        print(plain(f"{database.store.name}: {_summary(counts, 'would add' if dry_run else 'added')}"))
        remind_of_dry_run(dry_run)


def sync(
    a: Side,
    b: Side,
    kernel: Kernel = None,
    device: Device = None,
    trials: Annotated[
        bool | None,
        typer.Option(
            help="Whether trials move too. [default: yes, but not into a JSON file]", show_default=False
        ),
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Give each of two databases what the other has."""
    from veritune.storage.database import Database

    sides = Database(a), Database(b)
    counts = sides[0].sync(sides[1], **chosen(kernel, device), trials=trials, dry_run=dry_run)
    if as_json:
        print_json({"a": counts[0].to_json(), "b": counts[1].to_json(), "dry_run": dry_run})
    else:
        for side, received in zip(sides, counts, strict=True):
            print(plain(f"{side.store.name}: {_summary(received, 'would add' if dry_run else 'added')}"))
        remind_of_dry_run(dry_run)


def _summary(counts: "Counts", verb: str) -> str:
    more = {"revocation": counts.revocations, "trial": counts.trials, "other record": counts.other}
    added = listing([counted(counts.added, "entry"), *(counted(n, noun) for noun, n in more.items() if n)])
    if verb == "wrote" and not (counts.already_had or counts.replaced or counts.revoked):
        return f"{verb} {added}."
    ended = f"{counted(counts.replaced, 'winner')} replaced, {counts.revoked} revoked"
    return f"{verb} {added}; {ended}; already had {counted(counts.already_had, 'entry')}."
