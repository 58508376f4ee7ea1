"""The command that compares two databases."""

from typing import TYPE_CHECKING

import typer

from veritune.storage.errors import InputError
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
