"""The reference again in higher precision, and how sensitive each element of it is to rounding."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from veritune.tuner.checking.copies import copy_arguments
from veritune.tuner.checking.modes import Mode
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.arguments import device_of, tensors_in
from veritune.tuner.scope.devices import free_memory

log = logging.getLogger("veritune")

Parts = dict[str, Any]
_RUNS = 16
_JITTER = {torch.float64: 2.0**-16, torch.float32: 2.0**-12}
_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}
# A change this many times an element's own size may be a step, such as floor() has, and is looked at again.
_STEEP = 32


def _wider(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    wide = _COMPLEX[precision] if dtype.is_complex else precision if dtype.is_floating_point else dtype
    return wide if wide.itemsize > dtype.itemsize else dtype


class _Promoted(Mode):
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


class Truth:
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


def _is_steep(slope: torch.Tensor, value: torch.Tensor) -> bool:
    size = value.abs().nan_to_num_(0.0, 0.0)
    return bool((slope > size.add_(size.mean()).mul_(_STEEP)).any())
