"""Config keys that nothing reads. On a GPU Triton refuses them, but its interpreter drops them unsaid."""

import logging
from collections.abc import Iterable, Iterator

from veritune.storage.wording import suggestion
from veritune.tuner.jobs.workloads import Declined, Workload
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import references

log = logging.getLogger("veritune")

_LAUNCH_OPTIONS = {
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack"),  # AMD's
}


def warn_of_misspelt_keys(kernel: Kernel, workloads: Iterable[Workload | Declined]) -> None:
    """Only keys that are close to a name in the code: any other may be read in a way that cannot be seen."""
    if not kernel.code.builds_binaries:
        return
    codes = [code for function in kernel.code.functions for code in references.codes(function.__code__)]
    parameters = {name for code in codes for name in code.co_varnames[: code.co_argcount]} | _LAUNCH_OPTIONS
    names = {name for code in codes for name in (*code.co_names, *code.co_varnames)}
    names |= {text for code in codes for text in _strings(code.co_consts)}
    grids = (grid for each in workloads if isinstance(each, Workload) for grid in each.space.grids)
    for key in dict.fromkeys(key for grid in grids for key in grid):
        if key not in parameters | names and (hint := suggestion(key, parameters)):
            log.warning('%s\'s space has "%s", which its code never names.%s', kernel.name, key, hint)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant
