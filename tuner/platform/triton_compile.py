"""Finding out what a kernel would compile without launching it, and compiling that in another process.

The processes meet in Triton's own cache on disk. If they ever disagree about a key, the launch compiles
for itself: slower, never wrong.
"""

import contextlib
import hashlib
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("veritune")
_signatures: set[str] = set()


@dataclass(frozen=True)
class Binary:
    """One specialisation of one JIT function, by the key that Triton caches it under."""

    key: str
    function: Any
    recipe: tuple[Any, ...]


@dataclass
class Trace:
    missing: list[Binary]
    launches: int = 0


def unbuilt(jit: Any, *request: Any) -> Binary | None:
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
    return Binary(key, jit, (type(source), signature, constexprs, attrs, target, dict(options.__dict__)))


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    """While active, Triton neither compiles nor launches, and notes the binaries that its cache lacks."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    trace = Trace([])
    originals = JITFunction.run, JITFunction._do_compile, Autotuner.run

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        trace.launches += 1
        return originals[0](self, *args, grid=grid, warmup=True, **kwargs)

    def note(self: Any, *request: Any) -> None:
        if (binary := unbuilt(self, *request)) is not None:
            trace.missing.append(binary)
            source_type, signature, constexprs, attrs, *_ = binary.recipe
            if str(signature) not in _signatures:
                _signatures.add(str(signature))
                source = source_type(self, signature, constexprs, attrs)
                threading.Thread(target=_build_launcher, args=(source,), daemon=True).start()

    def skip(*args: Any, **kwargs: Any) -> None:
        trace.launches += 1  # Triton's own tuner would time launches that do nothing, and keep the winner.

    JITFunction.run, JITFunction._do_compile, Autotuner.run = run, note, skip
    try:
        yield trace
    finally:
        JITFunction.run, JITFunction._do_compile, Autotuner.run = originals


def build(function: Any, recipe: tuple[Any, ...]) -> str:
    """Compiles into Triton's cache, with no GPU, and returns the key."""
    import triton

    source, signature, constexprs, attrs, target, options = recipe
    return str(
        triton.compile(source(function, signature, constexprs, attrs), target=target, options=options).hash
    )


def warm_up() -> None:
    """Does once, before children are forked, what each would do before its first compile. Starts no CUDA."""
    try:
        from triton.runtime.cache import triton_key

        triton_key()  # Hashes Triton's library of several hundred megabytes.
        from triton.backends.nvidia.compiler import get_ptxas_version

        get_ptxas_version(90)
    except Exception as error:
        log.debug("Triton was not warmed up: %s", error)


def import_compiler() -> None:
    """What Triton imports only when it first compiles."""
    with contextlib.suppress(ImportError):
        importlib.import_module("triton.compiler.code_generator")
        importlib.import_module("triton.language.extra.cuda.libdevice")


def _build_launcher(source: Any) -> None:
    """Triton 3.6 has the C compiler build a launcher for each signature, which takes as long as a compile."""
    with contextlib.suppress(Exception):  # It is in the cache before the lack of metadata is noticed.
        sys.modules["triton.runtime"].driver.active.launcher_cls(source, None)


def build_driver_stub() -> None:
    """Has the C compiler build Triton's binding to the driver, if its cache lacks that. Starts no CUDA."""
    try:
        from triton.backends.nvidia.driver import CudaUtils

        CudaUtils()
    except Exception as error:
        log.debug("Triton's driver stub was not built: %s", error)


def is_own_fault(error: BaseException) -> bool:
    """Whether Triton refused to compile or load a config, which nothing that ran earlier can have caused."""
    errors = sys.modules.get("triton.errors")
    return (
        errors is not None
        and isinstance(error, errors.TritonError)
        and type(error).__name__ != "InterpreterError"
    )
