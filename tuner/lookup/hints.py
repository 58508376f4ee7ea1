"""The commands that messages suggest: to get a stale or imported entry served, or a miss tuned.

`veritune list` uses this module, so it must not import torch.
"""

import contextlib
import inspect
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from veritune.storage import resolve
from veritune.tuner.lookup.staleness import declaring_file

if TYPE_CHECKING:
    from veritune.storage.records import Entry, Miss
    from veritune.tuner.declare.declaration import Declaration

RUN_AND_TUNE = "`veritune run --tune -- COMMAND`"
# A module's name, or a script's. It comes from a database, and will be pasted into a shell.
_MODULE = re.compile(r"\w[\w .-]*")


def address_of(declaration: "Declaration") -> str | None:
    """What a command that is run in the present folder calls a kernel. None if no variable holds it."""
    module = sys.modules.get(getattr(declaration.function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__.startswith("veritune."):
        return declaration.address
    variables = list(vars(module).items())
    holders = (
        n for n, value in variables if inspect.getattr_static(value, "declaration", None) is declaration
    )
    name = next(holders, None) or (declaration.address or "").rpartition(":")[2]
    return f"{_module_or_path(module.__name__, Path(file))}:{name}" if name else None


def _module_or_path(module: str, file: Path) -> str:
    """A module's name if a command that is run in the present folder can import that, and else its path."""
    if "-packages" in str(file) and file.with_suffix("").name in (module.rpartition(".")[2], "__init__"):
        return module
    with contextlib.suppress(OSError, ValueError):  # The folder is gone, or the file is not in it.
        file = file.absolute().relative_to(Path.cwd())
    is_importable = ".".join(file.with_suffix("").parts).removesuffix(".__init__") == module
    return module if is_importable else str(file)


def for_entries(
    shown: Sequence[tuple["Entry", str | None]], db: str | None, bundled: bool = False
) -> list[str]:
    """One command for each kernel that has imported entries, or stale ones that were not tuned again.

    `shown` pairs each entry with the reason that it is stale, or None. `db` is what was given as --db.
    """
    options = " --bundled" * bundled + (f" --db {shlex.quote(db)}" if db else "")
    has_successor = resolve.retuned_in(entry for entry, stale in shown if not stale)
    waiting = (e for e, stale in shown if e.scope.is_imported or (stale and not has_successor(e)))
    return list(dict.fromkeys(for_entry(alike[0], options) for alike in by_command(waiting)))


def by_command(entries: Iterable["Entry"]) -> Iterable[list["Entry"]]:
    """Groups entries that need the same command, because `for_entry` reads a file."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kernel, entry.scope.code, entry.origin.declared_in].append(entry)
    return groups.values()


def for_entry(entry: "Entry", options: str = "") -> str:
    """The command that checks a stale or imported entry, so that it is served."""
    origin = entry.origin
    if origin.is_autotuned:
        options = options.removeprefix(" --bundled")  # `run --tune` covers the bundle without it.
        return _run_and_tune(entry.kernel, options)
    if origin.package == "veritune":
        return f"veritune verify {_quoted(entry.kernel, 'KERNEL')}{options}"
    module = origin.declared_in or ""
    address = getattr(origin, "address", f"{module}:{entry.kernel}" if _MODULE.fullmatch(module) else "")
    if address is None:
        return f"vt.verify({entry.kernel}, calls=[its_arguments]), in Python"
    # An early entry has no address, and a later one's is for the folder in which its job ran.
    if address and (file := declaring_file(entry)):
        address = f"{_module_or_path(module, file)}:{str(address).rpartition(':')[2]}"
    return f"veritune verify {_quoted(str(address), 'KERNEL')}{options}"


def is_built_in(miss: "Miss") -> bool:
    """Whether a miss is of one of veritune's own kernels."""
    return (miss.address or "").startswith("veritune.kernels.")


def is_autotuned(miss: "Miss") -> bool:
    """Whether a miss is of an autotuned kernel, whose calls have a `Launch` as their grid."""
    grid = (miss.call or {}).get("grid")
    return isinstance(grid, dict) and grid.get("name") == "Launch"


def for_miss(miss: "Miss", options: str = "") -> str:
    """The command that tunes a recorded miss."""
    if is_autotuned(miss):
        return _run_and_tune(miss.scope.kernel, options)
    address = miss.scope.kernel if is_built_in(miss) else miss.address or ""
    return f"veritune tune {_quoted(address, 'FILE.py:NAME')} --misses{options}"


def _run_and_tune(kernel: str, options: str) -> str:
    return f"veritune run --tune{options} -- COMMAND, with a command that launches {kernel}"


def _quoted(address: str, placeholder: str) -> str:
    """An address from a database, as one word of a command. It must not be an option."""
    is_plain = address and address.isprintable() and not address.startswith("-")
    return shlex.quote(address) if is_plain else placeholder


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
    if address_of(declaration) is None:
        return "To tune it, give vt.tune these arguments."
    return f"To tune it, give vt.tune these arguments, or run `veritune tune {_name(declaration)} --misses`."


def _name(declaration: "Declaration") -> str:
    """What to call the kernel on a command line."""
    address = address_of(declaration) or "KERNEL"
    return declaration.name if address.startswith("veritune.kernels.") else shlex.quote(address)
