"""Triton as a `Compiler`. This module rests on Triton's private interfaces, and is tested on two releases.

The compile pool and the launch meet in Triton's own cache on disk. If they ever disagree about a key, the
launch compiles for itself, which is slower but never wrong.
"""

import contextlib
import hashlib
import importlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from veritune.storage import settings
from veritune.storage.compilers import installed
from veritune.tuner.compilers import triton_jit
from veritune.tuner.compilers.protocol import Binary, Compiler, Interpreter, Recognised, Trace
from veritune.tuner.compilers.triton_jit import is_instance, is_jit
from veritune.tuner.failures import Cause

log = logging.getLogger("veritune")

_NVIDIA_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))


def _interpreter_hints(dtype: str | None, reasons: Sequence[str]) -> list[str]:
    hints = []
    if dtype == "bfloat16":
        hints.append("Triton's interpreter computes wrongly in bfloat16. Try float16 or float32.")
    if any("only 0-dimensional arrays can be converted" in reason for reason in reasons):
        hints.append("This Triton's interpreter needs an older NumPy: pip install 'numpy<2.4'.")
    return hints


class _TargetDriver:
    """Answers `tl.target_info` in the compile pool, where the real driver would open and describe GPU 0."""

    def __init__(self, target: Any) -> None:
        self.get_current_target = lambda: target

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["triton.runtime"].driver.default, name)


