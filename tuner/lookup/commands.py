"""The commands that a miss names as its way out."""

import shlex

from veritune.tuner.declare.declaration import Declaration

RUN_AND_TUNE = "`veritune run --tune -- COMMAND`"


def to_renew(declaration: Declaration, *, bundled: bool = False) -> str:
    """What carries stale entries over."""
    if declaration.is_autotuned:
        return RUN_AND_TUNE
    return f"`veritune verify {_name(declaration)}{' --bundled' * bundled}`"


def to_tune(declaration: Declaration) -> str:
    """A sentence on how to get a call that missed tuned."""
    if declaration.is_autotuned:
        return f"To tune it, use {RUN_AND_TUNE} or vt.tuning()."
    if declaration.address is None:
        return "To tune it, give vt.tune these arguments."
    return f"To tune it, give vt.tune these arguments, or run `veritune tune {_name(declaration)} --misses`."


def _name(declaration: Declaration) -> str:
    address = declaration.address or "KERNEL"
    return declaration.name if address.startswith("veritune.kernels.") else shlex.quote(address)
