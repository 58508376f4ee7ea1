"""A comparison for top-k kernels, whose right answers differ in ties and in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from veritune.tuner.checking.comparison import ordinary_limit
from veritune.tuner.checking.mismatch import ErrorCounter, expect_like
from veritune.tuner.declare.call import tensors_in

# A relative tolerance, and the size that it is relative to where a value is smaller.
_Slack = tuple[float, Any]
_EXACT: _Slack = (0.0, 0.0)


@dataclass(frozen=True)
class _TopK:
    scores: Callable[..., torch.Tensor] | None
    dim: int | Callable[..., int]
    ordered: bool
    largest: bool | Callable[..., bool]

    def __call__(self, got: Any, expected: Any, args: tuple[Any, ...]) -> None:
        values, indices = _pair(got, "the kernel")
        expected_values, expected_indices = _pair(expected, "the reference")
        expect_like("output 0 (the values)", values, expected_values)
        if indices.shape != expected_indices.shape or indices.itemsize < min(4, expected_indices.itemsize):
            expect_like("output 1 (the indices)", indices, expected_indices)
        if values.numel() == 0:
            return
        dim = self.dim(*args) if callable(self.dim) else self.dim
        largest = self.largest(*args) if callable(self.largest) else self.largest
        scores = tensors_in(args)[0] if self.scores is None else self.scores(*args)
        slack = _EXACT if self.scores is None else _rounding(scores, values.dtype, dim)
        if values.dtype.itemsize == 1 and values.is_floating_point():  # fp8 can neither sort nor gather
            values, expected_values, scores = values.float(), expected_values.float(), scores.float()

        in_order = values.sort(dim, descending=largest).values
        _expect_close(
            "output 0 (the values, sorted)",
            in_order,
            expected_values.sort(dim, descending=largest).values,
            slack,
        )
        if self.ordered:
            _expect_close("output 0 (the values, which must be in order)", values, in_order, _EXACT)

        size = scores.shape[dim]
        indices = indices.long()
        _expect_none(
            "output 1 (the indices) is out of range",
            (indices < 0) | (indices >= size),
            indices,
            f"0 to {size - 1}",
        )
        ascending, places = indices.sort(dim)
        again = ascending.diff(dim=dim, prepend=ascending.narrow(dim, 0, 1) - 1) == 0
        repeats = torch.zeros_like(again).scatter(dim, places, again)
        _expect_none("output 1 (the indices) repeats an index", repeats, indices, "each index once")
        _expect_close(
            "output 1 (the indices) does not point at its values: the score there",
            scores.gather(dim, indices),
            values,
            slack,
        )


def compare_topk(
    scores: Callable[..., torch.Tensor] | None = None,
    *,
    dim: int | Callable[..., int] = -1,
    largest: bool | Callable[..., bool] = True,
    ordered: bool = False,
) -> Callable[[Any, Any, Any], None]:
    """Makes a `compare` for a kernel that returns (values, indices).

    The values must be the reference's, in any order unless `ordered`. The indices must be distinct and point
    at their values, so ties may break either way.

    Args:
        scores: A function of the kernel's arguments that computes the tensor which is selected from; values
            may then differ from it by rounding. Left out, it is the first tensor argument, matched exactly.
        dim: The axis of the selection, or a function of the kernel's arguments that gives it.
        largest: Whether `ordered` means descending, or a function that gives that.
        ordered: Whether the values must be sorted.
    """
    return _TopK(scores, dim, ordered, largest)


def _pair(result: Any, who: str) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = tensors_in(result)
    if len(tensors) != 2 or tensors[1].is_floating_point():
        found = ", ".join(str(tensor.dtype) for tensor in tensors) or "no tensors"
        raise AssertionError(f"{who} must return values and integer indices, and returned {found}")
    return tensors[0], tensors[1]


def _rounding(scores: torch.Tensor, dtype: torch.dtype, dim: int) -> _Slack:
    """How far computed scores may differ: by another order of summation, and by the result's own rounding."""
    if not dtype.is_floating_point:
        return _EXACT
    sizes = scores.abs().nan_to_num_(0.0, 0.0, 0.0)
    largest = sizes.masked_fill_(sizes >= ordinary_limit(scores), 0.0).amax(dim, keepdim=True).double()
    return max(torch.finfo(dtype).eps, 2.0**-16 if dtype.itemsize < 8 else 2.0**-40), largest


def _expect_close(what: str, got: torch.Tensor, expected: torch.Tensor, slack: _Slack) -> None:
    error = (got.double() - expected.double()).abs()
    same = (got == expected) | (got.isnan() & expected.isnan())
    close = (
        same | (error <= slack[0] * expected.double().abs().nan_to_num_(0.0, 0.0).clamp_(min=slack[1]))
        if got.is_floating_point()
        else same
    )
    tally = ErrorCounter(got.shape)
    tally.add(~close, error, got, expected)
    tally.expect_none(f"{what} differs")


def _expect_none(what: str, bad: torch.Tensor, got: torch.Tensor, expected: str) -> None:
    tally = ErrorCounter(got.shape)
    tally.add(bad, bad.double(), got, expected)
    tally.expect_none(what)