class Triton(Compiler):
    """Kernels that launch functions under `triton.jit`."""

    name, title, packages = "triton", "Triton", ("triton",)
    launch_options = frozenset(
        {"num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook"}
        | {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}  # AMD's
    )
    startup_variables = ("TRITON_",)
    interpreter = Interpreter(
        "Triton interpreter",
        "Triton's interpreter",
        "TRITON_INTERPRET=1",
        settings.interpreting,
        _interpreter_hints,
    )

    def __init__(self) -> None:
        self._patching = threading.RLock()
        self._launchers_begun: set[str] = set()

    def recognise(self, value: Any) -> Recognised | None:
        if is_jit(value):
            unspecialised = map(triton_jit.options_of(value).get, triton_jit.SPECIALISATION_OPTIONS)
            options = tuple(tuple(names or ()) for names in unspecialised)
            return Recognised(self, triton_jit.function_of(value), options)
        if is_instance(value, "runtime.autotuner", "Heuristics"):
            return Recognised(self, value.fn, tuple(value.values.items()), autotuner_in(value) is not None)
        if is_instance(value, "runtime.autotuner", "Autotuner"):
            configs = tuple(tuple(sorted(config.all_kwargs().items())) for config in value.configs)
            return Recognised(self, value.fn, configs, is_autotuned=True)
        return None

    def constant(self, value: Any) -> object:
        return value.value if is_instance(value, "language.core", "constexpr") else value

    def version(self, *, on_cpu: bool) -> str:
        # Triton compiles nothing for a CPU, so there the kernel can only be running torch's ops.
        return str(installed("torch" if on_cpu else "triton"))

    def variables_read(self, names: Collection[str]) -> set[str]:
        return {"TRITON_F32_DEFAULT"} if "dot" in names else set()

    def preload(self, in_background: Callable[[Callable[[], None]], None]) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
            if not settings.interpreting() and any(map(Path.exists, _NVIDIA_DRIVERS)):
                # These wait for the disk and the C compiler, so they cost nothing beside torch's import.
                in_background(_hash_installation)
                in_background(_build_driver_stub)
            # Triton imports these only when it first compiles.
            importlib.import_module("triton.compiler.code_generator")
            importlib.import_module("triton.language.extra.cuda.libdevice")

    def reduce(
        self, value: Any, signature_globals: Mapping[str, Any], *, same_binaries: bool
    ) -> tuple[Any, ...] | None:
        return (
            triton_jit.reduce(value, signature_globals, same_binaries=same_binaries)
            if is_jit(value)
            else None
        )

    def finish_copies(self, copies: Sequence[Any]) -> None:
        triton_jit.finish(copies)

    @contextlib.contextmanager
    def trace(self, trace: Trace) -> Iterator[None]:
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        originals = JITFunction.run, JITFunction._do_compile, Autotuner.run

        def run(jit: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            trace.launches += 1
            return originals[0](jit, *args, grid=grid, warmup=True, **kwargs)

        def note(jit: Any, *request: Any) -> None:
            if (binary := self._uncached(jit, *request)) is not None:
                trace.missing.append(binary)
                self._begin_launcher(binary)

        def skip(*args: Any, **kwargs: Any) -> None:
            # Triton's own tuner would time launches that do nothing, and keep the winner.
            trace.launches += 1

        JITFunction.run, JITFunction._do_compile, Autotuner.run = run, note, skip
        try:
            yield
        finally:
            JITFunction.run, JITFunction._do_compile, Autotuner.run = originals

    @contextlib.contextmanager
    def before_compiles(self, hook: Callable[[Binary], None]) -> Iterator[None]:
        kind: Any = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
        if not hasattr(kind, "_do_compile"):
            yield
            return
        thread = threading.get_ident()

        def compile_after_hook(jit: Any, *request: Any, **more: Any) -> Any:
            binary = None
            if threading.get_ident() == thread:
                with contextlib.suppress(Exception):  # Under a Triton that differs, it just compiles.
                    binary = self._uncached(jit, *request)
            if binary is not None:
                hook(binary)
            return original(jit, *request, **more)

        with self._patching:
            original, kind._do_compile = kind._do_compile, compile_after_hook
            try:
                yield
            finally:
                kind._do_compile = original

    @contextlib.contextmanager
    def without_gpu(self, recipe: Any) -> Iterator[None]:
        from triton.runtime import driver

        *_, target, _ = recipe
        # Reading `active` would load the real driver.
        before = driver._active
        driver.set_active(_TargetDriver(target))
        try:
            yield
        finally:
            driver.set_active(before)

    def build(self, function: Any, recipe: Any) -> str:
        import triton

        source_type, signature, constexprs, attrs, target, options = recipe
        source = source_type(function, signature, constexprs, attrs)
        return str(triton.compile(source, target=target, options=options).hash)

    def diagnose(self, error: BaseException) -> Cause | None:
        if is_instance(error, "runtime.errors", "OutOfResources"):
            return Cause.DOES_NOT_FIT
        if is_instance(error, "runtime.errors", "InterpreterError"):  # The interpreter compiles as it runs.
            while error.__cause__ is not None:
                error = error.__cause__
            module, function = _frames(error)[-1]
            is_refusal = module.startswith(("triton.language", "triton._utils"))
            return Cause.COMPILE_ERROR if is_refusal or function.endswith("static_assert") else None
        # The compiler's passes raise a plain RuntimeError.
        is_in_a_pass = any(module == "triton.compiler.compiler" for module, _ in _frames(error))
        return Cause.COMPILE_ERROR if is_in_a_pass or is_instance(error, "errors", "TritonError") else None

    def summarise(self, error: BaseException) -> tuple[BaseException, str] | None:
        if isinstance(error, RuntimeError) and str(error).startswith("0 active drivers"):
            return error, "Triton sees no GPU. Set TRITON_INTERPRET=1 to use its interpreter."
        cause = error
        while type(cause).__name__ in ("CompilationError", "InterpreterError") and cause.__cause__:
            cause = cause.__cause__
        # A whole message begins with pages of source, or of PTX.
        message = getattr(cause, "error_message", None)
        lines = (line.strip() for line in str(message or cause).splitlines())
        ptxas = [line for line in lines if line.startswith("ptxas") and ("fatal" in line or "error" in line)]
        if ptxas or message or cause is not error:
            return cause, ptxas[0] if ptxas else str(message or cause)
        return None

    @contextlib.contextmanager
    def on_launches(self, hook: Callable[[], None]) -> Iterator[None]:
        thread = threading.get_ident()

        def note(launch: object) -> None:
            if threading.get_ident() == thread:
                hook()

        with contextlib.ExitStack() as stack:
            if (knobs := sys.modules.get("triton.knobs")) is not None:
                if hasattr(hooks := knobs.runtime.launch_enter_hook, "add"):
                    hooks.add(note)
                    stack.callback(hooks.remove, note)
                else:
                    hook()  # A profiler has taken the hook, so anything may run.
            yield

    def _uncached(self, jit: Any, *request: Any) -> Binary | None:
        """What `JITFunction._do_compile` would compile, given these arguments. None if it is in the cache."""
        from triton._C.libtriton import get_cache_invalidating_env_vars
        from triton.runtime.cache import get_cache_key, get_cache_manager

        _, signature, device, constexprs, options, attrs, *_ = request
        _, _, target, backend, _ = jit.device_caches[device]
        source = jit.ASTSource(jit, signature, constexprs, attrs)
        key = get_cache_key(source, backend, options, get_cache_invalidating_env_vars())
        key = hashlib.sha256(key.encode()).hexdigest()
        if get_cache_manager(key).get_group(f"{source.name[:150]}.json"):
            return None
        recipe = type(source), signature, constexprs, attrs, target, dict(vars(options))
        return Binary(self, key, jit, recipe)

    def _begin_launcher(self, binary: Binary) -> None:
        """Triton 3.6 has the C compiler build a launcher for each signature, which is slow."""

        def build_launcher() -> None:
            with contextlib.suppress(Exception):  # It is in the cache before the lack of metadata is noticed.
                sys.modules["triton.runtime"].driver.active.launcher_cls(source, None)

        source_type, signature, constexprs, attrs, *_ = binary.recipe
        if str(signature) not in self._launchers_begun:
            self._launchers_begun.add(str(signature))
            source = source_type(binary.function, signature, constexprs, attrs)
            threading.Thread(target=build_launcher, daemon=True).start()


def autotuner_in(value: Any) -> Any:
    """The `triton.autotune` object that this is, or that is under its heuristics. None if there is none."""
    while is_instance(value, "runtime.autotuner", "Heuristics"):
        value = value.fn
    return value if is_instance(value, "runtime.autotuner", "Autotuner") else None


def _frames(error: BaseException) -> list[tuple[str, str]]:
    """The module and the function of each frame in a traceback."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames] or [("", "")]


def _hash_installation() -> None:
    """Every cache key holds a hash of Triton's library, which has several hundred megabytes."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas_version
        from triton.runtime.cache import triton_key

        triton_key()
        get_ptxas_version(90)
    except Exception as error:
        log.debug("Triton was not warmed up: %s", error)


def _build_driver_stub() -> None:
    """Has the C compiler build Triton's binding to the driver, if its cache lacks that. Starts no CUDA."""
    try:
        from triton.backends.nvidia.driver import CudaUtils

        CudaUtils()
    except Exception as error:
        log.debug("Triton's driver stub was not built: %s", error)
