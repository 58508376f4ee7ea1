"""The commands that read a database. They import neither torch nor a kernel, unless `list` is given one."""

import contextlib
from collections import Counter
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.selection import is_on, other_devices
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import Shape, dtype_name, words
from veritune.storage.wording import counted, listing, suggestion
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
    from veritune.storage import selection
    from veritune.storage.database import Database
    from veritune.storage.selection import other_devices
    from veritune.tuner.lookup.staleness import Staleness

    database = Database(db)
    name = stored_name(name, database.indexes)
    shape: Shape
    shape, *others = parse_sizes(sizes)
    if others:
        raise InputError("get takes one value for each size.")
    if (named := selection.StoredSizes(name, database.indexes(name))).are_lacking(shape):
        shape = named.completed(shape, selection.shared_words(database.entries(name)))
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


if TYPE_CHECKING:
    from importlib.resources.abc import Traversable


def _built_in() -> dict[str, "Traversable"]:
    folder = resources.files("veritune") / "kernels" / "bundle"
    files = folder.iterdir() if folder.is_dir() else ()
    return {file.name.removesuffix(".json"): file for file in files if file.name.endswith(".json")}


def bundle_of(address: str | None) -> Database:
    """A kernel's bundle, by its built-in name or its address; with neither, all the built-in ones."""
    if address and ":" in address:
        from veritune.tuner.cli.loading import load_kernel
        from veritune.tuner.lookup.bundles import database_of

        return database_of(load_kernel(address, to_look_up=True).declaration)
    files = _built_in()
    if address and address not in files:
        raise InputError(
            f'There is no built-in bundle "{address}". They are {listing(sorted(files))}. '
            "For another kernel's, write package.module:name or file.py:name."
        )
    chosen = [files[address]] if address else files.values()
    return Database(
        MemoryStore("the bundle", [row for file in chosen for row in Database(file).store.scan()])
    )


def mention(name: str, shape: Shape, dtype: str | None, device: str | None) -> str:
    """What to add where a database has no entry for some sizes, and a built-in kernel's bundle has."""
    with contextlib.suppress(DatabaseError):
        entries = bundle_of(name).entries(name) if name in _built_in() else []
        for entry in entries:
            is_alike = is_on(entry.scope, device) and (dtype is None or dtype_name(dtype) == entry.dtype)
            if is_alike and entry.bucket.admits(shape):
                where = f"{entry.bucket} on {entry.device}"
                return f" Its bundle has one for {where}: see `veritune list {name} --bundled`."
        return other_devices((entry.scope for entry in entries), device, "Its bundle has entries")
    return ""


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
