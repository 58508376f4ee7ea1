"""The commands that get stale and imported entries served."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from veritune.storage.records import Entry

# A database is another machine's text, and someone will paste it into a shell.
_ADDRESS = re.compile(r"\w[\w .-]*:\w+|\w+")


def cures(shown: Sequence[tuple["Entry", str | None]], db: str | None, bundled: bool = False) -> list[str]:
    """A command for each kernel that needs one.

    `shown` has each entry with why it is stale, if it is. `db` is what was given as --db.
    """
    options = " --bundled" * bundled + (f" --db {shlex.quote(db)}" if db else "")
    current = defaultdict(list)
    for entry in (entry for entry, stale in shown if not stale):
        current[_place(entry)].append(entry.origin)

    def has_successor(entry: "Entry") -> bool:
        return any(map(entry.origin.is_same_project, current[_place(entry)]))

    waiting = (e for e, stale in shown if e.scope.is_imported or (stale and not has_successor(e)))
    return list(dict.fromkeys(_cure(entry, options) for entry in waiting))


def _place(entry: "Entry") -> str:
    return str((entry.kernel, entry.device, entry.dtype, entry.scope.arguments, entry.bucket))


def _cure(entry: "Entry", options: str) -> str:
    origin = entry.origin
    if origin.is_autotuned:
        options = options.removeprefix(" --bundled")  # It renews a bundle's entries too.
        return f"veritune run --tune{options} -- COMMAND, with a command that launches {entry.kernel}"
    address = entry.kernel if origin.package == "veritune" else f"{origin.declared_in}:{entry.kernel}"
    is_known = origin.declared_in is not None and _ADDRESS.fullmatch(address)
    return f"veritune verify {shlex.quote(address) if is_known else 'KERNEL'}{options}"
