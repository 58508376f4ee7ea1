"""What to tell someone who gives something else where a kernel is needed."""

from veritune.storage.errors import InputError
from veritune.tuner.lookup.cures import RUN_AND_TUNE
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.platform import triton_jit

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
    if (tuner := triton_jit.autotuner_in(value)) is not None:
        raise InputError(
            f"{called or tuner.base_fn.__name__} is autotuned, so only its program has its arguments. "
            f"To tune it, or to get its entries back after an upgrade or an edit, {_TUNE_AUTOTUNED}."
        )
    if triton_jit.unwrap(value) is not None:
        raise InputError(
            f"{called or value} is a bare Triton function. Declare its launcher with @vt.tunable. "
            f"Or put @vt.autotune above it, and {_TUNE_AUTOTUNED}."
        )
    raise InputError(f"{called or repr(value)} is not a kernel. Declare it with @vt.tunable.")
