"""Finds the mistakes in a workload's sizes with no device and no memory, for `--dry-run` and `submit`."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.values import Shape, words
from veritune.tuner import compilers
from veritune.tuner.checking.guards import DispatchMode
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError, NotANumber, NotApplicable
from veritune.tuner.declare.sizes import sizes_of
from veritune.tuner.declare.space import Space
from veritune.tuner.jobs import narrowing
from veritune.tuner.jobs.narrowing import Narrowing
from veritune.tuner.lookup.kernel import Kernel

_BAD_SIZE = (TypeError, ValueError, LookupError, ArithmeticError, AssertionError, VerituneError)
_META = torch.device("meta")
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# A meta tensor answers these otherwise than a real one, with no op.
_ASK_FOR_THE_DEVICE = {
    "device",
    "is_cuda",
    "is_cpu",
    "is_meta",
    "get_device",
    "data_ptr",
    "numpy",
    "__array__",
    "__dlpack__",
}


def check_narrowing(declaration: Declaration, wanted: Narrowing | None) -> None:
    """Raises for an unknown parameter or value. A space that is a function needs the job's device."""
    if wanted and isinstance(declaration.space, Space):
        narrowing.refuse_unknown(wanted, declaration.name, declaration.space.grids)


def rehearse(kernel: Kernel, sizes: Shape, dtype: str, wanted: Narrowing | None = None) -> str | None:
    """Has `inputs` make meta tensors. Raises if a job would, and says why if the kernel declines the sizes.

    An error that may come from having no real values or no GPU is left for the job to find.
    """

    def fails_everywhere() -> bool:
        """`inputs` may insist on a device, so the sizes are at fault only if it fails on both."""
        return all(_is_refused(build, torch.device(kind)) for kind in ("cuda", "cpu"))

    build = functools.partial(_build, kernel.declaration, sizes, getattr(torch, dtype), wanted)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        try:
            build(_META)
        except NotApplicable as error:
            return f"{kernel.name} declines {words(sizes)}: {str(error).rstrip('.')}."
        except NotANumber as error:
            if error.size in sizes_of(kernel.declaration).kinds or fails_everywhere():
                raise
        except Exception as error:
            # torch's own words for a meta tensor of a negative size may name no cause.
            is_negative = any(type(size) is int and size < 0 for size in sizes.values())
            if is_negative and (shape := _negative_shape(build)):
                cause = f"it would need a tensor of shape {shape}, with a negative size"
                raise InputError(f"{kernel.name} has no call for {words(sizes)}: {cause}.") from None
            if fails_everywhere():
                cause = compilers.one_line(error).rstrip(".") + ". A size is negative" * is_negative
                raise InputError(f"{kernel.name} has no call for {words(sizes)}: {cause}.") from None
    return None


def _build(
    declaration: Declaration, sizes: Shape, dtype: torch.dtype, wanted: Narrowing | None, device: torch.device
) -> None:
    shape = declaration.shape_of(declaration.make_arguments(sizes, dtype, device))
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


class _Pretence(TorchFunctionMode):
    """Makes meta tensors, whichever device is asked for, and notes whether that may have shown."""

    def __init__(self) -> None:
        super().__init__()
        self.may_have_shown = False
        self.error_of_torch: Exception | None = None

    def note_call(self, frame: FrameType, event: str, _: object) -> None:
        """Notes that CUDA is started, or that the author's code asks `torch.cuda` or a compiler."""
        self.may_have_shown |= frame.f_code is torch.cuda._lazy_init.__code__
        if event == "call" and _package_of(frame.f_back).partition(".")[0] not in ("torch", "veritune"):
            package = _package_of(frame)
            self.may_have_shown |= package == "torch.cuda" or compilers.language_of(package) is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device:  # It only names a device, and shares its name with a tensor's attribute.
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        self.may_have_shown |= name in _ASK_FOR_THE_DEVICE
        args, kwargs = tree_map_only(torch.device, lambda _: _META, (args, kwargs or {}))
        try:
            return func(*args, **kwargs | ({"device": _META} if kwargs.get("device") else {}))
        except Exception as error:
            self.error_of_torch = error
            raise


class _WatchForValues(DispatchMode):
    """Notes an op that fails for want of real values: its tags say so, or some of its operands have them."""

    def __init__(self, pretence: _Pretence) -> None:
        super().__init__()
        self._pretence = pretence

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            is_mixed = len({tensor.is_meta for tensor in tensors_in([args, kwargs])}) > 1
            self._pretence.may_have_shown |= is_mixed or bool(_NEED_VALUES.intersection(func.tags))
            raise


class _WatchForNegativeShape(DispatchMode):
    """Notes the shape of a new tensor that no device could make."""

    shape: list[int] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not tensors_in([args, kwargs]):  # In a view of a tensor, -1 has a meaning.
            for parameter, value in zip(func._schema.arguments, args, strict=False):
                if parameter.name == "size" and min(value, default=0) < 0:
                    self.shape = list(value)
        return func(*args, **(kwargs or {}))


def _negative_shape(build: Callable[[torch.device], None]) -> list[int] | None:
    watch = _WatchForNegativeShape()
    with contextlib.suppress(Exception), watch:
        build(_META)
    return watch.shape


def _is_refused(build: Callable[[torch.device], None], device: torch.device) -> bool:
    """Whether sizes would fail on a real device too. `build` is given that, and gets meta tensors."""
    pretence, profiler = _Pretence(), sys.getprofile()
    sys.setprofile(pretence.note_call)
    try:
        with _META, pretence, _WatchForValues(pretence):
            build(device)
    except Exception as error:
        # Of the RuntimeErrors, only those of torch's ops are known to be about sizes.
        is_torchs = type(error) is RuntimeError and error is pretence.error_of_torch
        is_of_a_size = isinstance(error, AttributeError) and isinstance(error.obj, str | float)
        return (isinstance(error, _BAD_SIZE) or is_torchs or is_of_a_size) and not pretence.may_have_shown
    finally:
        sys.setprofile(profiler)
    return False


def _package_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__package__"))
