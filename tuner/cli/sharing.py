"""The commands on whole databases: `export`, `import`, `sync`, `diff` and `prune`. None imports torch."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation
from veritune.storage.selection import Selection, is_on, other_devices
from veritune.storage.stores.urls import existing_store, missing_file_hint
from veritune.storage.values import words
from veritune.storage.wording import counted, listing, redact, suggestion
from veritune.tuner.cli import output
from veritune.tuner.cli.arguments import DEVICE_FILTER_HELP, Db, Force, Json, parse_shapes, stored_name
from veritune.tuner.cli.output import print_json, print_table, print_text, say

if TYPE_CHECKING:
    from veritune.storage.sharing.merging import Counts

# The filters are lists, so that one that is given twice can be refused. Typer would keep the last.
_Kernel = Annotated[list[str] | None, Option(metavar="NAME", help="Only this kernel.")]
_Device = Annotated[list[str] | None, Option(metavar="NAME", help=DEVICE_FILTER_HELP)]
_Side = Annotated[str, Argument(help="A SQLite file, a Redis or http URL or an exported JSON file.")]
_DryRun = Annotated[bool, Option("--dry-run", help="Say what would change, and change nothing.")]
_ADDRESS_PREFIX = r"^(?:[^:]*\.py|\w+(?:\.\w+)+):(?!:)"  # `file.py:` or `package.module:`


def export(
    file: Annotated[
        str,
        Argument(
            metavar="FILE", help="The file to write, a folder for tables, or another database to add to."
        ),
    ],
    kernel: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only these kernels. Repeat the option, or use commas.")
    ] = None,
    device: _Device = None,
    trials: Annotated[
        bool,
        Option("--trials", help="Also export the misses and the trials, from which searches can resume."),
    ] = False,
    format: Annotated[
        str | None,
        Option(help="json, csv, python, vllm or sglang. [default: from the file's suffix, or else json]"),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="Choose among winners that the format cannot tell apart, as in K=4096 or dtype=bf16.",
        ),
    ] = None,
    check: Annotated[
        bool,
        Option("--check", help="Write nothing, and exit with 1 if the file is out of date. Not for JSON."),
    ] = False,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write entries to a file, to ship, commit or import them.

    A JSON export also works as a read-only database.

    Example: `veritune export tuned.json --kernel matmul`
    """
    database = Database(db)
    given = [
        part for word in kernel or () for part in ([word] if database.indexes(word) else word.split(","))
    ]
    names = [stored_name(name.strip(), database.indexes) for name in given]
    model = _only("--device", device)
    if not all("=" in word for word in only or ()):
        raise InputError("--only takes NAME=VALUE, such as K=4096 or dtype=bf16.")
    counts = database.export(
        file, kernel=names or None, device=model, trials=trials, format=format, force=force, check=check,
        only=dict(word.split("=", 1) for word in only or ()),
    )  # fmt: skip
    if as_json:
        print_json(counts.to_json())
    elif check:
        print_text(f"{file}: {'out of date' if counts.added else 'up to date'}.")
    else:
        is_all_new = not (counts.already_had or counts.replaced or counts.revoked)
        written = _added(counts) if is_all_new else _changes(counts)
        print_text(f"{redact(file) if '://' in file else file}: wrote {written}.")
    absent = [name for name in names if not any(is_on(each.scope, model) for each in database.indexes(name))]
    for name in absent:  # Fail, so that a build does not ship a file that lacks a kernel it asked for.
        known = {index.scope.kernel for index in database.indexes()}
        ending = f" on {model}." if name in known else f".{suggestion(name, known)}"
        say(f"{name} has no entries{ending}")
    raise Exit(int(bool(absent or (check and counts.added))))


def import_files(
    files: Annotated[
        list[str],
        Argument(metavar="FILES", help="Exports, databases, other tools' files, or folders of those."),
    ],
    kernel: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Only this kernel. For another tool's file, the name to store its configs under.",
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only this device. It is also the device of a file that names none."),
    ] = None,
    format: Annotated[
        str | None,
        Option(help="json, vllm, sglang, triton, kernel-tuner or t4. [default: from the contents]"),
    ] = None,
    dtype: Annotated[str | None, Option(help="The dtype of another tool's file that names none.")] = None,
    sizes: Annotated[
        str | None,
        Option(help="For another tool's file: names for its sizes (M,N,K), or the whole shape (M=64,N=8)."),
    ] = None,
    dry_run: _DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add entries from files, other databases or other tools.

    After an error, nothing has been added. Configs from other tools are not used until `veritune verify` has
    checked them.
    """
    parts = (sizes or "").replace(",", " ").split()
    shape = parse_shapes(parts)[0] if "=" in (sizes or "") else parts
    database = Database(db)
    counts = database.import_(
        *files, **_filters(kernel, device), format=format, dtype=dtype, sizes=shape, dry_run=dry_run
    )
    _print_outcome(counts.to_json(), [_received(database, counts, dry_run)], dry_run, as_json)


def sync(
    a: _Side,
    b: _Side,
    kernel: _Kernel = None,
    device: _Device = None,
    trials: Annotated[
        bool | None, Option(help="Whether to copy trials too. [default: yes, except into a JSON file]")
    ] = None,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy records both ways between two databases.

    Example: `veritune sync laptop.db redis://team:6379`
    """
    first, second = Database(a), Database(b)
    to_first, to_second = first.sync(second, **_filters(kernel, device), trials=trials, dry_run=dry_run)
    lines = [_received(first, to_first, dry_run), _received(second, to_second, dry_run)]
    _print_outcome({"a": to_first.to_json(), "b": to_second.to_json()}, lines, dry_run, as_json)


