"""The commands that get stale and imported entries served, and missed shapes tuned."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from veritune.storage import resolve

if TYPE_CHECKING:
    from veritune.storage.records import Entry, Miss
    from veritune.tuner.declare.declaration import Declaration

RUN_AND_TUNE = "`veritune run --tune -- COMMAND`"
# A database is another machine's text, and someone will paste it into a shell.
_ADDRESS = re.compile(r"\w[\w .-]*:\w+|\w+")


def for_entries(
    shown: Sequence[tuple["Entry", str | None]], db: str | None, bundled: bool = False
) -> list[str]:
    """A command for each kernel that needs one.

    `shown` has each entry with why it is stale, if it is. `db` is what was given as --db.
    """
    options = " --bundled" * bundled + (f" --db {shlex.quote(db)}" if db else "")
    has_successor = resolve.retuned_in(entry for entry, stale in shown if not stale)
    waiting = (e for e, stale in shown if e.scope.is_imported or (stale and not has_successor(e)))
    return list(dict.fromkeys(for_entry(entry, options) for entry in waiting))


def for_entry(entry: "Entry", options: str = "") -> str:
    origin = entry.origin
    if origin.is_autotuned:
        options = options.removeprefix(" --bundled")  # It renews a bundle's entries too.
        return f"veritune run --tune{options} -- COMMAND, with a command that launches {entry.kernel}"
    address = entry.kernel if origin.package == "veritune" else f"{origin.declared_in}:{entry.kernel}"
    is_known = origin.declared_in is not None and _ADDRESS.fullmatch(address)
    return f"veritune verify {shlex.quote(address) if is_known else 'KERNEL'}{options}"


def is_built_in(miss: "Miss") -> bool:
    return (miss.address or "").startswith("veritune.kernels.")


def is_autotuned(miss: "Miss") -> bool:
    grid = (miss.call or {}).get("grid")
    return isinstance(grid, dict) and grid.get("name") == "Launch"


def for_miss(miss: "Miss") -> str:
    if is_autotuned(miss):
        return f"veritune run --tune -- COMMAND, with a command that launches {miss.scope.kernel}"
    address = miss.scope.kernel if is_built_in(miss) else miss.address or ""
    is_plain = address and address.isprintable() and not address.startswith("-")  # Never an option.
    return f"veritune tune {shlex.quote(address) if is_plain else 'FILE.py:NAME'} --misses"


def to_renew(declaration: "Declaration", *, bundled: bool = False) -> str:
    """What carries stale entries over."""
    if declaration.is_autotuned:
        return RUN_AND_TUNE
    if declaration.inputs is None:
        return f"`vt.verify({declaration.name}, calls=[these_arguments]{', bundled=True' * bundled})`"
    return f"`veritune verify {_name(declaration)}{' --bundled' * bundled}`"


def to_tune(declaration: "Declaration") -> str:
    """A sentence on how to get a call that missed tuned."""
    if declaration.is_autotuned:
        return f"To tune it, use {RUN_AND_TUNE} or vt.tuning()."
    if declaration.address is None:
        return "To tune it, give vt.tune these arguments."
    return f"To tune it, give vt.tune these arguments, or run `veritune tune {_name(declaration)} --misses`."


def _name(declaration: "Declaration") -> str:
    address = declaration.address or "KERNEL"
    return declaration.name if address.startswith("veritune.kernels.") else shlex.quote(address)
