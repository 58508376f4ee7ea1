"""Saying what was wrong with a run: which result, how many elements, and the worst of them."""

import math
from dataclasses import dataclass, field

import torch

from veritune.tuner.scope.layout import dtype_of


class Unchecked(Exception):
    """A shape has no call, or no right answer, so nothing is known of any config there."""


class Mismatch(AssertionError):
    """A run was wrong. `what` and `detail` stand on either side of the shape in a rejection."""

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(f"{what}; {detail}" if detail else what)
        self.what, self.detail = what, detail

    def at(self, shape: str) -> str:
        return self.what + (f" at {shape}" if shape else "") + (f"; {self.detail}." if self.detail else ".")


def expect_like(name: str, got: object, expected: torch.Tensor) -> None:
    if not isinstance(got, torch.Tensor):
        raise Mismatch(f"{name} is no tensor", f"got {type(got).__name__}")
    if got.shape != expected.shape:
        raise Mismatch(
            f"{name} has the wrong shape", f"got {tuple(got.shape)}, expected {tuple(expected.shape)}"
        )
    if got.dtype != expected.dtype:
        raise Mismatch(f"{name} has the wrong dtype", f"got {dtype_of(got)}, expected {dtype_of(expected)}")
    if got.device != expected.device:
        raise Mismatch(f"{name} is on the wrong device", f"got {got.device}, expected {expected.device}")


@dataclass
class ErrorCounter:
    """Counts the bad elements of a tensor that is compared piece by piece, in row-major order."""

    shape: torch.Size
    count: int = 0
    _seen: int = 0
    _worst: tuple[float, int, str] = field(default=(-1.0, 0, ""))

    def add(
        self, bad: torch.Tensor, error: torch.Tensor, got: torch.Tensor, expected: torch.Tensor | str
    ) -> None:
        if count := int(bad.sum()):
            self.count += count
            errors = torch.where(bad, error.nan_to_num(math.inf, math.inf), -1.0).reshape(-1)
            at = int(errors.argmax())
            if (worst := float(errors[at])) > self._worst[0]:
                have = got.reshape(-1)[at].item()
                want = expected if isinstance(expected, str) else expected.reshape(-1)[at].item()
                self._worst = worst, self._seen + at, _got_and_expected(have, want)
        self._seen += bad.numel()

    def expect_none(self, what: str) -> None:
        if not self.count:
            return
        _, flat, values = self._worst
        index: list[int] = []
        for size in reversed(self.shape):
            flat, place = divmod(flat, size)
            index.insert(0, place)
        raise Mismatch(
            f"{what} in {self.count} of {self.shape.numel()} elements", f"worst at {index}: {values}"
        )


def _got_and_expected(got: object, expected: object) -> str:
    for digits in (6, 9, 17):
        have, want = (
            f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in (got, expected)
        )
        if have != want:
            break
    return f"got {have}, expected {want}"
