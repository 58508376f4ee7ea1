"""The built-in comparison, whose tolerance is worked out for each element of the output.

A float passes if it is close to the reference's value in higher precision. How close depends on the dtype,
on the reference's own rounding error, and on the element's sensitivity: how far it moves when the inputs
are jittered. A voter cannot be run in higher precision, so it is jittered in its own. docs/checks.md gives
the formula and its limits.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from veritune.tuner.checking.copies import copy_arguments, dense_tensors, is_inexact, same_bits
from veritune.tuner.checking.guards import DispatchMode
from veritune.tuner.checking.mismatch import ErrorCounter, Mismatch, expect_like
from veritune.tuner.declare.call import Arguments
from veritune.tuner.scope.arguments import device_of
from veritune.tuner.scope.devices import free_memory

log = logging.getLogger("veritune")

# The values that a run produced, by the names that a rejection gives them, such as "output 0".
Parts = dict[str, Any]

# However sensitive an element is, 16-bit rounding may move it by at most this many epsilons of its size.
_MAX_EPSILONS = 32
_JITTERED_RUNS = 16
# The precisions in which the reference is tried, in order, each with the relative jitter of its inputs.
_JITTER = {torch.float64: 2.0**-16, torch.float32: 2.0**-12}
_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}
# A slope of this many times an element's size may be a step, such as floor() has, and is measured again.
_STEEP = 32
_VOTER_ROUNDS = 10  # Sets of jittered inputs. A voter runs twice on each.
_VOTER_JITTER = 4  # In epsilons, so that a 16-bit input keeps its jitter when it is rounded.
_CHUNK = 1 << 24  # Elements are compared this many at a time, so that temporaries stay small.
_REMEMBERED_BYTES = 1 << 28  # The largest output of which a copy is kept once it has passed.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The magnitudes of e2m1. A fourth bit is the sign.


class Comparator:
    """Compares outputs with the reference's `parts`.

    `make_precise` is costly, so it is called only when an output needs it, and at most once. The same
    goes for `measure_voter`, which is `voter_sensitivity` for `parts` that a config gave. `input_eps` is the
    epsilon of the least precise float input.
    """

    def __init__(
        self,
        parts: Parts,
        make_precise: Callable[[], "PreciseReference"] | None,
        *,
        tf32: bool,
        input_eps: float,
        measure_voter: Callable[[], dict[str, torch.Tensor]] | None = None,
    ) -> None:
        self._parts, self._make_precise, self._tf32, self._input_eps = parts, make_precise, tf32, input_eps
        self._precise: PreciseReference | None = None
        self._rms: dict[str, float] = {}
        # Most kernels give the same bits in every run, and to compare bits is many times quicker.
        self._last_passed: dict[str, torch.Tensor] = {}
        self._measure_voter = measure_voter
        self._voter_sensitivity: dict[str, torch.Tensor] = {}

    def match(self, got: Parts) -> None:
        """Raises a `Mismatch` for the first part of `got` that is wrong."""
        for name, value in got.items():
            if name not in self._parts:
                raise Mismatch(f"it returns {name}, which the reference does not")
            reference = self._parts[name]
            if not isinstance(reference, torch.Tensor):
                if isinstance(value, torch.Tensor) or value != reference:
                    raise Mismatch(f"{name} differs", f"got {value!r:.80}, expected {reference!r:.80}")
                continue
            expect_like(name, value, reference)
            passed = self._last_passed.get(name)
            if (passed is not None and same_bits(value, passed)) or same_bits(value, reference):
                continue
            copy = value.clone() if value.nbytes <= _REMEMBERED_BYTES else None  # Judging may overwrite it.
            self._errors(name, value, reference).expect_none(f"{name} differs")
            if copy is not None:
                self._last_passed[name] = copy

    def prepare(self) -> None:
        """Does ahead of time the work that the first inexact output would need."""
        if self._precise is None and self._make_precise is not None:
            self._precise = self._make_precise()
            self._precise.refine()
            for name in self._precise.values:
                self._outside_tolerance(name, self._parts[name], self._parts[name])

    def _errors(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> ErrorCounter:
        """The wrong elements of `got`. The sensitivity is refined only while some still look wrong."""
        if not is_inexact(got.dtype):
            return _unequal(_decoded(got), _decoded(reference))
        if self._precise is None and self._make_precise is not None:
            if self._is_within_rounding(got, reference):
                return ErrorCounter(got.shape)
            self._precise = self._make_precise()
        errors = self._outside_tolerance(name, got, reference)
        while errors.count and self._precise and self._precise.refine():
            errors = self._outside_tolerance(name, got, reference)
        if errors.count and self._measure_voter and torch.equal(_is_finite(got), _is_finite(reference)):
            got = got.clone()  # The voter's runs may reuse its buffer.
            self._voter_sensitivity, self._measure_voter = self._measure_voter(), None
            errors = self._outside_tolerance(name, got, reference)
        return errors

    def _is_within_rounding(self, got: torch.Tensor, reference: torch.Tensor) -> bool:
        """Whether `got` is so close to the reference that it passes whatever the precise values are."""
        relative, _ = self._tolerances(got.dtype, is_all_float64=True)
        work = _working_dtype(got)
        pairs = ((have.to(work), want.to(work)) for have, want in _chunks(got, reference))
        return all(torch.allclose(have, want, relative, 0.0, equal_nan=True) for have, want in pairs)

    def _tolerances(self, dtype: torch.dtype, *, is_all_float64: bool) -> tuple[float, float]:
        """The tolerance relative to an element's value, and the one relative to its sensitivity."""
        eps = torch.finfo(dtype).eps
        if dtype.itemsize == 1:
            return eps, 2.0**-7
        if dtype is torch.float64:
            eps = self._input_eps
        is_double = dtype is torch.float64 and is_all_float64 and eps < 2.0**-36
        tolerance = max(eps, 2.0**-8 if self._tf32 else 2.0**-36 if is_double else 2.0**-14)
        return tolerance, tolerance

    def _outside_tolerance(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> ErrorCounter:
        """Applies the formula of docs/checks.md to every element."""
        precise = self._precise.values.get(name) if self._precise else None
        sensitivity = (self._precise.sensitivity if self._precise else self._voter_sensitivity).get(name)
        is_all_float64 = self._precise.is_all_float64 if self._precise and precise is not None else True
        relative, per_slope = self._tolerances(got.dtype, is_all_float64=is_all_float64)
        if name not in self._rms:
            self._rms[name] = _typical_size(reference)
        info, rms = torch.finfo(got.dtype), self._rms[name]
        # Next to a kink, such as ReLU's, an element shows no sensitivity, yet TF32 still moves it.
        floor = (2.0**-8 if self._tf32 else min(relative, 2.0**-14) / 64) * rms
        floor += info.smallest_normal * info.eps
        if precise is None:
            # Both sides are rounded, and the typical size has to replace each element's sensitivity.
            relative, floor = 2 * relative, floor + 2 * per_slope * rms

        errors, work = ErrorCounter(got.shape), _working_dtype(got)
        known = [part for part in (precise, sensitivity) if part is not None]
        for chunks in _chunks(got, reference, *known):
            have, want, *rest = (chunk.to(work) for chunk in chunks)
            true = torch.where(rest[0].isfinite(), rest[0], want) if precise is not None else want
            allowed = (want - true).abs_().nan_to_num_(0.0, 0.0).mul_(2)
            allowed.add_(true.abs(), alpha=relative).add_(floor)
            if sensitivity is not None:
                slope = rest[-1] if precise is not None else 2 * rest[-1]
                most = true.abs().add_(rms).mul_(_MAX_EPSILONS * per_slope)
                moved = torch.minimum(slope * per_slope, most).clamp_(min=slope * min(per_slope, 2.0**-14))
                allowed = allowed + moved if precise is not None else torch.maximum(allowed, moved)
            error = (have - true).abs_()
            good = (error <= allowed) & true.isfinite()
            if not good.all():
                good |= (have == want) | (have.isnan() & want.isnan())
            errors.add(good.logical_not_(), error, have, want)
        return errors


def _is_finite(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.half() if tensor.itemsize == 1 else tensor).isfinite()


def _unequal(got: torch.Tensor, reference: torch.Tensor) -> ErrorCounter:
    errors = ErrorCounter(got.shape)
    for have, want in _chunks(got, reference):
        differs = (have != want) & ~(have.isnan() & want.isnan())
        errors.add(differs, (have.double() - want.double()).abs(), have, want)
    return errors


def _decoded(tensor: torch.Tensor) -> torch.Tensor:
    """Coded floats as float32, and other tensors as they are. The two fp4 values of a byte get a new axis."""
    if tensor.dtype is torch.float4_e2m1fn_x2:
        codes = tensor.view(torch.uint8).int()
        values = torch.tensor([*_FP4, *(-value for value in _FP4)], dtype=torch.float32, device=tensor.device)
        return values[torch.stack([codes & 15, codes >> 4], -1)]
    return tensor.float() if tensor.is_floating_point() else tensor


class PreciseReference:
    """The reference's float outputs in higher precision, and the sensitivity of each element.

    `values` is empty if the reference runs in no higher precision. `sensitivity` is measured a few jittered
    runs at a time, by `refine`, since most right outputs pass long before the last run.
    """

    def __init__(
        self, evaluate: Callable[[Arguments], Parts], arguments: Arguments, reference: Parts
    ) -> None:
        self._evaluate, self._arguments = evaluate, arguments
        self._floats = {n: v for n, v in reference.items() if torch.is_tensor(v) and is_inexact(v.dtype)}
        self._runs = 0
        self.is_all_float64 = False  # Whether the reference as written already uses nothing but float64.
        self.values: dict[str, torch.Tensor] = {}
        self.sensitivity: dict[str, torch.Tensor] = {}
        self._precisions = [precision for precision in _JITTER if self._floats and self._fits(precision)]
        self._start()

    def refine(self) -> bool:
        """Doubles the number of jittered runs, or returns False if all have been made.

        The sensitivity only grows with more runs, so an output that has passed would pass again.
        """
        if self._runs >= _JITTERED_RUNS or not self.values:
            return False
        try:
            for run in range(self._runs, max(2, 2 * self._runs)):
                self._add_jittered_run(run)
                self._runs += 1
        except Exception as error:
            self._drop_precision(error)
            self._start()
        return True

    def _fits(self, precision: torch.dtype) -> bool:
        """Whether the device has the memory for runs in this precision."""

        def elements(value: object) -> int:
            return sum(t.untyped_storage().nbytes() // t.itemsize for _, t in dense_tensors(value))

        need = (3 * elements(self._arguments) + 6 * elements(self._floats)) * precision.itemsize
        return need < free_memory(device_of(self._arguments)) * 0.7

    def _start(self) -> None:
        """Computes `values` in the highest remaining precision in which the reference runs."""
        self.values, self.sensitivity, self._runs = {}, {}, 0
        while self._precisions and not self.values:
            try:
                self.values = self._run(0.0, 0)
            except Exception as error:
                self._drop_precision(error)

    def _drop_precision(self, error: Exception) -> None:
        log.info("The reference does not run in %s: %s", self._precisions.pop(0), error)
        self.is_all_float64 = False

    def _run(self, jitter: float, seed: int) -> dict[str, torch.Tensor]:
        """Runs the reference on widened inputs, with random relative errors whose RMS is `jitter`."""
        precision = self._precisions[0]
        jittered = functools.partial(_Noise(seed).add, jitter)

        def widen_and_jitter(flat: torch.Tensor) -> torch.Tensor:
            mode.has_widened |= _wider(flat.dtype, precision) != flat.dtype
            wide = flat.to(_wider(flat.dtype, precision), copy=True)
            return jittered(wide) if jitter else wide

        # A gradient's terms often cancel whatever the inputs are, so only jitter in those terms shows
        # what rounding does. Half of the runs go without it, since the backward of `max` tests for equality.
        mode = _WidenFloats(precision, jittered if jitter and seed % 2 else None)
        arguments = copy_arguments(self._arguments, widen_and_jitter)
        with mode:
            parts = self._evaluate(arguments)
        self.is_all_float64 = precision is torch.float64 and not mode.has_widened
        if any(parts[name].shape != value.shape for name, value in self._floats.items()):
            raise ValueError("the shape of its result changes")
        return {name: parts[name] for name in self._floats}

    def _add_jittered_run(self, seed: int) -> None:
        """Adds one run's slopes to the sensitivity, which is their RMS once all runs are in."""
        jitter = _JITTER[self._precisions[0]]
        slopes = self._slopes(jitter, seed)
        if any(_is_steep(slopes[name], value) for name, value in self.values.items()):
            # A real slope is the same at a finer jitter. A step vanishes, or grows as the jitter shrinks.
            for name, fine in self._slopes(jitter / 16, seed).items():
                coarse = slopes[name]
                slopes[name] = torch.where(fine < 4 * coarse, torch.minimum(coarse, 2 * fine), 0.0)
        for name, slope in slopes.items():
            slope /= _JITTERED_RUNS**0.5
            so_far = self.sensitivity.get(name)
            self.sensitivity[name] = slope if so_far is None else slope.hypot_(so_far)

    def _slopes(self, jitter: float, seed: int) -> dict[str, torch.Tensor]:
        """How far each element moves in one jittered run, divided by the jitter."""
        moved = self._run(jitter, seed)
        return {n: (moved[n] - v).abs_().div_(jitter).nan_to_num_(0.0, 0.0) for n, v in self.values.items()}


def voter_sensitivity(
    run_twice: Callable[[Arguments], Sequence[Parts]], arguments: Arguments, parts: Parts, *, tf32: bool
) -> dict[str, torch.Tensor]:
    """The sensitivity of each float in the `parts` that a config gave. Empty if it cannot be measured.

    Only the least precise inputs get the whole jitter. Rounding a bfloat16 operand says nothing of what
    happens to a float32 exponent beside it.
    """
    floats = {n: v for n, v in parts.items() if torch.is_tensor(v) and is_inexact(v.dtype)}
    inputs, outputs = (
        {t.dtype: torch.finfo(t.dtype).eps for _, t in dense_tensors(each) if _can_jitter(t)}
        for each in (arguments, floats)
    )
    if not inputs:
        return {}
    coarsest = max((inputs | outputs).values())
    least = _VOTER_JITTER * (2.0**-36 if coarsest < 2.0**-36 else 2.0**-14)
    jitter = max(least, _VOTER_JITTER * max(coarsest, 2.0**-8 * tf32))

    def jittered(noise: _Noise, flat: torch.Tensor) -> torch.Tensor:
        if flat.dtype not in inputs:
            return flat.clone()
        return noise.add(jitter if inputs[flat.dtype] == max(inputs.values()) else least, flat)

    moved = {name: torch.zeros_like(value, dtype=_working_dtype(value)) for name, value in floats.items()}
    unsteady = {name: zeros.clone() for name, zeros in moved.items()}
    try:
        for seed in range(_VOTER_ROUNDS):
            runs = run_twice(copy_arguments(arguments, functools.partial(jittered, _Noise(seed))))
            for name, value in floats.items():
                first, second = (run[name].to(moved[name].dtype) for run in runs)
                moved[name].hypot_((first - value.to(first.dtype)).nan_to_num_(0.0, 0.0, 0.0))
                unsteady[name].clamp_(min=(first - second).abs_().nan_to_num_(0.0))
    except Exception as error:
        log.info("A voter does not run on jittered inputs: %s", error)
        return {}
    # What moves while the inputs stay the same is a race or garbage, and must not excuse anything.
    steady = {name: moved[name].div_(_VOTER_ROUNDS**0.5).sub_(unsteady[name]) for name in floats}
    return {name: each.clamp_(min=0.0).div_(jitter).nan_to_num_(0.0, 0.0) for name, each in steady.items()}


def _can_jitter(tensor: torch.Tensor) -> bool:
    """One step of an fp8 value is far more than any rounding of its products."""
    return is_inexact(tensor.dtype) and tensor.itemsize > 1


class _Noise:
    """Repeatable random errors, which leave the generators of the process alone."""

    def __init__(self, seed: int) -> None:
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0x5EED + seed))

    def add(self, jitter: float, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a tensor, with relative errors whose RMS is `jitter`."""
        noise = torch.empty_like(tensor, dtype=torch.float32)
        noise.uniform_(-1, 1, generator=self._generator(tensor.device))
        moved = torch.addcmul(tensor, tensor, noise, value=jitter * 3**0.5).to(tensor.dtype)
        return torch.where(tensor.isinf(), tensor, moved, out=moved)


def _is_steep(slope: torch.Tensor, value: torch.Tensor) -> bool:
    size = value.abs().nan_to_num_(0.0, 0.0)
    return bool((slope > size.add_(size.mean()).mul_(_STEEP)).any())


class _WidenFloats(DispatchMode):
    """Widens the floats of every op. Widening only the arguments would miss the reference's own casts.

    `jitter` is applied to the operands of the ops of a backward pass.
    """

    def __init__(self, precision: torch.dtype, jitter: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
        super().__init__()
        self._precision, self._jitter = precision, jitter
        self.has_widened = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cast = func is torch.ops.aten.view.dtype and args[0].dtype != args[1]
        if is_cast and (is_inexact(args[0].dtype) or is_inexact(args[1])):
            raise TypeError("the reference reinterprets bits")
        if func.is_view:
            return func(*args, **(kwargs or {}))
        # An in-place op must write to the original tensor, not to a widened copy.
        kept = args[:1] if func._schema.is_mutable else ()
        rest, kwargs = tree_map(self._widen, (args[len(kept) :], kwargs or {}))
        if self._jitter and torch._C._current_graph_task_id() != -1:
            rest = tree_map_only(_is_plain_float, self._jitter, rest)
        return tree_map(lambda made: made if kept else self._widen(made), func(*kept, *rest, **kwargs))

    def _widen(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or (wide := _wider(dtype, self._precision)) == dtype:
            return value
        self.has_widened = True
        return value.to(wide) if isinstance(value, torch.Tensor) else wide


def _is_plain_float(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and is_inexact(value.dtype)


def _wider(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    wide = _COMPLEX[precision] if dtype.is_complex else precision if is_inexact(dtype) else dtype
    return wide if wide.itemsize > dtype.itemsize else dtype


def mask_threshold(tensor: torch.Tensor) -> float:
    """The magnitude from which elements are taken for a mask, such as -1e9. Infinite if there is no mask.

    A mask's elements are all nearly the same size, and far larger than the others.
    """

    def largest(limit: float) -> float:
        sizes = _magnitudes_below(tensor, limit)
        return max((float(size.max()) for size in sizes if size.numel()), default=0.0)

    top = largest(math.inf)
    return 0.9 * top if 0 < 8 * largest(0.9 * top) < top else math.inf


def _typical_size(tensor: torch.Tensor) -> float:
    """The RMS of the elements, where a mask and anything that is not finite count as zero."""
    sizes = _magnitudes_below(tensor, mask_threshold(tensor))
    norm = math.hypot(*(float(torch.linalg.vector_norm(size, dtype=torch.float64)) for size in sizes))
    return norm / math.sqrt(max(tensor.numel(), 1)) if math.isfinite(norm) else 0.0


def _magnitudes_below(tensor: torch.Tensor, limit: float) -> Iterator[torch.Tensor]:
    for (chunk,) in _chunks(tensor):
        size = chunk.to(_working_dtype(tensor)).abs()
        yield torch.where(size < limit, size, 0.0)


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors), strict=True)


def _working_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32
