"""The commands that messages suggest: to get a stale or imported entry served, or a miss tuned.

`veritune list` uses this module, so it must not import torch.
"""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from veritune.storage import resolve

if TYPE_CHECKING:
    from veritune.storage.records import Entry, Miss
    from veritune.tuner.declare.declaration import Declaration

RUN_AND_TUNE = "`veritune run --tune -- COMMAND`"
# Only such an address goes into a command: it comes from a database, and will be pasted into a shell.
_ADDRESS = re.compile(r"\w[\w .-]*:\w+|\w+")


def for_entries(
    shown: Sequence[tuple["Entry", str | None]], db: str | None, bundled: bool = False
) -> list[str]:
    """One command for each kernel that has imported entries, or stale ones that were not tuned again.

    `shown` pairs each entry with the reason that it is stale, or None. `db` is what was given as --db.
    """
    options = " --bundled" * bundled + (f" --db {shlex.quote(db)}" if db else "")
    has_successor = resolve.retuned_in(entry for entry, stale in shown if not stale)
    waiting = (e for e, stale in shown if e.scope.is_imported or (stale and not has_successor(e)))
    return list(dict.fromkeys(for_entry(entry, options) for entry in waiting))


def for_entry(entry: "Entry", options: str = "") -> str:
    """The command that checks a stale or imported entry, so that it is served."""
    origin = entry.origin
    if origin.is_autotuned:
        options = options.removeprefix(" --bundled")  # `run --tune` covers the bundle without it.
        return f"veritune run --tune{options} -- COMMAND, with a command that launches {entry.kernel}"
    address = entry.kernel if origin.package == "veritune" else f"{origin.declared_in}:{entry.kernel}"
    is_known = origin.declared_in is not None and _ADDRESS.fullmatch(address)
    return f"veritune verify {shlex.quote(address) if is_known else 'KERNEL'}{options}"


def is_built_in(miss: "Miss") -> bool:
    """Whether a miss is of one of veritune's own kernels."""
    return (miss.address or "").startswith("veritune.kernels.")


def is_autotuned(miss: "Miss") -> bool:
    """Whether a miss is of an autotuned kernel, whose calls have a `Launch` as their grid."""
    grid = (miss.call or {}).get("grid")
    return isinstance(grid, dict) and grid.get("name") == "Launch"


def for_miss(miss: "Miss") -> str:
    """The command that tunes a recorded miss."""
    if is_autotuned(miss):
        return f"veritune run --tune -- COMMAND, with a command that launches {miss.scope.kernel}"
    address = miss.scope.kernel if is_built_in(miss) else miss.address or ""
    is_plain = address and address.isprintable() and not address.startswith("-")  # It is no option.
    return f"veritune tune {shlex.quote(address) if is_plain else 'FILE.py:NAME'} --misses"


def to_renew(declaration: "Declaration", *, bundled: bool = False) -> str:
    """The command, in backticks, that carries a kernel's stale entries over to its present scope."""
    if declaration.is_autotuned:
        return RUN_AND_TUNE
    if declaration.inputs is None:
        return f"`vt.verify({declaration.name}, calls=[these_arguments]{', bundled=True' * bundled})`"
    return f"`veritune verify {_name(declaration)}{' --bundled' * bundled}`"


def to_tune(declaration: "Declaration") -> str:
    """A sentence that says how to tune a call that has missed."""
    if declaration.is_autotuned:
        return f"To tune it, use {RUN_AND_TUNE} or vt.tuning()."
    if declaration.address is None:
        return "To tune it, give vt.tune these arguments."
    return f"To tune it, give vt.tune these arguments, or run `veritune tune {_name(declaration)} --misses`."


def _name(declaration: "Declaration") -> str:
    """What to call the kernel on a command line."""
    address = declaration.address or "KERNEL"
    return declaration.name if address.startswith("veritune.kernels.") else shlex.quote(address)
