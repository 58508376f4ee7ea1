"""The command that checks stored entries on this machine."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.tuner.cli.arguments import Db, Json, parse_sizes
from veritune.tuner.cli.jobs import Device, Timeout
from veritune.tuner.cli.output import gain, microseconds, plain, print_json, print_table, stdout_to_stderr
from veritune.tuner.lookup.cures import cures

if TYPE_CHECKING:
    from veritune.tuner.jobs.results import Verification


def verify(
    address: Annotated[
        str | None,
        typer.Argument(
            metavar="KERNEL", help="A built-in name, package.module:name or file.py:name.", show_default=False
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Argument(help="name=value words, for sizes that an entry lacks.", show_default=False),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Write nothing. Exit status 1 unless every entry is current and right."),
    ] = False,
    bundled: Annotated[
        bool, typer.Option("--bundled", help="Check the entries that ship with the kernel, not your own.")
    ] = False,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Where --db is an exported file, add the outcome to that file.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(help="For imported entries that name none. [default: float32]")
    ] = None,
    device: Device = None,
    timeout: Timeout = None,
    seed: Annotated[int, typer.Option(help="For the inputs.")] = 0,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Check a kernel's entries here: adopt the stale and the imported, and revoke the wrong."""
    from veritune.tuner.workers.spawner import prestart

    if address is None:
        raise InputError(f"Name the kernel to verify.{_waiting(db)}")
    prestart()
    from veritune.storage.database import Database
    from veritune.storage.stores.json_file import JsonStore
    from veritune.storage.stores.memory import Rehearsal
    from veritune.tuner.cli.progress import progress_line
    from veritune.tuner.jobs import api

    (given, *others), dtype, database = parse_sizes(sizes), dtype and dtype_name(dtype), Database(db)
    if others:
        raise InputError("verify takes one value for each size.")
    database.store.read([])  # Before the seconds that importing torch takes.
    file = database.store if isinstance(database.store, JsonStore) and not check else None
    if file is not None:
        if not rewrite:
            raise InputError(
                f"{file.name} is an exported file, which is read-only. Add --rewrite, or --check."
            )
        file.prove_writable()
        database = Database(Rehearsal(file))
    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.cli.loading import load_kernel

        found = api.verify(
            load_kernel(address), check=check, sizes=given, dtype=dtype, device=device, db=database,
            bundled=bundled, timeout=timeout, seed=seed, progress=progress,
        )  # fmt: skip
    if file is not None:
        Database(file).import_(database)
    if as_json:
        print_json([verification.to_json() for verification in found])
    elif found:
        _print(found)
    raise typer.Exit(int(not found or not all(verification.passed for verification in found)))


def _waiting(db: str | None) -> str:
    from veritune.storage.database import Database
    from veritune.tuner.lookup.staleness import Staleness

    staleness = Staleness(entries := Database(db).entries())
    commands = cures([(entry, staleness.reason(entry)) for entry in entries], db)
    return f" For the stale and imported entries here, run: {'; '.join(commands)}" if commands else ""


def _print(found: Sequence["Verification"]) -> None:
    from veritune.tuner.jobs.results import REPRODUCE

    rows = [
        [
            *(words(each.shape), (each.stored or each.entry).dtype or "-", words(each.config), each.status),
            *(microseconds(each.time_us), gain(each.default_us, each.time_us)),
        ]
        for each in found
    ]
    print_table(["shape", "dtype", "config", "status", "time", "vs default"], rows)
    for reason in dict.fromkeys(each.reason for each in found if each.reason):
        concerned = [words(each.shape) or "no sizes" for each in found if each.reason == reason]
        lead = "" if len(concerned) == len(found) > 1 else f"{'; '.join(concerned)}: "
        print(plain(lead + reason.replace(REPRODUCE, "\n    ")))
    counts = Counter(each.status for each in found)
    advice = " Run verify without --check to mend that." if counts["stale"] or counts["wrong"] else ""
    advice += " Tune the shapes that were rejected." if counts["revoked"] or counts["failed"] else ""
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + f".{advice}")
