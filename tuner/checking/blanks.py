"""Finds out whether a call's values could show that a config is wrong, and makes values that can.

A blank is an argument that hides faults: a tensor of one value throughout, of uninitialised memory or of no
elements, a number that is zero, or a scale that is one. Blank data can be refilled with random values. Blank
indices, offsets and lengths cannot, since only the caller knows what real ones are like. Indices that are the
identity can be shuffled, as that keeps them in range.
"""

import contextlib
import enum
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from veritune.storage.wording import listing
from veritune.tuner.checking.copies import copy_arguments, dense_tensors, is_float, same_bits, without_repeats
from veritune.tuner.checking.reference import Output
from veritune.tuner.declare.call import Arguments, Path, label, leaves, map_leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.arguments import Layout

_SAMPLE = 4096  # Most tensors are seen not to be blank from about so many of their elements.
_GROWN = 67  # The size that an empty axis is given: odd, and more than a small block.
_EMPTY: Path = ()  # Stands for all the empty tensors. Their sizes must match, so they grow together.


class Fill(enum.Enum):
    """A kind of random values. The later kinds show fewer faults, and more kernels take them."""

    WIDE = enum.auto()  # both signs, and magnitudes from 2^-8 to 2^12
    NORMAL = enum.auto()
    SCALED = enum.auto()  # between a half and the whole of the old value, or of 1
    BINARY = enum.auto()  # zeros and ones, as in a mask
    SHUFFLED = enum.auto()  # the old values in another order


Fills = Mapping[Path, Fill]
Choices = dict[Path, tuple[Fill, ...]]  # The kinds to try for each argument, in order.
_ANY = (Fill.NORMAL, Fill.SCALED, Fill.BINARY)


