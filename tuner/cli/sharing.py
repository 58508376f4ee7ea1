"""The commands that move records. They import neither torch nor any kernel."""

from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.storage.wording import counted, listing, redact, suggestion
from veritune.tuner.cli.arguments import (
    Db,
    Device,
    DryRun,
    Json,
    Kernel,
    Side,
    chosen,
    parse_sizes,
    stored_name,
)
from veritune.tuner.cli.output import (
    device_and_compiler,
    dtypes_and_flags,
    microseconds,
    plain,
    print_json,
    print_table,
    remind_of_dry_run,
    say,
)

if TYPE_CHECKING:
    from veritune.storage.sharing.transfer import Counts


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
        print(plain(f"{redact(file) if '://' in file else file}: {_counts_line(counts, 'wrote')}"))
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
        print(plain(f"{database.store.name}: {_counts_line(counts, 'would add' if dry_run else 'added')}"))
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
            print(plain(f"{side.store.name}: {_counts_line(received, 'would add' if dry_run else 'added')}"))
        remind_of_dry_run(dry_run)


def _counts_line(counts: "Counts", verb: str) -> str:
    more = {"revocation": counts.revocations, "trial": counts.trials, "other record": counts.other}
    added = listing([counted(counts.added, "entry"), *(counted(n, noun) for noun, n in more.items() if n)])
    if verb == "wrote" and not (counts.already_had or counts.replaced or counts.revoked):
        return f"{verb} {added}."
    ended = f"{counted(counts.replaced, 'winner')} replaced, {counts.revoked} revoked"
    return f"{verb} {added}; {ended}; already had {counted(counts.already_had, 'entry')}."


if TYPE_CHECKING:
    from veritune.storage.records import Entry, Revocation


def diff(a: Side, b: Side, kernel: Kernel = None, device: Device = None, as_json: Json = False) -> None:
    """Show where two databases have different winners or revocations. Exit status 1 if they do."""
    from veritune.storage.database import Database
    from veritune.storage.selection import Selection, other_devices
    from veritune.storage.stores.urls import existing_store

    filters = chosen(kernel, device)
    sides, selection = [Database(existing_store(side)) for side in (a, b)], Selection(**filters)
    differences = sides[0].diff(sides[1], **filters)
    if not differences and str(selection):  # A misspelt name must not pass for agreement.
        scopes = [index.scope for side in sides for index in side.indexes(selection.kernel)]
        if not any(map(selection.admits, scopes)):
            hint = other_devices(scopes, selection.device, "They have entries")
            raise InputError(f"Neither has any entry{selection}, so nothing was compared.{hint}")
    if as_json:
        print_json([difference.to_json() for difference in differences])
    elif differences:
        rows = []
        dtypes = dtypes_and_flags([difference.record.scope for difference in differences])
        for difference, dtype in zip(differences, dtypes, strict=True):
            record, scope = difference.record, difference.record.scope
            where = str(record.bucket) if record.kind == "entry" else words(record.shape)
            described = [scope.kernel, device_and_compiler(scope), dtype, where]
            rows.append([difference.change, *described, _side(difference.a), _side(difference.b)])
        print_table(["change", "kernel", "device", "dtype", "bucket", "A", "B"], rows)
    else:
        say("The two have the same winners and the same revocations.")
    raise typer.Exit(int(bool(differences)))


def _side(record: "Entry | Revocation | None") -> str:
    if record is None:
        return "-"
    return f"{words(record.config)} ({microseconds(record.time_us) if record.kind == 'entry' else 'revoked'})"


def prune(
    days: Annotated[float, typer.Option(help="How old a trial, a miss or a scope's successor must be.")] = 30,
    kernel: Kernel = None,
    device: Device = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Also stale entries that have no successor.")
    ] = False,
    imported: Annotated[bool, typer.Option("--imported", help="Also what came from other tools.")] = False,
    dry_run: DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Drop old trials, and scopes that later code or a later compiler has taken over. Revocations stay."""
    from veritune.storage.database import Database

    database = Database(db)
    pruned = database.prune(
        days=days, **chosen(kernel, device), stale=stale, imported=imported, dry_run=dry_run
    )
    if as_json:
        print_json(pruned.to_json() | {"dry_run": dry_run})
    else:
        scopes = f"{counted(pruned.scopes, 'dead scope')} with {counted(pruned.entries, 'entry')}"
        verb = "would drop" if dry_run else "dropped"
        misses = f", {counted(pruned.misses, 'missed shape')}" if pruned.misses else ""
        print(
            plain(f"{database.store.name}: {verb} {counted(pruned.trials, 'trial')}{misses}, and {scopes}.")
        )
        remind_of_dry_run(dry_run)
