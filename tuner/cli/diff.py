"""The command that compares two databases."""

from typing import TYPE_CHECKING

import typer

from veritune.storage import ranges
from veritune.storage.values import words
from veritune.tuner.cli.arguments import Json
from veritune.tuner.cli.output import (
    device_and_compiler,
    dtypes_and_flags,
    microseconds,
    print_json,
    print_table,
    say,
)
from veritune.tuner.cli.selecting import Device, Kernel, Side, chosen

if TYPE_CHECKING:
    from veritune.storage.records import Entry, Revocation


def diff(a: Side, b: Side, kernel: Kernel = None, device: Device = None, as_json: Json = False) -> None:
    """Show where two databases have different winners or revocations. Exit status 1 if they do."""
    from veritune.storage.database import Database
    from veritune.storage.stores.urls import existing_store

    differences = Database(existing_store(a)).diff(b, **chosen(kernel, device))
    if as_json:
        print_json([difference.to_json() for difference in differences])
    elif differences:
        rows = []
        dtypes = dtypes_and_flags([difference.record.scope for difference in differences])
        for difference, dtype in zip(differences, dtypes, strict=True):
            record, scope = difference.record, difference.record.scope
            where = ranges.describe(record.bucket) if record.kind == "entry" else words(record.shape)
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
