"""The built-in comparison. docs/checks.md gives the rule and its limits."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map

from veritune.tuner.checking.copies import copy_arguments, same_bits
from veritune.tuner.checking.guards import DispatchMode
from veritune.tuner.checking.mismatch import ErrorCounter, Mismatch, expect_like
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.scope.arguments import device_of
from veritune.tuner.scope.devices import free_memory

Parts = dict[str, Any]
# However sensitive an element is, 16-bit rounding may move it by no more than this many epsilons of its size.
_MOST_EPSILONS = 32


class PreciseReference:
    """Worked out only as far as a verdict needs: most right results pass before the 16th jittered run."""

    def __init__(
        self, evaluate: Callable[[Arguments], Parts], arguments: Arguments, reference: Parts
    ) -> None:
        self._evaluate, self._arguments = evaluate, arguments
        self._floats = {n: v for n, v in reference.items() if torch.is_tensor(v) and v.is_floating_point()}
        self._runs = 0
        self.is_all_float64 = False
        self.values: dict[str, torch.Tensor] = {}
        self.sensitivity: dict[str, torch.Tensor] = {}
        self._precisions = [precision for precision in _JITTER if self._floats and self._fits(precision)]
        self._start()

    def sharpen(self) -> bool:
        """Doubles the jittered runs. The sensitivity only grows, so an early pass is final."""
        if self._runs >= _RUNS or not self.values:
            return False
        try:
            for run in range(self._runs, max(2, 2 * self._runs)):
                self._add_run(run)
                self._runs += 1
        except Exception as error:
            self._give_up(error)
            self._start()
        return True

    def _fits(self, precision: torch.dtype) -> bool:
        def elements(value: object) -> int:
            return sum(
                t.untyped_storage().nbytes() // t.itemsize
                for t in tensors_in(value)
                if t.layout is torch.strided
            )

        need = (3 * elements(self._arguments) + 6 * elements(self._floats)) * precision.itemsize
        return need < free_memory(device_of(self._arguments)) * 0.7

    def _start(self) -> None:
        """Takes the highest precision in which the reference runs. With none, `values` stays empty."""
        self.values, self.sensitivity, self._runs = {}, {}, 0
        while self._precisions and not self.values:
            try:
                self.values = self._run(0.0, 0)
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        log.info("The reference does not run in %s: %s", self._precisions.pop(0), error)
        self.is_all_float64 = False

    def _run(self, jitter: float, seed: int) -> dict[str, torch.Tensor]:
        mode = _Promoted(precision := self._precisions[0])
        generators: dict[torch.device, torch.Generator] = {}

        def floats(flat: torch.Tensor) -> torch.Tensor:
            mode.has_widened |= _wider(flat.dtype, precision) != flat.dtype
            wide = flat.to(_wider(flat.dtype, precision), copy=True)
            if jitter:
                if flat.device not in generators:
                    generators[flat.device] = torch.Generator(flat.device).manual_seed(0x5EED + seed)
                noise = torch.empty_like(flat, dtype=torch.float32).uniform_(
                    -1, 1, generator=generators[flat.device]
                )
                jittered = torch.addcmul(wide, wide, noise, value=jitter * 3**0.5)
                wide = torch.where(wide.isinf(), wide, jittered, out=jittered)
            return wide

        arguments = copy_arguments(self._arguments, floats)
        with mode:
            parts = self._evaluate(arguments)
        self.is_all_float64 = precision is torch.float64 and not mode.has_widened
        if any(parts[name].shape != value.shape for name, value in self._floats.items()):
            raise ValueError("the shape of its result changes")
        return {name: parts[name] for name in self._floats}

    def _add_run(self, seed: int) -> None:
        jitter = _JITTER[self._precisions[0]]
        slopes = self._slopes(jitter, seed)
        if any(_is_steep(slopes[name], value) for name, value in self.values.items()):
            # A real slope is the same at a finer jitter. A step vanishes, or grows as the jitter shrinks.
            for name, fine in self._slopes(jitter / 16, seed).items():
                slopes[name] = torch.where(
                    fine < 4 * slopes[name], torch.minimum(slopes[name], 2 * fine), 0.0
                )
        for name, slope in slopes.items():
            slope /= _RUNS**0.5
            self.sensitivity[name] = (
                slope.hypot_(self.sensitivity[name]) if name in self.sensitivity else slope
            )

    def _slopes(self, jitter: float, seed: int) -> dict[str, torch.Tensor]:
        moved = self._run(jitter, seed)
        return {n: (moved[n] - v).abs_().div_(jitter).nan_to_num_(0.0, 0.0) for n, v in self.values.items()}


class Comparator:
    """A reference's result. `truth` is called at most once, and only if some result needs it."""

    def __init__(
        self, parts: Parts, truth: Callable[[], PreciseReference] | None, *, tf32: bool, input_eps: float
    ) -> None:
        self._parts, self._make_truth, self._tf32, self._input_eps = parts, truth, tf32, input_eps
        self._truth: PreciseReference | None = None
        self._rms: dict[str, float] = {}

    def match(self, got: Parts) -> None:
        """Raises a `Mismatch` for the first part of `got` that is not right."""
        for name, value in got.items():
            if name not in self._parts:
                raise Mismatch(f"it returns {name}, which the reference does not")
            reference = self._parts[name]
            if not isinstance(reference, torch.Tensor):
                if isinstance(value, torch.Tensor) or value != reference:
                    raise Mismatch(f"{name} differs", f"got {value!r:.80}, expected {reference!r:.80}")
                continue
            expect_like(name, value, reference)
            if not same_bits(value, reference):
                self._differences(name, value, reference).expect_none(f"{name} differs")

    def prepare(self) -> None:
        """Does now what the first result that is not the reference's to the bit would need."""
        if self._truth is None and self._make_truth is not None:
            self._truth = self._make_truth()
            self._truth.sharpen()
            for name in self._truth.values:
                self._by_the_rule(name, self._parts[name], self._parts[name])

    def _differences(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> ErrorCounter:
        tally = ErrorCounter(got.shape)
        if not got.is_floating_point():
            for have, want in pieces(got, reference):
                tally.add(have != want, (have.double() - want.double()).abs(), have, want)
            return tally
        if self._truth is None and self._make_truth is not None:
            if self._is_within_rounding(got, reference):
                return tally
            self._truth = self._make_truth()
        while (
            (tally := self._by_the_rule(name, got, reference)).count and self._truth and self._truth.sharpen()
        ):
            pass
        return tally

    def _is_within_rounding(self, got: torch.Tensor, reference: torch.Tensor) -> bool:
        """So close to the reference as written that the rule passes it, whatever the truth is."""
        relative, _ = self._rates(got.dtype, is_all_float64=True)
        work = torch.float64 if got.dtype is torch.float64 else torch.float32
        pairs = ((have.to(work), want.to(work)) for have, want in pieces(got, reference))
        return all(torch.allclose(have, want, relative, 0.0, equal_nan=True) for have, want in pairs)

    def _rates(self, dtype: torch.dtype, *, is_all_float64: bool) -> tuple[float, float]:
        """The tolerance relative to an element, and relative to its sensitivity."""
        eps = torch.finfo(dtype).eps
        if dtype.itemsize == 1:
            return eps, 2.0**-7
        if dtype is torch.float64:
            eps = self._input_eps
        is_double = dtype is torch.float64 and is_all_float64 and eps < 2.0**-36
        rate = max(eps, 2.0**-8 if self._tf32 else 2.0**-36 if is_double else 2.0**-14)
        return rate, rate

    def _by_the_rule(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> ErrorCounter:
        truth = self._truth.values.get(name) if self._truth else None
        slopes = self._truth.sensitivity.get(name) if self._truth else None
        is_all_float64 = self._truth.is_all_float64 if self._truth and truth is not None else True
        relative, sensitive = self._rates(got.dtype, is_all_float64=is_all_float64)
        if name not in self._rms:
            self._rms[name] = typical_size(reference)
        info, rms = torch.finfo(got.dtype), self._rms[name]
        # Beside a kink, such as ReLU's, an element shows no sensitivity, and TF32 still moves it.
        floor = (
            2.0**-8 if self._tf32 else min(relative, 2.0**-14) / 64
        ) * rms + info.smallest_normal * info.eps
        if truth is None:
            # Both sides are rounded, and the typical size must stand in for each element's sensitivity.
            relative, floor = 2 * relative, floor + 2 * sensitive * rms

        tally = ErrorCounter(got.shape)
        work = torch.float64 if got.dtype is torch.float64 else torch.float32
        known = [part for part in (truth, slopes) if part is not None]
        for parts in pieces(got, reference, *known):
            have, want, *rest = (piece.to(work) for piece in parts)
            true = torch.where(rest[0].isfinite(), rest[0], want) if rest else want
            allowed = (
                (want - true)
                .abs_()
                .nan_to_num_(0.0, 0.0)
                .mul_(2)
                .add_(true.abs(), alpha=relative)
                .add_(floor)
            )
            if slopes is not None:
                most = true.abs().add_(rms).mul_(_MOST_EPSILONS * sensitive)
                allowed += torch.minimum(rest[1] * sensitive, most).clamp_(
                    min=rest[1] * min(sensitive, 2.0**-14)
                )
            error = (have - true).abs_()
            good = (error <= allowed) & true.isfinite()
            if not good.all():
                good |= (have == want) | (have.isnan() & want.isnan())
            tally.add(good.logical_not_(), error, have, want)
        return tally


log = logging.getLogger("veritune")

_RUNS = 16
_JITTER = {torch.float64: 2.0**-16, torch.float32: 2.0**-12}
_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}
# A change this many times an element's own size may be a step, such as floor() has, and is looked at again.
_STEEP = 32


def _wider(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    wide = _COMPLEX[precision] if dtype.is_complex else precision if dtype.is_floating_point else dtype
    return wide if wide.itemsize > dtype.itemsize else dtype


class _Promoted(DispatchMode):
    """Widens every float. Widening the arguments alone would miss the reference's own casts and constants."""

    def __init__(self, precision: torch.dtype) -> None:
        super().__init__()
        self._precision = precision
        self.has_widened = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype and args[0].dtype != args[1]:
            raise TypeError("the reference reinterprets bits")
        if func.is_view:
            return func(*args, **(kwargs or {}))
        # A tensor that is written in place must stay itself.
        kept = args[:1] if func._schema.is_mutable else ()
        rest, kwargs = tree_map(self._widen, (args[len(kept) :], kwargs or {}))
        return tree_map(lambda made: made if kept else self._widen(made), func(*kept, *rest, **kwargs))

    def _widen(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or (wide := _wider(dtype, self._precision)) == dtype:
            return value
        self.has_widened = True
        return value.to(wide) if isinstance(value, torch.Tensor) else wide


def _is_steep(slope: torch.Tensor, value: torch.Tensor) -> bool:
    size = value.abs().nan_to_num_(0.0, 0.0)
    return bool((slope > size.add_(size.mean()).mul_(_STEEP)).any())


_PIECE = 1 << 24  # elements at a time, so that a huge result needs no huge temporaries


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)


def _sizes_below(tensor: torch.Tensor, limit: float) -> Iterator[torch.Tensor]:
    for (piece,) in pieces(tensor):
        size = piece.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32).abs()
        yield torch.where(size < limit, size, 0.0)


def ordinary_limit(tensor: torch.Tensor) -> float:
    """Elements are ordinary below this size. Those of nearly one size, far above all others, are not."""

    def largest(limit: float) -> float:
        return max((float(size.max()) for size in _sizes_below(tensor, limit) if size.numel()), default=0.0)

    top = largest(math.inf)
    return 0.9 * top if 0 < 8 * largest(0.9 * top) < top else math.inf


def typical_size(tensor: torch.Tensor) -> float:
    """The RMS, with all but the ordinary elements taken as zero."""
    sizes = _sizes_below(tensor, ordinary_limit(tensor))
    norm = math.hypot(*(float(torch.linalg.vector_norm(size, dtype=torch.float64)) for size in sizes))
    return norm / math.sqrt(max(tensor.numel(), 1)) if math.isfinite(norm) else 0.0
