"""The kernel languages that veritune knows, and the questions that are put to all of them.

To add a language, write a module with a `Compiler`, and list it in `KNOWN`. Importing this package imports
neither torch nor any language.
"""

import subprocess
from collections.abc import Iterable

from veritune.tuner.compilers.eager import Eager
from veritune.tuner.compilers.protocol import Compiler, Interpreter, Recognised
from veritune.tuner.compilers.triton import Triton
from veritune.tuner.failures import Cause, is_outside_signal

EAGER: Compiler = Eager()
KNOWN: dict[str, Compiler] = {compiler.name: compiler for compiler in (Triton(), EAGER)}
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
    compiler = KNOWN.get(module.partition(".")[0])
    return compiler if compiler is not None and compiler.builds_binaries else None


def version(used: Iterable[Compiler] = (), *, on_cpu: bool) -> str:
    """The `compiler` in the scope of a kernel that uses these compilers. With none, it is plain PyTorch."""
    return ", ".join(sorted({compiler.version(on_cpu=on_cpu) for compiler in used or [EAGER]}))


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
