"""The kernels that a worker may run. These functions are called in the process that tunes."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from veritune.storage.errors import InputError

if TYPE_CHECKING:
    from veritune.tuner.lookup.kernel import Kernel

log = logging.getLogger("veritune")


def allowed_kernels(allow: Sequence[str]) -> dict[str, "Kernel"]:
    """By name: the built-in ones, and those of each module, file, or `module:name`."""
    from veritune.tuner.cli.loading import _import, built_in_kernels, load_kernel
    from veritune.tuner.lookup.kernel import Kernel

    built_in = built_in_kernels()
    found: dict[str, tuple[Kernel, str]] = {}
    for where in allow:
        if where in built_in or (":" in where and not where.endswith(".py")):
            kernels = [load_kernel(where)]
        elif not (kernels := [each for each in vars(_import(where)).values() if isinstance(each, Kernel)]):
            raise InputError(f"--allow {where} has no kernel. Declare one with @vt.tunable.")
        for kernel in (kernel for kernel in kernels if built_in.get(kernel.name) is not kernel):
            other, there = found.setdefault(kernel.name, (kernel, where))
            if other is not kernel:
                raise InputError(
                    f'Two allowed kernels are named "{kernel.name}", in {there} and in {where}. A job could '
                    "mean either: allow one, or give one another name=."
                )
    for name in sorted(found.keys() & built_in.keys()):
        log.warning("%s of %s takes the place of the built-in kernel.", name, found[name][1])
    return built_in | {name: kernel for name, (kernel, _) in found.items()}


def addressed_kernels(addresses: Sequence[str], job: str | None) -> dict[str, "Kernel"]:
    """By address, as `requests.planned` finds them."""
    from veritune.tuner.cli.loading import load_kernel

    if job is not None:
        sys.path.append(str(Path(job).parent.resolve()))
    return {address: load_kernel(address) for address in dict.fromkeys(addresses)}
