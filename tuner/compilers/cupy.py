"""CUDA C++ through CuPy as a `Compiler`. The pool and the launch meet in CuPy's own cache on disk.

That cache takes no locks, and an entry appears in it by one rename.
"""

import contextlib
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from veritune.storage.compilers import installed
from veritune.storage.values import digest
from veritune.tuner.compilers import headers, streams, toolkit
from veritune.tuner.compilers.intercepting import Intercepting, StandIn, replaced
from veritune.tuner.compilers.protocol import Binary, Compiler, Recognised, is_instance
from veritune.tuner.failures import Cause

_RAW = "cupy._core.raw"
_DRIVER = "cupy_backends.cuda.api.driver"
# The attributes that hold the source of each kind of kernel, and then those that change what it compiles to.
_SOURCES = {
    "RawKernel": ("code", "file_path"),
    "RawModule": ("code", "file_path"),
    "ElementwiseKernel": ("preamble", "operation"),
    "ReductionKernel": ("preamble", "map_expr", "reduce_expr", "post_map_expr"),
}
_OPTIONS = ("name", "options", "backend", "name_expressions", "enable_cooperative_groups", "identity")
_SET_ATTRIBUTES = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")


class _RawSource(NamedTuple):
    """The arguments of CuPy's `_get_raw_module`, which compiles for every `RawKernel` and `RawModule`."""

    code: str | None
    path: str | None
    options: tuple[str, ...]
    backend: str
    translate_cucomplex: bool
    enable_cooperative_groups: bool
    jitify: bool
    name_expressions: tuple[str, ...] | None


class CuPy(Intercepting):
    """Kernels that launch a `RawKernel`, or a function of a `RawModule`."""

    name, title = "cupy", "CuPy"
    packages, entry_points = ("cupy", "cupyx", "cupy_backends", "cuda.pathfinder"), ("cupy", "cupyx")

    def recognise(self, value: Any) -> Recognised | None:
        if "cupy" in sys.modules:
            for kind, names in _SOURCES.items():
                if is_instance(value, "cupy", kind):
                    # The newline keeps source that starts with a comment from looking like a path.
                    texts = ((name, getattr(value, name)) for name in names)
                    source = tuple(text if name == "file_path" else f"\n{text}" for name, text in texts)
                    return Recognised(self, source, tuple(getattr(value, name, None) for name in _OPTIONS))
        return None

    def tools(self, strings: Collection[str]) -> list[Compiler]:
        return [toolkit.NVRTC, toolkit.NVCC] if "nvcc" in strings else [toolkit.NVRTC]

    def attach(self, codes: Iterable[CodeType]) -> None:
        _with_headers.cache_clear()  # The code was read anew, perhaps because a header was edited.
        super().attach(codes)

    def version(self, *, on_cpu: bool) -> str:
        return installed("cupy") or ""

    def prepare_child(self) -> None:
        import cupy

        self.attach(())  # Before the kernel's module is imported, which may load its kernels at once.
        cupy.cuda.set_allocator(_allocate_with_torch)

    def reduce(
        self, value: Any, signature_globals: Mapping[str, Any], *, same_binaries: bool
    ) -> tuple[Any, ...] | None:
        """Pickle alone forgets what was set on a loaded kernel. To ask any other would compile it."""
        parts = gc.get_referents(value) if is_instance(value, _RAW, "RawKernel") else ()
        if not any(isinstance(part, list) and any(part) for part in parts):
            return None
        return _loaded_kernel, (
            value.__getstate__(),
            {name: getattr(value, name) for name in _SET_ATTRIBUTES},
        )

    @contextlib.contextmanager
    def without_gpu(self, recipe: Any) -> Iterator[None]:
        from cupy.cuda import Module, compiler

        key, _, arch, arch_flag = recipe
        unloaded = type("UnloadedModule", (Module,), {"load": lambda module, cubin: None})
        with (
            replaced(
                compiler,
                function=SimpleNamespace(Module=unloaded),
                _get_arch=lambda: arch,
                _get_arch_for_options_for_nvrtc=lambda _=None: arch_flag,
            ),
            # So that `clean_up` can tell its files. Not in `build`, which a warm-up runs in many threads.
            replaced(tempfile, template=f"{key}.{os.getpid()}."),
        ):
            yield

    def build(self, function: Any, recipe: Any) -> str:
        from cupy._core.core import compile_with_cache

        key, source, arch, _ = recipe
        options = source._asdict()
        del options["path"]
        compile_with_cache(options.pop("code"), arch=arch, prepend_cupy_headers=False, **options)
        return str(key)

    def clean_up(self, key: str, pid: int) -> None:
        from cupy.cuda import compiler

        if folder := getattr(getattr(compiler, "_kernel_cache_backend", None), "_cache_dir", None):
            for staged in Path(folder).glob(f"{key}.{pid}.*"):
                staged.unlink(missing_ok=True)

    def diagnose(self, error: BaseException) -> Cause | None:
        if any(is_instance(error, "cupy.cuda.compiler", n) for n in ("CompileException", "JitifyException")):
            return Cause.COMPILE_ERROR
        if is_instance(error, "cupy.cuda.memory", "OutOfMemoryError"):
            return Cause.OUT_OF_MEMORY
        is_drivers = is_instance(error, _DRIVER, "CUDADriverError")
        return (
            Cause.DOES_NOT_FIT
            if is_drivers and getattr(error, "status", None) in toolkit.REFUSED_LAUNCHES
            else None
        )

    def summarise(self, error: BaseException) -> tuple[BaseException, str] | None:
        if (cause := self.diagnose(error)) is Cause.DOES_NOT_FIT:
            return error, f"{toolkit.TOO_MUCH} ({str(error).partition(':')[0]})"
        return (error, toolkit.first_error(str(error)) or str(error)) if cause else None

    def _wrap(self) -> None:
        from cupy._core import raw
        from cupy.cuda import compiler

        original, module_stand_in, loaded = raw._get_raw_module, _module_stand_in(), set[_RawSource]()

        def get_raw_module(*arguments: Any) -> Any:
            *fields, log_stream = arguments
            source = _with_headers(_RawSource(*fields))

            def uncached() -> Binary | None:
                """Working out CuPy's key takes a run of the compiler, so the pool looks in the cache."""
                # Linking device code takes a GPU context.
                if source.code is None or source in loaded or compiler._is_cudadevrt_needed(source.options):
                    return None
                if compiler._get_bool_env_variable("CUPY_CACHE_IN_MEMORY", False):
                    return None  # The launch would not look at what the pool built.
                target = (arch := compiler._get_arch()), compiler._get_arch_for_options_for_nvrtc(arch)
                key = digest(ascii([source, target]).encode())
                return Binary(self, key, None, (key, source, *target))

            def load() -> Any:
                module = original(*source, log_stream)
                loaded.add(source)
                return module

            return self._intercept(module_stand_in(self, load, uncached))

        raw._get_raw_module, compiler._preprocess = get_raw_module, _once_for_all_macros(compiler._preprocess)


