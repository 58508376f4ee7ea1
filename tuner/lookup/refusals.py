"""What to tell someone who gives something else where a kernel is needed."""

from veritune.storage.errors import InputError
from veritune.tuner import compilers
from veritune.tuner.lookup.cures import RUN_AND_TUNE
from veritune.tuner.lookup.kernel import Kernel

_TUNE_AUTOTUNED = f"run its program under {RUN_AND_TUNE}, or launch it within vt.tuning()"


def expect_kernel(value: object, called: str | None = None) -> Kernel:
    """`called` is what the user called it, such as file.py:name."""
    if isinstance(value, Kernel):
        return value
    if isinstance(kernel := getattr(value, "__func__", None), Kernel):
        name = kernel.__qualname__
        raise InputError(
            f"{name} is bound to an object. Give {name} itself, with the object as its first argument."
        )
    if (found := compilers.recognise(value)) is not None and found.is_autotuned:
        name = called or getattr(compilers.source_of(value), "__name__", repr(value))
        raise InputError(
            f"{name} is autotuned, so only its program has its arguments. "
            f"To tune it, or to get its entries back after an upgrade or an edit, {_TUNE_AUTOTUNED}."
        )
    if found is not None:
        raise InputError(
            f"{called or value} is a bare {found.compiler.title} function. Declare its launcher with "
            f"@vt.tunable. Or put @vt.autotune above it, and {_TUNE_AUTOTUNED}."
        )
    raise InputError(f"{called or repr(value)} is not a kernel. Declare it with @vt.tunable.")