def diff(a: _Side, b: _Side, kernel: _Kernel = None, device: _Device = None, as_json: Json = False) -> None:
    """Compare the winners and revocations of two databases.

    The exit status is 1 if they differ.
    """
    filters = _filters(kernel, device)
    sides, selection = [Database(existing_store(side)) for side in (a, b)], Selection(**filters)
    differences = sides[0].diff(sides[1], **filters)
    if not differences and selection.is_filtered:  # A misspelt filter must not look as if the two agreed.
        scopes = [index.scope for side in sides for index in side.indexes(selection.kernel)]
        if not any(map(selection.admits, scopes)):
            hint = other_devices(scopes, selection.device, "They have entries")
            raise InputError(f"Neither has any entry{selection}, so nothing was compared.{hint}")
    if as_json:
        print_json([difference.to_json() for difference in differences])
    elif differences:
        rows = []
        dtypes = output.dtypes_and_flags([difference.record for difference in differences])
        for difference, dtype in zip(differences, dtypes, strict=True):
            record, scope = difference.record, difference.record.scope
            where = record.bucket.label if record.kind == "entry" else words(record.shape)
            described = [scope.kernel, output.device_and_compiler(scope), dtype, where]
            rows.append([difference.change, *described, _diff_cell(difference.a), _diff_cell(difference.b)])
        print_table(["change", "kernel", "device", "dtype", "bucket", "A", "B"], rows)
    else:
        say("The two have the same winners and the same revocations.")
    raise Exit(int(bool(differences)))


def prune(
    days: Annotated[
        float, Option(help="Delete only what is this many days old, or was superseded that long ago.")
    ] = 30,
    kernel: _Kernel = None,
    device: _Device = None,
    stale: Annotated[
        bool, Option("--stale", help="Also delete stale entries that no newer entry has replaced.")
    ] = False,
    imported: Annotated[
        bool, Option("--imported", help="Also delete what was imported from other tools.")
    ] = False,
    dry_run: _DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Delete old trials, old misses and superseded entries.

    An entry is superseded once newer code or a newer compiler has its own. Revocations are always kept.
    """
    database = Database(db)
    pruned = database.prune(
        days=days, **_filters(kernel, device), stale=stale, imported=imported, dry_run=dry_run
    )
    verb, trials = "would drop" if dry_run else "dropped", counted(pruned.trials, "trial")
    misses = f", {counted(pruned.misses, 'missed shape')}" if pruned.misses else ""
    scopes = f"{counted(pruned.scopes, 'superseded scope')} with {counted(pruned.entries, 'entry')}"
    line = f"{database.store.name}: {verb} {trials}{misses}, and {scopes}.{missing_file_hint(database.store)}"
    _print_outcome(pruned.to_json(), [line], dry_run, as_json)


def _filters(kernels: list[str] | None, devices: list[str] | None) -> dict[str, Any]:
    """Returns --kernel and --device as keyword arguments. A kernel may be given by its address."""
    kernel = _only("--kernel", kernels)
    return {"kernel": kernel and re.sub(_ADDRESS_PREFIX, "", kernel), "device": _only("--device", devices)}


def _only(option: str, given: list[str] | None) -> str | None:
    if len(set(given or ())) > 1:
        raise InputError(f"{option} is given more than once. Run the command once for each.")
    return given[0] if given else None


def _print_outcome(fields: dict[str, Any], lines: list[str], dry_run: bool, as_json: bool) -> None:
    """Prints what a command that has --dry-run changed: the `fields` with --json, else the `lines`."""
    if as_json:
        print_json(fields | {"dry_run": dry_run})
        return
    for line in lines:
        print_text(line)
    if dry_run:
        say("This was a dry run: nothing was written.")


def _received(database: Database, counts: "Counts", dry_run: bool) -> str:
    return f"{database.store.name}: {'would add' if dry_run else 'added'} {_changes(counts)}."


def _changes(counts: "Counts") -> str:
    ended = f"{counted(counts.replaced, 'winner')} replaced, {counts.revoked} revoked"
    return f"{_added(counts)}; {ended}; already had {counted(counts.already_had, 'entry')}"


def _added(counts: "Counts") -> str:
    more = {"revocation": counts.revocations, "trial": counts.trials, "other record": counts.other}
    return listing([counted(counts.added, "entry"), *(counted(n, noun) for noun, n in more.items() if n)])


def _diff_cell(record: Entry | Revocation | None) -> str:
    if record is None:
        return "-"
    outcome = output.microseconds(record.time_us) if record.kind == "entry" else "revoked"
    return f"{words(record.config)} ({outcome})"
