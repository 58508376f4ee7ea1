"""The commands that say what is tuned and what is not: `get`, `list`, `misses` and `explain`.

They import neither torch nor a kernel, except for `explain`, and for `list` when it is given an address.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import MissedShape, summed
from veritune.storage.records import Entry
from veritune.storage.selection import (
    Selection,
    StoredSizes,
    implied_sizes,
    is_on,
    other_devices,
    unusual_arguments,
)
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import missing_file_hint
from veritune.storage.values import Shape, dtype_name, words
from veritune.storage.wording import counted, listing, suggestion
from veritune.tuner.cli import arguments, output
from veritune.tuner.cli.loading import load_kernel
from veritune.tuner.cli.output import (
    print_json,
    print_json_list,
    print_table,
    print_text,
    say,
    stdout_to_stderr,
)
from veritune.tuner.lookup import hints
from veritune.tuner.lookup.staleness import Staleness

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_Listed = list[tuple[Entry, str | None]]  # Entries, each with the reason why it is stale, or with None.


def get(
    name: Annotated[str, Argument(metavar="KERNEL", help="The kernel's name in the database.")],
    sizes: Annotated[
        list[str] | None, Argument(metavar="SIZES", help="The sizes, as in rows=64 cols=1024.")
    ] = None,
    dtype: Annotated[str | None, Option(help="Only for this dtype, such as bfloat16 or bf16.")] = None,
    device: arguments.DeviceFilter = None,
    db: arguments.Db = None,
    as_json: arguments.Json = False,
) -> None:
    """Print the best stored config for a shape.

    It reads only the database, and does not load the kernel. The exit status is 1 if there is no entry.

    Example: `veritune get matmul M=1024 N=4096 K=4096 --dtype bf16`
    """
    database = Database(db)
    name = arguments.stored_name(name, database.indexes)
    shape: Shape = arguments.parse_shape(sizes, "get")
    if (named := StoredSizes(name, database.indexes(name))).are_lacking(shape):
        shape = named.completed(shape, implied_sizes(database.entries(name)))
    entry = database.best(name, shape, dtype, device)
    stale = Staleness().reason(entry) if entry else None
    if as_json:
        print_json(entry and _entry_json(entry, stale))
    if entry is None:
        say(_no_entry(database, name, shape, dtype, device))
        raise Exit(1)
    if not as_json:
        print_text(words(entry.config))
        where = f"{entry.bucket.label}, {entry.dtype}, {entry.device}"
        timing = f"{output.microseconds(entry.time_us)} at {words(entry.shape)}"
        say(f"{timing}; checked by {entry.evidence} for {where}.")
        if stale:
            say(f"It is stale here: {stale}.")


def list_entries(
    name: Annotated[
        str | None,
        Argument(
            metavar="KERNEL",
            help="Only this kernel. Given as file.py:name, it is loaded, to tell exactly what is stale.",
        ),
    ] = None,
    device: arguments.DeviceFilter = None,
    bundled: Annotated[
        bool, Option("--bundled", help="List the entries that ship with the kernel instead of your own.")
    ] = False,
    db: arguments.Db = None,
    as_json: arguments.Json = False,
) -> None:
    """List the stored winners, and say which are stale.

    An entry is stale if the kernel's code or its compiler has changed since it was tuned.
    """
    arguments.refuse_url(name, "a kernel")
    database, fingerprint = Database(db), None
    if bundled:
        with stdout_to_stderr():
            database = _bundle_of(name)
    if name and ":" in name and not database.indexes(name):
        with stdout_to_stderr():
            kernel = load_kernel(name, to_look_up=True)
            name, fingerprint = kernel.name, kernel.code.digest
    selection = Selection(name, device)

    def listed(kernel: str) -> _Listed:
        staleness = Staleness(entries := database.entries(kernel), fingerprint)
        return [(entry, staleness.reason(entry)) for entry in entries if selection.admits(entry.scope)]

    # One kernel is read at a time, so that printing starts soon and a large database fits in memory.
    kernels = map(listed, database.kernels() if name is None else [name])
    if as_json:
        print_json_list(itertools.starmap(_entry_json, itertools.chain.from_iterable(kernels)))
    elif not _print_entries(kernels, db, bundled):
        hint = other_devices((entry.scope for entry in database.entries(name)), device)
        if name and (known := database.kernels()) and name not in known:
            hint = suggestion(name, known) or f" It has entries for {listing(known)}."
        hint = missing_file_hint(database.store) or hint
        say(f"There are no entries{selection} in {database.store.name}.{hint}")


def misses(
    name: Annotated[str | None, Argument(metavar="KERNEL", help="Only this kernel.")] = None,
    device: arguments.DeviceFilter = None,
    everything: Annotated[
        bool, Option("--all", help="Also list the calls that have been tuned since.")
    ] = False,
    db: arguments.Db = None,
    as_json: arguments.Json = False,
) -> None:
    """List the calls that found no entry, the most frequent first.

    `veritune tune --misses` tunes them.
    """
    database = Database(db)
    selection = Selection(name and arguments.stored_name(name, database.miss_records), device)
    shown = [each for each in summed(database, selection) if everything or not each.is_tuned]
    if as_json:
        print_json([each.to_json() for each in shown])
    elif shown:
        print_misses(shown)
        if commands := dict.fromkeys(hints.for_miss(each.last) for each in shown if not each.is_tuned):
            say("\n  ".join(["To tune them, run these, for the code that you trust:", *commands]))
    else:
        scopes = (each.scope for each in database.miss_records(selection.kernel))
        hint = missing_file_hint(database.store) or other_devices(scopes, device, "It has misses")
        say(f"There are no misses{selection} in {database.store.name}.{hint}")


def explain(
    address: Annotated[str, Argument(metavar="KERNEL", help=arguments.ADDRESS_HELP)],
    sizes: arguments.Sizes = None,
    dtype: Annotated[str, Option(help="The dtype, such as bfloat16 or bf16.")] = "float32",
    device: arguments.Device = None,
    db: arguments.Db = None,
    as_json: arguments.Json = False,
) -> None:
    """Say which config a call would run on this machine, and why.

    The exit status is 1 if the call has no checked config.

    Example: `veritune explain matmul M=1024 N=4096 K=4096 --dtype bf16`
    """
    # A lookup ignores a database that it cannot read, so that has to be found out first.
    shapes, database = arguments.parse_shapes(sizes), arguments.readable_database(db)
    with stdout_to_stderr():
        from veritune.tuner.lookup.serving import use

        kernel = load_kernel(address, to_look_up=True)
        use(database)
        lookups = [(shape, kernel.lookup_sizes(shape, dtype, device)) for shape in shapes]
    origins = (entry.origin for entry in database.entries(address)) if ":" not in address else ()
    for module in sorted({str(o.declared_in) for o in origins if o.package not in (None, "veritune")}):
        say(f"{address} is the built-in kernel. For yours, name {module}:{address}.")
    if as_json:
        answers = [
            {"kernel": kernel.name, "shape": shape, "source": lookup.source, "config": dict(lookup.config)}
            | {"reason": lookup.reason, "entry": lookup.entry and lookup.entry.to_json()}
            for shape, lookup in lookups
        ]
        print_json(answers[0] if len(answers) == 1 else answers)
    else:
        for shape, lookup in lookups:
            print_text(f"{words(shape)}: runs {words(lookup.config)} ({lookup.source})\n  {lookup.reason}.")
    raise Exit(int(any(lookup.source != "exact" for _, lookup in lookups)))


def print_misses(shown: Sequence[MissedShape]) -> None:
    rows = [
        [
            *(str(each.count), (scope := each.last.scope).kernel, words(each.last.shape), scope.dtype or "-"),
            *(", ".join(unusual_arguments(scope)) or "-", output.device_and_compiler(scope)),
            each.last.created[:16].replace("T", " ") + (", tuned since" if each.is_tuned else ""),
        ]
        for each in shown
    ]
    print_table(["calls", "kernel", "shape", "dtype", "arguments", "device", "last seen (UTC)"], rows)


def _print_entries(kernels: Iterable[_Listed], db: str | None, bundled: bool) -> bool:
    """Prints one table, and then what to do about the stale entries. Returns whether there was any entry."""
    reasons, commands = Counter[tuple[str, str]](), list[str]()

    def rows_of(shown: _Listed) -> Iterator[list[str]]:
        reasons.update((entry.kernel, stale) for entry, stale in shown if stale)
        if any(stale or entry.scope.is_imported for entry, stale in shown):
            commands.extend(hints.for_entries(shown, db, bundled))
        dtypes = output.dtypes_and_flags([entry for entry, _ in shown])
        for (entry, stale), dtype in zip(shown, dtypes, strict=True):
            yield [
                *(entry.kernel, output.device_and_compiler(entry.scope), dtype),
                *(entry.bucket.label, words(entry.config), output.microseconds(entry.time_us)),
                output.gain(entry.default_us, entry.time_us),
                entry.evidence + ", with backward" * bool(entry.backward) + ", stale" * bool(stale),
            ]

    rows = itertools.chain.from_iterable(map(rows_of, kernels))
    if (first := next(rows, None)) is None:
        return False
    header = ["kernel", "device", "dtype", "bucket", "config", "time", "vs default", "evidence"]
    print_table(header, itertools.chain([first], rows))
    for (kernel, stale), count in reasons.items():
        say(f"{kernel} has {counted(count, 'stale entry')}: {stale}.")
    if commands:
        say(
            "\n  ".join(
                [
                    "To check the stale and imported ones, so that calls use them, run:",
                    *dict.fromkeys(commands),
                ]
            )
        )
    elif reasons and not bundled:
        say("Newer entries have replaced them. `veritune prune` deletes them once they are old.")
    return True


def _entry_json(entry: Entry, stale: str | None) -> dict[str, Any]:
    return entry.to_json() | {"stale": stale is not None, "stale_reason": stale}


def _no_entry(database: Database, name: str, shape: Shape, dtype: str | None, device: str | None) -> str:
    """Returns the message of a `get` that found nothing, with hints at what the user may have meant."""
    known = {index.scope.kernel for index in database.indexes()}
    scopes = [index.scope for index in database.indexes(name)]
    hint = missing_file_hint(database.store) or other_devices(scopes, device)
    if any(scope.is_imported for scope in scopes):
        hint += " Imported entries are served once they pass `veritune verify`."
    hint += _bundle_hint(name, shape, dtype, device) or ("" if scopes else suggestion(name, known))
    asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
    return f"{name} has no entry for {asked or 'no sizes'} in {database.store.name}.{hint}"


def _bundle_hint(name: str, shape: Shape, dtype: str | None, device: str | None) -> str:
    """Returns a sentence if a built-in kernel's bundle has the shape, or has only other devices."""
    with contextlib.suppress(DatabaseError):
        entries = _bundle_of(name).entries(name) if name in _built_in_bundles() else []
        for entry in entries:
            is_alike = is_on(entry.scope, device) and (dtype is None or dtype_name(dtype) == entry.dtype)
            if is_alike and entry.bucket.admits(shape):
                where = f"{entry.bucket.label} on {entry.device}"
                return f" Its bundle has one for {where}: see `veritune list {name} --bundled`."
        return other_devices((entry.scope for entry in entries), device, "Its bundle has entries")
    return ""


def _bundle_of(address: str | None) -> Database:
    """Opens the bundle of the kernel with this address or built-in name. None opens all the built-in ones."""
    if address and ":" in address:
        from veritune.tuner.lookup.bundles import database_of

        return database_of(load_kernel(address, to_look_up=True).declaration)
    files = _built_in_bundles()
    if address and address not in files:
        raise InputError(
            f'There is no built-in bundle "{address}". They are {listing(sorted(files))}. '
            "For another kernel's, write package.module:name or file.py:name."
        )
    chosen = [files[address]] if address else files.values()
    rows = [row for file in chosen for row in Database(file).store.scan()]
    return Database(MemoryStore("the bundle", rows))


def _built_in_bundles() -> dict[str, "Traversable"]:
    """Finds the files by kernel name, without importing the kernels, which would import torch."""
    from importlib import resources

    folder = resources.files("veritune") / "kernels" / "bundle"
    files = folder.iterdir() if folder.is_dir() else ()
    return {file.name.removesuffix(".json"): file for file in files if file.name.endswith(".json")}
