"""Finding the kernel that a command line names."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.records import Miss
from veritune.storage.wording import listing, suggestion
from veritune.tuner.cli.arguments import refuse_url
from veritune.tuner.lookup.cures import is_built_in
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.refusals import expect_kernel
from veritune.tuner.platform.triton_jit import autotuner_in
from veritune.tuner.workers.messages import one_line


def load_kernel(address: str, *, to_look_up: bool = False) -> Kernel:
    """By a built-in name, `package.module:name` or `file.py:name`. An autotuned one only `to_look_up`."""
    refuse_url(address, "a kernel")
    where, is_own, name = address.rpartition(":")
    if not is_own and name.endswith(".py"):
        where, name = name, ""
    module = _import(where or "veritune.kernels")
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    found = kernels.get(name) or next((kernel for kernel in kernels.values() if kernel.name == name), None)
    if found is not None:
        return found
    if not where:
        hint = suggestion(name, kernels) or " For your own, write package.module:name or file.py:name."
        raise InputError(f'There is no built-in kernel "{name}". They are {listing(sorted(kernels))}.{hint}')
    if not name:
        raise InputError(f"Name a kernel of {where}, as in {where}:{next(iter(kernels), 'name')}.")
    if to_look_up and (tuner := autotuner_in(getattr(module, name, None))) is not None:
        from veritune.tuner.autotune.declaring import unpruned_kernel

        return unpruned_kernel(tuner)
    if hasattr(module, name):
        return expect_kernel(getattr(module, name), address)
    raise InputError(f'{where} has no kernel "{name}". Its kernels are {listing(sorted(kernels))}.')


def built_in_kernels() -> dict[str, Kernel]:
    return {
        each.name: each for each in vars(_import("veritune.kernels")).values() if isinstance(each, Kernel)
    }


def kernel_of_miss(miss: Miss, named: Kernel | None) -> Kernel | None:
    """The kernel that the user named, else a built-in one. A database never decides what is imported."""
    return named or (built_in_kernels().get(miss.scope.kernel) if is_built_in(miss) else None)


def _import(where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _import_file(Path(where).expanduser().resolve())
        if not where.startswith("veritune.") and os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        return importlib.import_module(where)
    except VerituneError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} cannot be imported: {one_line(error)}{_place(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists():  # Under its package's name, so that relative imports work.
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    name = ".".join(parts)
    top = root / parts[0] / "__init__.py" if root != path.parent else path
    if "." not in path.stem and _is_free_for(parts[0], top):
        return importlib.import_module(name)
    # The name is taken, as by a file called select.py, or is no module's name.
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
    """Whether no other file has this module's name. An earlier kernel of a job may have imported this one."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name not in sys.modules or (file is not None and Path(file).resolve() == path.resolve())


def _place(error: BaseException) -> str:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    is_telling = frame and not isinstance(error, ImportError | SyntaxError)
    return f" ({frame.tb_frame.f_code.co_filename}, line {frame.tb_lineno})" if frame and is_telling else ""
