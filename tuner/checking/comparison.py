"""The built-in comparison. docs/checks.md gives the rule and its limits."""

from collections.abc import Callable

import torch

from veritune.tuner.checking.copies import same_bits
from veritune.tuner.checking.evidence import Mismatch, Tally, expect_like
from veritune.tuner.checking.scale import pieces, typical_size
from veritune.tuner.checking.truth import Parts, Truth

# However sensitive an element is, 16-bit rounding may move it by no more than this many epsilons of its size.
_MOST_EPSILONS = 32


class Expected:
    """A reference's result. `truth` is called at most once, and only if some result needs it."""

    def __init__(
        self, parts: Parts, truth: Callable[[], Truth] | None, *, tf32: bool, input_eps: float
    ) -> None:
        self._parts, self._make_truth, self._tf32, self._input_eps = parts, truth, tf32, input_eps
        self._truth: Truth | None = None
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

    def _differences(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> Tally:
        tally = Tally(got.shape)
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

    def _by_the_rule(self, name: str, got: torch.Tensor, reference: torch.Tensor) -> Tally:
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

        tally = Tally(got.shape)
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
