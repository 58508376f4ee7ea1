"""The commands that read a database. They import neither torch nor any kernel."""

import atexit
import gc
from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage import ranges
from veritune.storage.errors import InputError
from veritune.storage.values import Shape, words
from veritune.storage.wording import listing, refuse_unknown_sizes, suggestion
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_sizes, refuse_url
from veritune.tuner.cli.output import gain, microseconds, plain, print_json, print_table, say

if TYPE_CHECKING:
    from veritune.storage.database import Database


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
    from veritune.storage.database import Database

    atexit.register(gc.freeze)  # Collecting every module on the way out would take a fifth of the time.
    refuse_url(name, "a kernel")
    database = Database(db)
    if ":" in name and not database.indexes(name):
        name = name.rpartition(":")[2]  # As `tune` names a kernel.
    given, *others = parse_sizes(sizes)
    if others:
        raise InputError("get takes one value for each size.")
    shape = _completed(given, name, database)
    entry = database.best(name, shape, dtype, device)
    if as_json:
        print_json(entry and entry.to_json())
    if entry is None:
        known = {index.scope.kernel for index in database.indexes()}
        hint = "" if name in known else suggestion(name, known)
        asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
        say(f"{name} has no entry for {asked or 'no sizes'} in {database.store.name}.{hint}")
        raise typer.Exit(1)
    if not as_json:
        print(plain(words(entry.config)))
        where = f"{ranges.describe(entry.bucket)}, {entry.dtype}, {entry.device}"
        say(
            f"{microseconds(entry.time_us)} at {words(entry.shape)}; checked by {entry.evidence} for {where}."
        )


def _completed(shape: Shape, name: str, database: "Database") -> Shape:
    """Refuses sizes that the stored entries lack. One that is left out is taken from them, if it is a word
    on which they all agree, such as op=sum."""
    known = [list(index.grain) for index in database.indexes(name)]
    if not known or any(set(sizes) == set(shape) for sizes in known):
        return shape
    sizes = max(known, key=lambda sizes: len(set(sizes) & set(shape)))
    refuse_unknown_sizes(name, shape, sizes)
    entries, completed = database.entries(name), dict(shape)
    for size in (size for size in sizes if size not in shape):
        values = {entry.shape.get(size) for entry in entries}
        if len(values) != 1 or not isinstance(value := values.pop(), str):
            raise InputError(f"{name} needs a value for {size}. Its sizes are {listing(sizes)}.")
        completed[size] = value
    return completed


def list_entries(
    name: Annotated[str | None, typer.Argument(help="Only this kernel's.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the winning entries."""
    from veritune.storage.database import Database

    refuse_url(name, "a kernel")
    database = Database(db)
    entries = database.entries(name)
    if as_json:
        print_json([entry.to_json() for entry in entries])
    elif not entries:
        say(f"There are no entries{f' for {name}' if name else ''} in {database.store.name}.")
    else:
        rows = [
            [
                *(entry.kernel, f"{entry.device}, {entry.scope.compiler}", str(entry.dtype)),
                *(ranges.describe(entry.bucket), words(entry.config), microseconds(entry.time_us)),
                *(gain(entry.default_us, entry.time_us), entry.evidence),
            ]
            for entry in entries
        ]
        print_table(["kernel", "device", "dtype", "bucket", "config", "time", "vs default", "evidence"], rows)