class Blanks:
    """The blanks among a call's arguments. A number or an empty axis that the shape records is not one."""

    def __init__(self, declaration: Declaration, arguments: Arguments) -> None:
        self._declaration, self._arguments = declaration, arguments
        read = {name: value for name, value in arguments.items() if name not in declaration.unread}
        tensors = {path: without_repeats(t) for path, t in dense_tensors(read) if t.numel()}
        self._empty = [path for path, tensor in dense_tensors(read) if not tensor.numel()]
        # Beside floats, integers of more than a byte are taken for indices. Alone, the largest are data.
        self._has_floats = any(map(is_float, tensors.values()))
        most = math.inf if self._has_floats else max((t.numel() for t in tensors.values()), default=0)
        self._data = {p: t for p, t in tensors.items() if is_float(t) or t.itemsize == 1 or t.numel() == most}
        self._indices = {p: t for p, t in tensors.items() if p not in self._data and not self._is_state(p)}
        writable = {p: t for p, t in self._data.items() if Layout.of(t).density != "overlapping"}
        self._writable = list(writable)
        self._constant = {path: tensor for path, tensor in writable.items() if _is_blank(tensor)}
        self._blank_indices = [p for p, t in self._indices.items() if _is_zero(t) or _is_padding(t)]
        # Offsets must stay sorted. They have one element more than any axis, so they are not among these.
        sizes = {size for tensor in self._data.values() for size in tensor.shape if size > 1}
        lists = {path: tensor for path, tensor in self._indices.items() if tensor.numel() > 1}
        lone = lists if len(lists) == 1 else {}  # Several must agree, as an MoE's experts and its slots do.
        self._identities = [p for p, t in lone.items() if t.numel() in sizes and _is_identity(t)]
        numbers = {path: leaf for path, leaf in leaves(read) if _is_blank_number(leaf)}
        self._numbers = {p: n for p, n in numbers.items() if self._keeps_shape(_lifted(arguments, [p]))}

    def __bool__(self) -> bool:
        return any([self._constant, self._empty, self._blank_indices, self._identities, self._numbers])

    def is_flat(self, output: Output) -> bool:
        """Whether each part of the output has all its rows alike, or is an argument left as it was."""
        parts = _tensors_of(output)
        return bool(parts) and all(_has_equal_rows(part) or self._is_unchanged(part) for part in parts)

    def stages(self, output: Output, evaluate: Callable[[Arguments], Output]) -> list[Choices]:
        """What to refill: first the blanks, and then, for an output that is still flat, all of the data."""
        is_flat = self.is_flat(output)
        blanks: Choices = {
            path: (Fill.SCALED,) for path, each in self._numbers.items() if type(each) is float
        }
        blanks |= dict.fromkeys(self._identities, (Fill.SHUFFLED,))
        for path, tensor in self._constant.items():
            if self._is_state(path) and self._is_accumulator(path, output, evaluate):
                continue
            if tensor.dtype is torch.bool:
                blanks[path] = (Fill.BINARY,)
            elif is_flat or not is_float(tensor) or _is_void(tensor):
                blanks[path] = _ANY
            else:  # Beside real data, a config may rely on ones being a mask, or on a constant's sign.
                may_be_mask = _first(tensor) == 1 and tensor.numel() > 1
                blanks[path] = (Fill.BINARY, Fill.SCALED) if may_be_mask else (Fill.SCALED,)
        if self._empty and not is_flat:
            with contextlib.suppress(RuntimeError):  # They may be too large, or of a dtype with no values.
                if self._keeps_shape(refill(self._declaration, self._arguments, {_EMPTY: Fill.NORMAL}, 0)):
                    blanks[_EMPTY] = (Fill.NORMAL,)
        floats = [path for path in self._writable if is_float(self._data[path])]
        return [blanks, dict.fromkeys(self._writable, (Fill.NORMAL,)), dict.fromkeys(floats, (Fill.WIDE,))]

    def why_blind(self, output: Output, evaluate: Callable[[Arguments], Output]) -> str | None:
        """Why the output could not show a config's fault, as a clause. None if it could.

        A flat output is no reason by itself, since a kernel may only fill a tensor.
        """
        if not self.is_flat(output):
            return self._hidden_work(output, evaluate)
        parts = [part for part in _tensors_of(output) if part.numel()]
        if not parts:
            return "the output has no elements"
        if all(map(self._is_unchanged, parts)):
            return "the call changes nothing"
        if self._data and all(is_float(part) and _values(part).isnan().all() for part in parts):
            return "the output is all NaN"
        void = [path for path, t in self._constant.items() if not self._is_state(path) and _is_void(t)]
        indices = [path for path, tensor in self._indices.items() if self._has_floats or _is_constant(tensor)]
        if blamed := self._empty or indices or void:
            what = "no elements" if self._empty else "these values"
            return f"with {what} in {names_of(blamed)}, every row of the output is the same"
        return self._hidden_work(output, evaluate)

    def _hidden_work(self, output: Output, evaluate: Callable[[Arguments], Output]) -> str | None:
        """Sets integers that are zero to one, to see whether they have kept the kernel from its work."""

        def differs(arguments: Arguments, before: Output) -> bool:
            return not _agree(evaluate(arguments), before)

        def reaches(path: Path, arguments: Arguments, before: Output) -> bool:
            return differs(refill(self._declaration, arguments, {path: Fill.NORMAL}, -1), before)

        # A kernel that refuses a one there has no other work to do.
        for path in self._blank_indices:
            with contextlib.suppress(Exception):
                if self._indices[path].numel() > 1 and differs(_lifted(self._arguments, [path]), output):
                    what = _first(self._indices[path]) or "zeros"
                    return f"{names_of([path])} is all {what}, and indices or lengths cannot be made up"
        zeros = [*self._blank_indices, *(path for path, each in self._numbers.items() if type(each) is int)]
        for path in (path for path in self._writable if zeros and not self._is_state(path)):
            with contextlib.suppress(Exception):
                if not reaches(path, self._arguments, output):
                    lifted = _lifted(self._arguments, zeros)
                    if reaches(path, lifted, evaluate(lifted)):
                        return (
                            f"with zero in {names_of(zeros)}, {names_of([path])} has no effect on the output"
                        )
        return self._why_a_copy(output, evaluate, zeros)

    def _why_a_copy(
        self, output: Output, evaluate: Callable[[Arguments], Output], zeros: list[Path]
    ) -> str | None:
        """Blames a count of zero, or indices with no elements, if the output only repeats arguments."""
        parts, given = _tensors_of(output), dict(dense_tensors(self._arguments))
        if not parts or not all(any(same_bits(part, given[path]) for path in self._data) for part in parts):
            return None
        if empty := [path for path in self._empty if not is_float(given[path]) and given[path].itemsize > 1]:
            return f"with no elements in {names_of(empty)}, the output is a copy of an argument"
        with contextlib.suppress(Exception):
            lifted = evaluate(_lifted(self._arguments, zeros)) if zeros else output
            pairs = zip(parts, _tensors_of(lifted), strict=True)
            # A kernel that does copy, from an offset, now gives fewer elements or reads the poison behind.
            is_in_range = share_not_finite(lifted) <= share_not_finite(output)
            if is_in_range and any(a.shape == b.shape and not same_bits(a, b) for a, b in pairs):
                return f"with zero in {names_of(zeros)}, the output is a copy of an argument"
        return None

    def _is_accumulator(self, path: Path, output: Output, evaluate: Callable[[Arguments], Output]) -> bool:
        """Whether an argument is only added to or overwritten. Configs may rely on how it was filled."""
        arguments = refill(self._declaration, self._arguments, {path: Fill.NORMAL}, -1)
        added = _values(dict(dense_tensors(arguments))[path]) - _values(self._constant[path])

        def only_adds(new: torch.Tensor, old: torch.Tensor) -> bool:
            eps = max(torch.finfo(old.dtype).eps, 2.0**-16) if is_float(old) else 0.0
            change, rounding = _values(new) - _values(old), 4 * eps * (_values(old).abs() + 4)
            has_changed = change.abs() > rounding
            if change.shape == added.shape:
                has_changed &= (change - added).abs() > rounding
            return not has_changed.any()

        try:
            return all(map(only_adds, _tensors_of(evaluate(arguments)), _tensors_of(output)))
        except Exception:
            return True

    def _is_state(self, path: Path) -> bool:
        return path[0] in self._declaration.mutates

    def _is_unchanged(self, part: torch.Tensor) -> bool:
        before = dense_tensors([self._arguments[name] for name in self._declaration.mutates])
        return any(same_bits(part, tensor) for _, tensor in before)

    def _keeps_shape(self, arguments: Arguments) -> bool:
        """Whether the entry for this call would serve those arguments too."""
        try:
            return self._declaration.shape_of(arguments) == self._declaration.shape_of(self._arguments)
        except Exception:
            return False


