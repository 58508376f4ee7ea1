"""The commands that read a database. They import neither torch nor a kernel, unless `list` is given one."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import Shape, words
from veritune.storage.wording import counted, suggestion
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_sizes, refuse_url, stored_name
from veritune.tuner.cli.output import (
    device_and_compiler,
    dtypes_and_flags,
    gain,
    microseconds,
    plain,
    print_json,
    print_table,
    say,
    stdout_to_stderr,
)
from veritune.tuner.lookup.cures import cures

if TYPE_CHECKING:
    from veritune.storage.records import Entry


def get(
    name: Annotated[str, typer.Argument(help="The kernel's name in the database.")],
    sizes: Sizes = None,
    dtype: Annotated[str | None, typer.Option(help="Such as bfloat16 or bf16.")] = None,
    device: Annotated[
        str | None, typer.Option(help='A model, such as "NVIDIA H200"; or cuda, or cpu.')
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print the best stored config for a shape."""
    from veritune.storage import matching
    from veritune.storage.database import Database
    from veritune.storage.selection import other_devices
    from veritune.tuner.lookup.staleness import Staleness

    database = Database(db)
    name = stored_name(name, database.indexes)
    shape: Shape
    shape, *others = parse_sizes(sizes)
    if others:
        raise InputError("get takes one value for each size.")
    if (named := matching.Sizes(name, database.indexes(name))).are_lacking(shape):
        shape = named.completed(shape, matching.shared_words(database.entries(name)))
    entry = database.best(name, shape, dtype, device)
    stale = Staleness().reason(entry) if entry else None
    if as_json:
        print_json(entry and _as_json(entry, stale))
    if entry is None:
        known = {index.scope.kernel for index in database.indexes()}
        scopes = [index.scope for index in database.indexes(name)]
        hint = other_devices(scopes, device)
        if any(scope.is_imported for scope in scopes):
            hint += " Imported entries are served once they pass `veritune verify`."
        from veritune.tuner.cli.bundles import mention

        hint += mention(name, shape, dtype, device) or ("" if scopes else suggestion(name, known))
        asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
        say(f"{name} has no entry for {asked or 'no sizes'} in {database.store.name}.{hint}")
        raise typer.Exit(1)
    if not as_json:
        print(plain(words(entry.config)))
        where = f"{entry.bucket}, {entry.dtype}, {entry.device}"
        say(
            f"{microseconds(entry.time_us)} at {words(entry.shape)}; checked by {entry.evidence} for {where}."
        )
        if stale:
            say(f"It is stale here: {stale}.")


def _as_json(entry: "Entry", stale: str | None) -> dict[str, Any]:
    return entry.to_json() | {"stale": stale is not None, "stale_reason": stale}


def list_entries(
    name: Annotated[
        str | None,
        typer.Argument(help="Only this kernel's. As file.py:name it is loaded, to be sure of what is stale."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Only this device's.")] = None,
    bundled: Annotated[
        bool, typer.Option("--bundled", help="List the entries that ship with the kernel, not your own.")
    ] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the winning entries, and say which are stale."""
    from veritune.storage.database import Database
    from veritune.storage.selection import Selection, other_devices
    from veritune.tuner.lookup.staleness import Staleness

    refuse_url(name, "a kernel")
    database, code = Database(db), None
    if bundled:
        from veritune.tuner.cli.bundles import bundle_of

        with stdout_to_stderr():
            database = bundle_of(name)
    if name and ":" in name and not database.indexes(name):
        with stdout_to_stderr():
            from veritune.tuner.cli.loading import load_kernel

            kernel = load_kernel(name, to_look_up=True)
            name, code = kernel.name, kernel.code.digest
    selection, entries = Selection(name, device), database.entries(name)
    staleness = Staleness(entries, code)
    shown = [(entry, staleness.reason(entry)) for entry in entries if selection.admits(entry.scope)]
    if as_json:
        print_json([_as_json(entry, stale) for entry, stale in shown])
    elif shown:
        _print_entries(shown, db, bundled)
    else:
        hint = other_devices((entry.scope for entry in entries), device)
        say(f"There are no entries{selection} in {database.store.name}.{hint}")


def _print_entries(shown: list[tuple["Entry", str | None]], db: str | None, bundled: bool) -> None:
    dtypes = dtypes_and_flags([entry.scope for entry, _ in shown])
    rows = [
        [
            *(entry.kernel, device_and_compiler(entry.scope), dtype),
            *(str(entry.bucket), words(entry.config), microseconds(entry.time_us)),
            *(gain(entry.default_us, entry.time_us), entry.evidence + (", stale" if stale else "")),
        ]
        for (entry, stale), dtype in zip(shown, dtypes, strict=True)
    ]
    print_table(["kernel", "device", "dtype", "bucket", "config", "time", "vs default", "evidence"], rows)
    for (kernel, stale), count in Counter((entry.kernel, stale) for entry, stale in shown if stale).items():
        say(f"{kernel} has {counted(count, 'stale entry')}: {stale}.")
    if commands := cures(shown, db, bundled):
        say("\n  ".join(["To have the stale and imported ones served, run:", *commands]))
    elif any(stale for _, stale in shown):
        say("Each has a successor. `veritune prune` drops them in time.")
