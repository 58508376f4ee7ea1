"""torch's C++ and CUDA extensions as a `Compiler`: `load_inline`, and `load`.

torch builds in one folder for each name, under a lock file that outlives a killed process. So what a kernel
builds is built here in a temporary folder, and only the library is kept, under a digest of all that made it.
"""

import contextlib
import functools
import importlib
import inspect
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

from veritune.storage import settings
from veritune.storage.compilers import installed
from veritune.storage.values import digest
from veritune.tuner.compilers import headers, toolkit
from veritune.tuner.compilers.intercepting import Intercepting, StandIn
from veritune.tuner.compilers.protocol import Binary, Compiler, Recognised, TraceEnded
from veritune.tuner.failures import Cause

_TORCH = "torch.utils.cpp_extension"
_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths")
_CUDA = re.compile(r"__global__|<<<|^cuda_sources$|\.cu$")


@dataclass(frozen=True)
class _Extension:
    """All that a build needs. `load_inline` wrote the `texts`, and the `files` are the author's own."""

    name: str
    key: str
    texts: dict[str, str]
    files: list[str]
    flags: dict[str, list[str]]
    with_cuda: bool

    @property
    def library(self) -> Path:
        return _cache_folder() / self.key / f"{self.name}.so"


class Extensions(Intercepting):
    """Kernels that call a function of an extension. One with no CUDA in it runs on any device."""

    name, title, builds_binaries = "load_inline", "C++", False
    entry_points = (f"{_TORCH}.load_inline", f"{_TORCH}.load")
    compiles_for_cpu = True
    extra_compile_s = 300.0  # torch's headers alone take up to a minute on an idle core.

    def __init__(self) -> None:
        super().__init__()
        self._loaded: dict[str, Any] = {}  # By key.

    def recognise(self, value: Any) -> Recognised | None:
        if (library := self._library_of(value)) is None:
            return None
        return Recognised(self, _sources_of(library), (value.__name__,) * callable(value))

    def tools(self, strings: Collection[str]) -> list[Compiler]:
        return [toolkit.NVCC] if any(map(_CUDA.search, strings)) else []

    def version(self, *, on_cpu: bool) -> str:
        return str(installed("torch"))

    def prepare_child(self) -> None:
        importlib.import_module(_TORCH)

    def reduce(
        self, value: Any, signature_globals: Mapping[str, Any], *, same_binaries: bool
    ) -> tuple[Any, ...] | None:
        return _reopen, (self._library_of(value), value.__name__ if callable(value) else None)

    def build(self, function: Any, recipe: _Extension) -> str:
        with tempfile.TemporaryDirectory(prefix=f"{recipe.key}.{os.getpid()}.") as folder:
            for name, text in recipe.texts.items():
                Path(folder, name).write_text(text)
            importlib.import_module(_TORCH)._write_ninja_file_and_build_library(
                name=recipe.name,
                sources=[*(os.path.join(folder, name) for name in recipe.texts), *recipe.files],
                build_directory=folder,
                with_cuda=recipe.with_cuda,
                **{name: list(flags) for name, flags in recipe.flags.items()},
                extra_sycl_cflags=[],
                with_sycl=False,
                verbose=False,
            )
            staged = recipe.library.parent.with_suffix(f".{os.getpid()}")
            shutil.copy(Path(folder, recipe.library.name), staged)
        recipe.library.parent.mkdir(exist_ok=True)
        staged.replace(recipe.library)
        return recipe.key

    def clean_up(self, key: str, pid: int) -> None:
        import psutil

        (_cache_folder() / f"{key}.{pid}").unlink(missing_ok=True)
        # Ninja starts each compiler in a process group of its own, so they outlive the build's process.
        for process in psutil.process_iter(["cwd"]):
            if os.path.basename(process.info["cwd"] or "").startswith(f"{key}.{pid}."):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def diagnose(self, error: BaseException) -> Cause | None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_code.co_name == "_run_ninja_build" for frame in frames):
            return Cause.COMPILE_ERROR
        # torch reports a launch that failed at its own next launch, so only a job can tell whose it was.
        is_refused = getattr(error, "error_code", None) in toolkit.REFUSED_LAUNCHES
        return Cause.DOES_NOT_FIT if is_refused and self._is_wrapped and settings.is_child() else None

    def summarise(self, error: BaseException) -> tuple[BaseException, str] | None:
        if (cause := self.diagnose(error)) is Cause.DOES_NOT_FIT:
            return error, f"{toolkit.TOO_MUCH} ({str(error).splitlines()[0]})"
        return (error, toolkit.first_error(str(error)) or str(error)) if cause else None

    def _wrap(self) -> None:
        torchs: Any = importlib.import_module(_TORCH)
        original, write = torchs._jit_compile, torchs._maybe_write
        signature = inspect.signature(original)

        def maybe_write(filename: str, text: str) -> None:
            # Another process may write another config's source to the same file, before it is read.
            vars(self._thread).setdefault("written", {})[filename] = text
            write(filename, text)

        def jit_compile(*args: Any, **kwargs: Any) -> Any:
            given, written = signature.bind(*args, **kwargs).arguments, vars(self._thread).pop("written", {})
            is_module = given["is_python_module"]
            is_foreign = torchs.IS_HIP_EXTENSION or given["is_standalone"] or given["with_sycl"]
            # A second copy of a library would register its ops again.
            is_registered = not is_module and given["name"] in torchs.JIT_EXTENSION_VERSIONER.entries
            if is_foreign or is_registered or not self._is_called_by_a_kernel():
                return original(*args, **kwargs)
            extension = _describe(given, written)
            library = extension.library

            def uncached() -> Binary | None:
                return None if library.is_file() else Binary(self, extension.key, None, extension)

            def load() -> Any:
                if extension.key not in self._loaded:
                    if not library.is_file():
                        self.build(None, extension)
                    folder = str(library.parent)
                    loaded = torchs._import_module_from_library(extension.name, folder, is_module)
                    self._loaded[extension.key] = loaded
                return self._loaded[extension.key]

            made = self._intercept(StandIn(self, load, uncached))
            if not is_module and self.tracing:
                raise TraceEnded  # Nothing can stand in for the ops that it registers.
            return made if is_module else load()

        torchs._jit_compile, torchs._maybe_write = jit_compile, maybe_write

    def _library_of(self, value: Any) -> Path | None:
        """The file of an extension, or of the one that a function is from."""
        if _TORCH not in sys.modules or type(value) not in (ModuleType, BuiltinFunctionType):
            return None
        name = value.__module__ if callable(value) else value.__name__
        by_torch = sys.modules[_TORCH].JIT_EXTENSION_VERSIONER.entries
        ours = (getattr(each, "__name__", None) for each in list(self._loaded.values()))
        is_built = name and (name in by_torch or name.rpartition("_v")[0] in by_torch or name in ours)
        return _mapped_library(name) if is_built else None


