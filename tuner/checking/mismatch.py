"""The errors that a check raises, and their evidence: which output, how many elements, and the worst one."""

import math

import torch

from veritune.storage.values import Shape, at_shape
from veritune.tuner.scope.arguments import dtype_of


class Mismatch(AssertionError):
    """A run was wrong. `what` names the fault, and `detail` gives the values that show it."""

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(f"{what}; {detail}" if detail else what)
        self.what, self.detail = what, detail
        self.is_backward = False  # Whether the run is right without its backward pass.

    def at(self, shape: Shape | None) -> str:
        """The sentence for a rejection, with the shape on which the run was wrong."""
        return self.what + at_shape(shape) + (f"; {self.detail}." if self.detail else ".")


class Outvoted(Mismatch):
    """A run's output differs from that of most configs. It may be they that are wrong."""


class Unchecked(Exception):
    """A shape's arguments or its expected output cannot be made, so no config can be checked on it."""


def expect_like(name: str, got: object, expected: torch.Tensor) -> None:
    """Raises a `Mismatch` unless `got` is a tensor with the shape, dtype and device of `expected`."""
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


def expect_none(
    what: str, bad: torch.Tensor, error: torch.Tensor, got: torch.Tensor, expected: torch.Tensor | str
) -> None:
    """Raises a `Mismatch` if any element is `bad`, and shows the one with the largest `error`."""
    errors = ErrorCounter(got.shape)
    errors.add(bad, error, got, expected)
    errors.expect_none(what)


class ErrorCounter:
    """Counts the bad elements of a tensor that is compared chunk by chunk, and remembers the worst."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape
        self.count = self._seen = 0
        self._worst = -1.0, 0, ""  # its error, its flat index, and its values in words

    def add(
        self, bad: torch.Tensor, error: torch.Tensor, got: torch.Tensor, expected: torch.Tensor | str
    ) -> None:
        """Takes the next chunk in row-major order. `expected` holds its right values, or describes them."""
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
        """Raises a `Mismatch` if any element was bad."""
        if not self.count:
            return
        _, flat, values = self._worst
        index: list[int] = []
        for size in reversed(self._shape):
            flat, place = divmod(flat, size)
            index.insert(0, place)
        raise Mismatch(
            f"{what} in {self.count} of {self._shape.numel()} elements", f"worst at {index}: {values}"
        )


def _got_and_expected(got: object, expected: object) -> str:
    """Both values, with enough digits to tell them apart."""
    for digits in (6, 9, 17):
        have, want = (
            f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in (got, expected)
        )
        if have != want:
            break
    return f"got {have}, expected {want}"