def refill(declaration: Declaration, arguments: Arguments, fills: Fills, turn: int) -> Arguments:
    """A copy with random values where `fills` says, and other ones for each `turn`."""
    if not fills:
        return arguments
    grown = {}

    def leaf(path: Path, value: Any) -> Any:
        if (
            _EMPTY in fills
            and path[0] not in declaration.unread
            and torch.is_tensor(value)
            and not value.numel()
        ):
            grown[path] = fills[_EMPTY]
            return value.new_zeros([size or _GROWN for size in value.shape])
        return 0.75 if path in fills and type(value) is float else value

    copies: Arguments = map_leaves(leaf, copy_arguments(arguments))
    for path, tensor in dense_tensors(copies):
        if (fill := fills.get(path) or grown.get(path)) and tensor.numel():
            _fill(without_repeats(tensor), fill, zlib.crc32(f"{label(path)} {turn}".encode()))
    return copies


def for_other_shapes(fills: Fills) -> Fills:
    """On another shape of the bucket, a tensor that is empty is meant to be."""
    return {path: fill for path, fill in fills.items() if path != _EMPTY}


def names_of(paths: Iterable[Path]) -> str:
    """Arguments, as a message lists them."""
    return listing([f'"{label(path)}"' if path else "the empty tensors" for path in paths])


def share_not_finite(output: Output) -> float:
    """The share of an output's elements that are NaN or infinite."""
    parts = _tensors_of(output)
    count = sum(int(_values(part).isfinite().logical_not_().sum()) for part in parts if is_float(part))
    return count / max(sum(part.numel() for part in parts), 1)


def _fill(tensor: torch.Tensor, fill: Fill, seed: int) -> None:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    generator = torch.Generator(tensor.device).manual_seed(seed)
    if fill is Fill.SHUFFLED:
        order = torch.randperm(tensor.numel(), generator=generator, device=tensor.device)
        values = tensor.flatten()  # Each takes the place of the next in that order, so none stays.
        tensor.copy_(values.scatter(0, order, values[order.roll(1)]).view(tensor.shape))
        return
    is_drawn_as_is = is_float(tensor) and tensor.itemsize > 1
    noise = torch.empty(
        tensor.shape, dtype=tensor.dtype if is_drawn_as_is else torch.half, device=tensor.device
    )
    if fill is Fill.BINARY or tensor.dtype is torch.bool:
        noise.bernoulli_(0.5, generator=generator)
        torch.atleast_1d(noise)[..., 0] = 1  # A row that is masked whole has no defined result.
    elif not is_float(tensor):
        low = -127 if fill is Fill.NORMAL and tensor.dtype.is_signed else 0
        noise.random_(low, low + (255 if fill is Fill.NORMAL else 128), generator=generator)
    elif fill is Fill.SCALED:
        noise.uniform_(0.5, 1, generator=generator).mul_(1 if _is_void(tensor) else _first(tensor))
    else:
        noise.normal_(generator=generator)
        if fill is Fill.WIDE:
            noise *= torch.empty_like(noise).uniform_(-8, 12, generator=generator).exp2_()
    tensor.copy_(noise)