def _cache_folder() -> Path:
    """It is beside torch's own builds, so TORCH_EXTENSIONS_DIR moves it too."""
    return Path(importlib.import_module(_TORCH)._get_build_directory("veritune", False))


def _describe(given: Mapping[str, Any], written: Mapping[str, str]) -> _Extension:
    """The extension that these arguments of torch's `_jit_compile` ask for."""
    torchs, sources = sys.modules[_TORCH], list(map(str, given["sources"]))
    flags = {name: list(map(str, given[name] or ())) for name in _FLAGS}
    with_cuda = any(map(torchs._is_cuda_file, sources)) if given["with_cuda"] is None else given["with_cuda"]
    if with_cuda:  # Given these, torch does not ask the GPU.
        flags["extra_cuda_cflags"] += torchs._get_cuda_arch_flags(flags["extra_cuda_cflags"])
    texts = {os.path.basename(file): written[file] for file in sources if file in written}
    files = [os.path.abspath(file) for file in sources if file not in written]
    # Headers may lie beside the files that `load_inline` wrote.
    flags["extra_include_paths"] = [*map(os.path.abspath, flags["extra_include_paths"])]
    flags["extra_include_paths"] += [os.path.abspath(given["build_directory"])] if texts else []
    paths = map(Path, files + flags["extra_include_paths"])
    read = headers.read_by(texts.values(), flags["extra_cflags"] + flags["extra_cuda_cflags"], paths)
    tools = installed("torch"), torchs.get_cxx_compiler(), with_cuda and toolkit.NVCC.version(on_cpu=False)
    extension = _Extension(given["name"], "", texts, files, flags, with_cuda)
    key = digest(ascii([extension, headers.cache_flags(read), tools, sys.implementation.cache_tag]).encode())
    # A process can have only one module of a name, so each is named for its key, if its source allows that.
    code = "".join([*texts.values(), *(data.decode(errors="replace") for data in read.values())])
    is_renamed = given["is_python_module"] and "TORCH_EXTENSION_NAME" in code
    return replace(extension, key=key, name=f"{given['name']}_{key}" if is_renamed else given["name"])


@functools.cache
def _mapped_library(name: str) -> Path | None:
    """A function knows only the name of its module, which need not be in `sys.modules`."""
    import psutil

    files = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next((file for file in files if file.name == f"{name}.so"), None)


@functools.cache
def _sources_of(library: Path) -> tuple[str, ...]:
    """The sources and the flags of an extension that torch has built, from its folder."""
    with contextlib.suppress(OSError):
        ninja = library.with_name("build.ninja").read_text()
        files = [re.sub(r"\$(.)", r"\1", file) for file in re.findall(r"^build .*compile (.*)", ninja, re.M)]
        flags = " ".join(re.findall(r"^\w*flags = (.*)", ninja, re.M)).split()
        # The GPU and the folders of the machine are no part of the code.
        kept = (flag for flag in flags if flag.startswith("-I") or not re.search("/|gencode|_NAME=", flag))
        return (*(f"\n{Path(file).read_text()}" for file in files), *files, *kept)
    return (library.parent.name,)  # One that was built here is in a folder named for its key.


def _reopen(library: Path, function: str | None) -> Any:
    """Loads in a child the very library that its parent has."""
    torchs = importlib.import_module(_TORCH)
    torchs.JIT_EXTENSION_VERSIONER.entries.setdefault(library.stem, None)
    module = torchs._import_module_from_library(library.stem, str(library.parent), True)
    return getattr(module, function) if function else module
