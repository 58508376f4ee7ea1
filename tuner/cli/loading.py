"""Imports the kernel that a command line names. This module imports torch only when it is asked for one."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.records import Miss
from veritune.storage.wording import listing, suggestion
from veritune.tuner.cli.arguments import refuse_url
from veritune.tuner.lookup.hints import is_built_in

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec
    from veritune.tuner.jobs.plan import Task
    from veritune.tuner.lookup.kernel import Kernel


def load_kernel(address: str, *, to_look_up: bool = False) -> "Kernel":
    """Imports a kernel by its built-in name, `package.module:name` or `file.py:name`.

    An autotuned kernel with no `inputs` needs its program, so it is accepted only `to_look_up` entries.
    """
    from veritune.tuner.compilers import recognise
    from veritune.tuner.lookup.kernel import expect_kernel

    refuse_url(address, "a kernel")
    where, is_own, name = address.rpartition(":")
    if not is_own and name.endswith(".py"):
        where, name = name, ""
    module = import_module(where or "veritune.kernels")
    value = getattr(module, name, None)
    if to_look_up and (recognised := recognise(value)) and recognised.is_autotuned:
        from veritune.tuner.autotune.kernel import unpruned_kernel

        return unpruned_kernel(value)
    kernels = kernels_in(module)
    found = kernels.get(name) or next((kernel for kernel in kernels.values() if kernel.name == name), None)
    if found is not None:
        return found
    if not where:
        hint = suggestion(name, kernels) or " For your own, write package.module:name or file.py:name."
        raise InputError(f'There is no built-in kernel "{name}". They are {listing(sorted(kernels))}.{hint}')
    if not name:
        raise InputError(f"Name a kernel of {where}, as in {where}:{next(iter(kernels), 'name')}.")
    if not hasattr(module, name):
        raise InputError(f'{where} has no kernel "{name}". Its kernels are {listing(sorted(kernels))}.')
    return expect_kernel(value, address)


def planned(request: "JobSpec", job: str | None) -> list["Task"]:
    """Imports a request's kernels and lists their workloads."""
    from veritune.tuner.jobs.plan import plan

    _search_beside(job)
    return plan(request, load_kernel)


def addressed_kernels(addresses: Sequence[str], job: str | None) -> dict[str, "Kernel"]:
    """Imports the kernels that `planned` does, in another process. Returns them by address."""
    _search_beside(job)
    return {address: load_kernel(address) for address in dict.fromkeys(addresses)}


def _search_beside(job: str | None) -> None:
    """A job file may name modules in its own folder."""
    if job is not None:
        sys.path.append(str(Path(job).parent.resolve()))


def kernels_in(module: ModuleType) -> dict[str, "Kernel"]:
    """Returns a module's kernels, by the names of the variables that hold them."""
    from veritune.tuner.jobs.own_jobs import as_kernel
    from veritune.tuner.lookup.kernel import Kernel

    values = {name: as_kernel(value) for name, value in vars(module).items()}
    return {name: value for name, value in values.items() if isinstance(value, Kernel)}


def built_in_kernels() -> dict[str, "Kernel"]:
    return {kernel.name: kernel for kernel in kernels_in(import_module("veritune.kernels")).values()}


def kernel_of_miss(miss: Miss, named: "Kernel | None") -> "Kernel | None":
    """Returns the kernel that the user named, else a built-in one.

    A miss's own address is never imported: anyone who can write to the database could have chosen it.
    """
    return named or (built_in_kernels().get(miss.scope.kernel) if is_built_in(miss) else None)


def import_module(where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _import_file(Path(where).expanduser().resolve())
        if not where.startswith("veritune.") and os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        return importlib.import_module(where)
    except VerituneError:
        raise
    except (Exception, SystemExit) as error:
        from veritune.tuner.compilers import one_line

        raise InputError(f"{where} cannot be imported: {one_line(error)}{_raised_at(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists():  # Import it within its package, so that relative imports work.
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    name = ".".join(parts)
    top = root / parts[0] / "__init__.py" if root != path.parent else path
    if "." not in path.stem and _is_free_for(parts[0], top):
        return importlib.import_module(name)
    # The file's name is taken (select.py) or is not a valid module name (v1.2.py), so it gets an alias.
    alias = f"_file_{name.replace('.', '_')}"
    while not _is_free_for(alias, path):
        alias += "_"
    if alias in sys.modules:
        return sys.modules[alias]
    spec = importlib.util.spec_from_file_location(alias, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_free_for(name: str, path: Path) -> bool:
    """Says whether a module name is unused, or is this file's, as after an earlier kernel of the job."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name not in sys.modules or (file is not None and Path(file).resolve() == path.resolve())


def _raised_at(error: BaseException) -> str:
    """Names the file and the line that raised an error, unless its own message says enough."""
    if isinstance(error, ImportError | SyntaxError):
        return ""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return f" ({frame.f_code.co_filename}, line {line})"
