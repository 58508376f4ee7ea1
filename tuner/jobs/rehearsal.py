"""Finds the mistakes in a workload's sizes with no device and no memory, for `--dry-run` and `submit`."""

import functools
import traceback
import warnings

import torch

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.values import Shape, words
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.space import Space
from veritune.tuner.jobs import narrowing
from veritune.tuner.jobs.narrowing import Narrowing
from veritune.tuner.lookup.kernel import Kernel

_BAD_SIZE = (TypeError, ValueError, LookupError, ArithmeticError, AssertionError, VerituneError)
# No type tells an error about the device from one about a size, so this goes by what the error mentions.
_DEVICES = ("meta", "cuda", "gpu", "nvidia", "triton", "alloc")


def check_narrowing(declaration: Declaration, wanted: Narrowing | None) -> None:
    """Raises for an unknown parameter or value. A space that is a function needs the job's device."""
    if wanted and isinstance(declaration.space, Space):
        narrowing.refuse_unknown(wanted, declaration.name, declaration.space.grids)


def rehearse(kernel: Kernel, sizes: Shape, dtype: str, wanted: Narrowing | None = None) -> str | None:
    """Has `inputs` make meta tensors. Raises if a job would, and says why if the kernel declines the sizes.

    An error that may come from having no real values or no GPU is left for the job to find.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            _build(kernel.declaration, sizes, getattr(torch, dtype), wanted)
    except NotApplicable as error:
        return f"{kernel.name} declines {words(sizes)}: {str(error).rstrip('.')}."
    except Exception as error:
        cause = one_line(error).rstrip(".")
        # torch raises RuntimeError for a size that does not fit, and so does a compiler with no GPU.
        is_negative = any(type(size) is int and size < 0 for size in sizes.values())
        is_torchs = type(error) is RuntimeError and (is_negative or not kernel.code.builds_binaries)
        if is_torchs and is_negative and "Expected cond" in cause:
            cause = "a size is negative"  # torch.randn's words for a meta tensor name no cause.
        is_of_a_size = isinstance(error, AttributeError) and isinstance(error.obj, str | float)
        if (isinstance(error, _BAD_SIZE) or is_torchs or is_of_a_size) and not _mentions_a_device(error):
            raise InputError(f"{kernel.name} has no call for {words(sizes)}: {cause}.") from None
    return None


def _build(declaration: Declaration, sizes: Shape, dtype: torch.dtype, wanted: Narrowing | None) -> None:
    shape = declaration.shape_of(declaration.make_arguments(sizes, dtype, torch.device("meta")))
    if wrong := {name: shape[name] for name in sizes if name in shape and shape[name] != sizes[name]}:
        raise DeclarationError(f"its inputs gave {words(wrong)}")
    if not isinstance(declaration.space, Space):  # A function needs the device.
        return
    if next(declaration.untuned(shape, None), None) is None:
        raise DeclarationError("its space is empty there, as `where` admits no config")
    if wanted:
        chosen = declaration.space_for(shape, None).narrowed(functools.partial(narrowing.allows, wanted))
        if chosen.seems_empty:
            raise NotApplicable(f"no config that applies there has {narrowing.describe(wanted)}")


def _mentions_a_device(error: Exception) -> bool:
    # A bare `assert x.is_cuda` says what it is about only in its source.
    asserted = traceback.extract_tb(error.__traceback__)[-1].line if type(error) is AssertionError else ""
    return any(word in f"{error} {asserted}".lower() for word in _DEVICES)
