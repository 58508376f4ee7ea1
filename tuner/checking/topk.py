"""The comparison for top-k kernels, whose right outputs can differ in their order and in how ties break."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from veritune.tuner.checking.comparison import mask_threshold
from veritune.tuner.checking.mismatch import expect_like, expect_none
from veritune.tuner.declare.call import tensors_in

# A relative tolerance, and the least magnitude to which it is applied.
_Tolerance = tuple[float, Any]
_EXACT: _Tolerance = (0.0, 0.0)


def compare_topk(
    scores: Callable[..., torch.Tensor] | None = None,
    *,
    dim: int | Callable[..., int] = -1,
    largest: bool | Callable[..., bool] = True,
    ordered: bool = False,
) -> Callable[[Any, Any, Any], None]:
    """Makes a `compare` function for a top-k kernel, which returns `(values, indices)`.

    The values must equal the reference's. The indices must be distinct and point at their values, so ties may
    break either way.

    Args:
        scores: A function of the kernel's arguments that computes the tensor to select from. The values may
            then differ from it by rounding. By default the first tensor argument is used, and must match
            exactly.
        dim: The axis to select along, or a function of the kernel's arguments that returns it.
        largest: Whether sorted values are in descending order, or a function of the kernel's arguments that
            says so.
        ordered: Whether the values must be sorted. Otherwise any order passes.
    """
    return _TopK(scores, dim, ordered, largest)


def selection_axis(compare: object, args: tuple[Any, ...]) -> int | None:
    """The axis along which a kernel with this `compare` selects. None unless it is a top-k."""
    if not isinstance(compare, _TopK):
        return None
    return compare.dim(*args) if callable(compare.dim) else compare.dim


@dataclass(frozen=True)
class _TopK:
    """The `compare` that `compare_topk` makes.

    The names of this class and its fields are hashed into the judges of stored entries, so they must stay.
    """

    scores: Callable[..., torch.Tensor] | None
    dim: int | Callable[..., int]
    ordered: bool
    largest: bool | Callable[..., bool]

    def __call__(self, got: Any, expected: Any, args: tuple[Any, ...]) -> None:
        values, indices = _values_and_indices(got, "the kernel")
        expected_values, expected_indices = _values_and_indices(expected, "the reference")
        expect_like("output 0 (the values)", values, expected_values)
        if indices.shape != expected_indices.shape or indices.itemsize < min(4, expected_indices.itemsize):
            expect_like("output 1 (the indices)", indices, expected_indices)
        if values.numel() == 0:
            return
        dim = self.dim(*args) if callable(self.dim) else self.dim
        largest = self.largest(*args) if callable(self.largest) else self.largest
        scores = tensors_in(args)[0] if self.scores is None else self.scores(*args)
        tolerance = _EXACT if self.scores is None else _score_tolerance(scores, values.dtype, dim)
        if values.dtype.itemsize == 1 and values.is_floating_point():  # Torch cannot sort or gather fp8.
            values, expected_values, scores = values.float(), expected_values.float(), scores.float()

        in_order = values.sort(dim, descending=largest).values
        _expect_close(
            "output 0 (the values, sorted)",
            in_order,
            expected_values.sort(dim, descending=largest).values,
            tolerance,
        )
        if self.ordered:
            _expect_close("output 0 (the values, which must be in order)", values, in_order, _EXACT)

        size = scores.shape[dim]
        indices = indices.long()
        outside = (indices < 0) | (indices >= size)
        expect_none(
            "output 1 (the indices) is out of range", outside, outside.double(), indices, f"0 to {size - 1}"
        )
        ascending, places = indices.sort(dim)
        again = ascending.diff(dim=dim, prepend=ascending.narrow(dim, 0, 1) - 1) == 0
        repeats = torch.zeros_like(again).scatter(dim, places, again)
        expect_none(
            "output 1 (the indices) repeats an index", repeats, repeats.double(), indices, "each index once"
        )
        _expect_close(
            "output 1 (the indices) does not point at its values: the score there",
            scores.gather(dim, indices),
            values,
            tolerance,
        )


def _values_and_indices(result: Any, who: str) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = tensors_in(result)
    if len(tensors) != 2 or tensors[1].is_floating_point():
        found = ", ".join(str(tensor.dtype) for tensor in tensors) or "no tensors"
        raise AssertionError(f"{who} must return values and integer indices, and returned {found}")
    return tensors[0], tensors[1]


def _score_tolerance(scores: torch.Tensor, dtype: torch.dtype, dim: int) -> _Tolerance:
    """How far computed scores may differ, given another order of summation and rounding to `dtype`."""
    if not dtype.is_floating_point:
        return _EXACT
    sizes = scores.abs().nan_to_num_(0.0, 0.0, 0.0)
    largest = sizes.masked_fill_(sizes >= mask_threshold(scores), 0.0).amax(dim, keepdim=True).double()
    return max(torch.finfo(dtype).eps, 2.0**-16 if dtype.itemsize < 8 else 2.0**-40), largest


def _expect_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: _Tolerance) -> None:
    error = (got.double() - expected.double()).abs()
    close = (got == expected) | (got.isnan() & expected.isnan())
    if got.is_floating_point():
        relative, least = tolerance
        close = close | (error <= relative * expected.double().abs().nan_to_num_(0.0, 0.0).clamp_(min=least))
    expect_none(f"{what} differs", ~close, error, got, expected)