def _once_for_all_macros(preprocess: Callable[..., str]) -> Callable[..., str]:
    """CuPy's cache key has the compiler's version, for which it compiles an empty file with the options.

    That would cost the runner a compile for each config.
    """
    versions: dict[tuple[str, ...], str] = {}

    def remembered(source: str, options: tuple[str, ...], *target: str) -> str:
        key = source, *target, *(option for option in options if not option.startswith("-D"))
        if key not in versions:
            versions[key] = preprocess(source, options, *target)
        return versions[key]

    return remembered


@functools.cache
def _module_stand_in() -> type[StandIn]:
    """CuPy's compiled code takes only subclasses of its own `Module` and `Function`."""
    import cupy

    class FunctionStandIn(StandIn, cupy.cuda.Function):  # type: ignore[misc]
        """A kernel of such a module."""

        _may_lack_attributes = False

        @property
        def ptr(self) -> Any:
            """Setting an attribute ends a trace here, perhaps after the code has cached the kernel."""
            self._may_lack_attributes = not self._loaded and self._compiler.tracing is not None
            return self._real().ptr

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().__call__(*args, **kwargs)
            except cupy.cuda.driver.CUDADriverError as error:
                if self._may_lack_attributes:  # Unlike a refusal, this gets a second try in a new process.
                    raise RuntimeError("a trace ended before the kernel's attributes were set") from error
                raise

        def _stream(self, kwargs: dict[str, Any]) -> Any:
            return kwargs.get("stream") or cupy.cuda.get_current_stream()

    class ModuleStandIn(StandIn, cupy.cuda.Module):  # type: ignore[misc]
        """During a trace, a template's name is left unmangled until its kernel is loaded."""

        mapping = property(lambda self: self._real().mapping if self._loaded else {})

        def get_function(self, name: str) -> Any:
            def load() -> Any:
                return self._real().get_function((self._real().mapping or {}).get(name, name))

            function = FunctionStandIn(self._compiler, load, self._uncached)
            if not self._compiler.tracing:
                function._real()
            return function

        def get_global_var(self, name: str) -> Any:
            return self._real().get_global_var(name)

    return ModuleStandIn


@functools.cache
def _with_headers(source: _RawSource) -> _RawSource:
    files = headers.read_by([source.code or ""], source.options)
    return source._replace(options=(*source.options, *headers.cache_flags(files)))


def _loaded_kernel(state: dict[str, Any], attributes: dict[str, int]) -> Any:
    import cupy

    kernel = cupy.RawKernel.__new__(cupy.RawKernel)
    kernel.__setstate__(state)
    for name, value in attributes.items():
        setattr(kernel, name, value)
    return kernel


def _allocate_with_torch(size: int) -> Any:
    """CuPy's arrays then get poison and guards as tensors do, and one allocator holds all the memory."""
    import cupy
    import torch

    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    streams.follow(cupy.cuda.get_current_stream(), using=tensor)
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, tensor.device.index)
    return cupy.cuda.MemoryPointer(memory, 0)