def _lifted(arguments: Arguments, paths: list[Path]) -> Arguments:
    """A copy with these zeros lifted. They count up from 1, since two may be a range's start and end."""
    lifted = {path: number for number, path in enumerate(paths, 1)}
    copy: Arguments = map_leaves(lambda at, leaf: leaf * 0 + lifted[at] if at in lifted else leaf, arguments)
    return copy


def _tensors_of(output: Output) -> list[torch.Tensor]:
    parts = (torch.tensor(float(part)) if isinstance(part, int) else part for part in output.parts().values())
    return [tensor for _, tensor in dense_tensors(list(parts))]


def _agree(one: Output, other: Output) -> bool:
    """Whether two outputs differ by no more than the order of atomic additions would explain."""

    def agree(a: torch.Tensor, b: torch.Tensor) -> bool:
        if same_bits(a, b):
            return True
        return is_float(a) and a.shape == b.shape and _values(a).allclose(_values(b), 1e-3, 1e-6, True)

    return all(agree(a, b) for a, b in zip(_tensors_of(one), _tensors_of(other), strict=True))


def _has_equal_rows(tensor: torch.Tensor) -> bool:
    """A single number has no rows to compare, and counts if it is zero or not finite."""
    if tensor.numel() <= 1:
        return not tensor.numel() or _is_void(tensor)
    rows = tensor.squeeze()
    return _equal(rows[-1], rows[0]) and _equal(rows, rows[0])


def _is_blank(tensor: torch.Tensor) -> bool:
    return _is_void(tensor) or (
        _is_constant(tensor) if tensor.numel() > 1 else _is_blank_number(_first(tensor))
    )


def _is_blank_number(value: object) -> bool:
    return (type(value) is int and value == 0) or (type(value) is float and value in (0, 1))


def _is_void(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds next to no data: it is zeros, infinities, uninitialised, or mostly padding."""
    if not is_float(tensor):
        return _is_zero(tensor)
    sizes = _values(_sample(tensor)).abs()
    is_tiny = sizes <= 1e-30
    usual_share = float((~is_tiny & (sizes < 1e30)).float().mean())
    if usual_share > 1 / 2:
        return False
    is_uninitialised = (sizes.isnan() | (is_tiny & (sizes > 0))).any()
    is_padding = usual_share <= 1 / 8 and (sizes != sizes.round()).any()  # Whole numbers may be a mask.
    return bool(is_uninitialised or is_padding) or _is_constant(tensor)


def _is_zero(tensor: torch.Tensor) -> bool:
    return _first(tensor) == 0 and _is_constant(tensor)


def _is_padding(indices: torch.Tensor) -> bool:
    """Whether all indices are one negative number, such as -1 for the slots of a dummy batch."""
    return indices.numel() > 1 and _first(indices) < 0 and _is_constant(indices)


def _is_identity(indices: torch.Tensor) -> bool:
    if not indices.dtype.is_signed or _first(indices):  # Few ops take the wide unsigned dtypes.
        return False
    return _equal(indices.flatten(), torch.arange(indices.numel(), device=indices.device))


def _is_constant(tensor: torch.Tensor) -> bool:
    first = tensor[(0,) * tensor.dim()]
    return _equal(_sample(tensor), first) and _equal(tensor, first)


def _equal(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """By value, so that 0.0 equals -0.0, except that NaN equals NaN."""
    if tensor.itemsize == 1:
        tensor, other = tensor.half(), other.half()
    return bool(((tensor == other) | ((tensor != tensor) & (other != other))).all())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    per_axis = math.ceil(_SAMPLE ** (1 / max(sum(size > 1 for size in tensor.shape), 1)))
    return tensor[tuple(slice(None, None, size // per_axis | 1) for size in tensor.shape)]


def _first(tensor: torch.Tensor) -> float:
    return tensor[(0,) * tensor.dim()].item()


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a dtype that every op takes."""
    return tensor if tensor.dtype is torch.float64 or tensor.is_complex() else tensor.float()
