"""The kernel languages that veritune knows, and the questions that are put to all of them.

To add a language, write a module with a `Compiler`, and list it in `KNOWN`. Importing this package imports
neither torch nor any language.
"""

import subprocess
from collections.abc import Iterable

from veritune.storage.compilers import parse
from veritune.tuner.compilers.cupy import CuPy
from veritune.tuner.compilers.eager import Eager
from veritune.tuner.compilers.extensions import Extensions
from veritune.tuner.compilers.protocol import Compiler, Interpreter, Recognised
from veritune.tuner.compilers.tilelang import TileLang
from veritune.tuner.compilers.toolkit import NVCC, NVRTC
from veritune.tuner.compilers.triton import Triton
from veritune.tuner.failures import Cause, is_outside_signal

EAGER: Compiler = Eager()
KNOWN: dict[str, Compiler] = {
    compiler.name: compiler for compiler in (Triton(), TileLang(), CuPy(), Extensions(), NVCC, NVRTC, EAGER)
}
# Compilers with no `Compiler` that are told by name. Others are told by what they do.
_OTHERS = (
    *("helion", "cutlass", "cuda.tile", "cuda.core", "cuda.bindings.nvrtc", "numba", "pycuda", "jax"),
    *("warp", "taichi", "tvm.compile", "tvm.build", "tvm_ffi.cpp", "torch.cuda._compile_kernel"),
)
REFUSALS = (Cause.COMPILE_ERROR, Cause.DOES_NOT_FIT)


def recognise(value: object) -> Recognised | None:
    """Looks inside an object of any compiler's, such as a JIT function."""
    for compiler in KNOWN.values():
        if (found := compiler.recognise(value)) is not None:
            return found
    return None


def source_of(value: object) -> object:
    """What is left of a value when every compiler's decorator has been taken off it."""
    while (found := recognise(value)) is not None:
        value = found.source
    return value


def constant(value: object) -> object:
    """The plain value inside a compiler's constant, such as a `tl.constexpr`. Any other value is itself."""
    for compiler in KNOWN.values():
        value = compiler.constant(value)
    return value


def language_of(module: str) -> Compiler | None:
    """The compiler of GPU kernels whose package has this module."""
    package = module.partition(".")[0]
    return next((each for each in KNOWN.values() if package in each.packages and each.builds_binaries), None)


def entered_by(name: str) -> Compiler | None:
    """The compiler that code uses if it names this, such as "cupy.RawKernel", and that is installed."""
    named = (each for each in KNOWN.values() if _within(name, each.entry_points))
    return next((each for each in named if each.version(on_cpu=False)), None)


def unknown_named(name: str) -> str | None:
    """The compiler that this name belongs to, if it is one that veritune cannot look into."""
    return _within(name, _OTHERS)


def version(used: Iterable[Compiler] = (), *, on_cpu: bool) -> str:
    """The `compiler` in the scope of a kernel that uses these compilers. With none, it is plain PyTorch."""
    versions = sorted({(compiler.is_tool, compiler.version(on_cpu=on_cpu)) for compiler in used})
    return ", ".join(text for _, text in versions if text) or EAGER.version(on_cpu=on_cpu)


def installed(package: str) -> str | None:
    """The version that a scope made here would have for one of its packages. None if that is not known."""
    found = package in KNOWN and parse(KNOWN[package].version(on_cpu=KNOWN[package] is EAGER)).get(package)
    return found or None


def active_interpreter() -> Interpreter | None:
    """The interpreter that runs kernels in place of the GPU, if one is turned on."""
    for compiler in KNOWN.values():
        if compiler.interpreter is not None and compiler.interpreter.is_on():
            return compiler.interpreter
    return None


def diagnose(error: BaseException) -> Cause:
    """Why a config raised."""
    return next(filter(None, (compiler.diagnose(error) for compiler in KNOWN.values())), Cause.RAISED)


def did_not_compile(error: BaseException) -> bool:
    """Whether a kernel could not be compiled or loaded, and so was not launched."""
    return diagnose(error) in REFUSALS


def was_killed(error: BaseException | None) -> bool:
    """Whether an error came about because a tool, such as ptxas, got a signal from outside."""
    if isinstance(error, subprocess.CalledProcessError):
        return is_outside_signal(error.returncode)
    return error is not None and was_killed(error.__context__)


def one_line(error: BaseException) -> str:
    """The type of an error, and the line of its message that says most."""
    summaries = (compiler.summarise(error) for compiler in KNOWN.values())
    cause, text = next(filter(None, summaries), (error, str(error)))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return ": ".join([type(cause).__name__, *lines[:1]])[:300]


def _within(name: str, prefixes: Iterable[str]) -> str | None:
    return next((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), None)
