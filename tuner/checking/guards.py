"""Catches a kernel that touches memory which it should not, or leaves output unwritten.

Tensors get a guard band on each side, and memory that the kernel must fill starts out as poison: bytes that
make a wrong output if they are ever used. `Arena` guards the arguments, `GuardedAllocations` guards what the
kernel allocates, and `InputSnapshot` catches the changes to inputs that write no tensor's memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from veritune.tuner.checking.copies import (
    Storage,
    bits_of,
    bytes_of,
    comparable_bits,
    dense_tensors,
    map_tensors,
    placement,
    same_bits,
    storage_key,
    view_of,
    without_repeats,
)
from veritune.tuner.checking.mismatch import Mismatch, expect_none
from veritune.tuner.declare.call import Arguments, label, leaves
from veritune.tuner.declare.declaration import Declaration

# Bytes of 0xFF are NaN in every float dtype. But they are -1 as an integer, which can be a right value, and
# max() may drop a NaN. Bytes of 0x7B are a large number, which covers both cases.
POISONS = (0xFF, 0x7B)
_BAND = 4096  # Bytes. This is a multiple of every allocator's alignment.

# The torch ops whose results are moved into guarded memory.
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_INITIALISED = {
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"),
    *("clone", "_to_copy", "constant_pad_nd"),
}
_SWEEP_BYTES = 256 << 20


class GuardedBuffer:
    """A `body` of `size` bytes between two guard bands. It starts `misalignment` bytes past a boundary."""

    def __init__(self, name: str, size: int, device: torch.device, misalignment: int = 0) -> None:
        self._name, self._start, self._fill = name, _BAND + misalignment, 0
        self._buffer = torch.empty(self._start + size + _BAND, dtype=torch.uint8, device=device)
        self.body = self._buffer[self._start : self._start + size]
        self._bands = self._buffer.as_strided((2, _BAND), (size + _BAND, 1), misalignment)

    def storage(self) -> Storage:
        """A storage that starts at the body, so that a view of it keeps its storage offset."""
        return self._buffer.untyped_storage()[self._start :]  # type: ignore[no-any-return]

    def fill_bands(self, fill: int) -> None:
        self._fill = fill
        self._bands.fill_(fill)

    def touched(self) -> torch.Tensor:
        """For each byte of the bands, whether it has changed since they were filled."""
        return self._bands != self._fill

    def check(self) -> None:
        """Raises a `Mismatch` if a band has changed."""
        if (touched := self.touched()).any():
            before, after = touched.sum(1).tolist()
            side, count = ("past the end", after) if after else ("before the start", before)
            first = int(touched[1].int().argmax()) if after else _BAND - int(touched[0].int().argmax())
            raise Mismatch(
                f"it writes {side} of {self._name}", f"{count} bytes changed, from {first} bytes out"
            )


def _any_of(masks: Iterable[torch.Tensor]) -> bool:
    """Whether any mask has an element set. It waits for a GPU once, and not once for each mask."""
    flags = [mask.any() for mask in masks]
    on_each_device = ([flag for flag in flags if flag.device == d] for d in {flag.device for flag in flags})
    return any(torch.stack(each).any() for each in on_each_device)


def poison_view(tensor: torch.Tensor, poison: int) -> None:
    """Fills a tensor's elements with the poison byte, and leaves any gaps between them alone."""
    if tensor.dtype is torch.bool:
        tensor.fill_(poison == 0xFF)
    else:
        element = torch.full((tensor.itemsize,), poison, dtype=torch.uint8, device=tensor.device)
        tensor.copy_(element.view(tensor.dtype)[0])


def poison_bytes(poison: int, start: int) -> Iterator[int]:
    """A byte for each of several buffers.

    Under the second poison they differ, or a copy from one buffer's poison to another's would go unseen.
    """
    return itertools.repeat(poison) if poison == 0xFF else (poison - n % 23 for n in itertools.count(start))


@dataclass
class _ArgumentView:
    """One tensor among the arguments: the original, and its copy in the arena."""

    name: str
    role: str  # "inputs", "outputs", "mutates" or "scratch"
    source: torch.Tensor
    copy: torch.Tensor

    @functools.cached_property
    def restore(self) -> Callable[[], object]:
        copy, source = (bits_of(without_repeats(each)) for each in (self.copy, self.source))
        return functools.partial(copy.copy_, source)


@dataclass
class _GuardedStorage:
    """The guarded copy of one storage, with the arguments that are views of it."""

    buffer: GuardedBuffer
    storage: Storage
    source: torch.Tensor  # the original's bytes
    views: list[_ArgumentView] = field(default_factory=list)

    def changes(self) -> Iterator[torch.Tensor]:
        """Restores the views that a kernel may write, and yields masks of whatever else has changed."""
        yield self.buffer.touched()
        for view in self.views:
            if view.role != "inputs":
                view.restore()
        if self._to_compare:
            yield torch.ne(*self._to_compare)

    @functools.cached_property
    def _to_compare(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The copy and the original, unless the kernel may write all of it."""
        written = (view.copy for view in self.views if view.role != "inputs")
        if any(each.is_contiguous() and each.nbytes == self.source.nbytes for each in written):
            return None
        return comparable_bits(self.buffer.body, self.source)

    def check(self) -> None:
        """Raises a `Mismatch` that describes the `changes`, if there were any."""
        self.buffer.check()
        if same_bits(self.buffer.body, self.source):
            return
        for view in self.views:
            changed = bits_of(view.copy) != bits_of(view.source)
            changed = changed.any(-1) if view.copy.is_complex() else changed
            what = f"it changes {view.name}, which is not in outputs, mutates or scratch,"
            expect_none(what, changed, changed.float(), view.copy, view.source)
        count = int((self.buffer.body != self.source).sum())
        detail = f"{count} bytes changed in the tensor that it is a view of"
        raise Mismatch(f"it writes outside {self.views[0].name}", detail)


class Arena:
    """The guarded copies of a call's arguments on which a kernel runs. It never sees `source` itself.

    With `recycle`, the copies reuse that arena's buffers wherever the sizes match.
    """

    def __init__(self, declaration: Declaration, source: Arguments, recycle: "Arena | None" = None) -> None:
        self._source = source
        self._storages: dict[int, _GuardedStorage] = {}
        self._is_intact = False  # Whether the copies are known to equal the source, and need no reloading.
        spares = list(recycle._storages.values()) if recycle else []
        if recycle:
            recycle._is_intact = False
        roles = {n: role for role in ("outputs", "mutates", "scratch") for n in getattr(declaration, role)}
        for path, tensor in dense_tensors(source):
            if _has_memory(tensor):
                name = f'argument "{label(path)}"'
                guarded = self._storages.get(storage_key(tensor)) or self._add_storage(name, tensor, spares)
                role, copy = roles.get(path[0], "inputs"), view_of(guarded.storage, tensor)
                guarded.views.append(_ArgumentView(name, role, tensor, copy))

    def load(self, poison: int | None) -> Arguments:
        """The arguments for one run. They have the source's values, except for poison in the outputs."""
        for guarded, fill in zip(self._storages.values(), poison_bytes(poison or 0xFF, 0), strict=False):
            guarded.buffer.fill_bands(fill)
            if not self._is_intact:
                guarded.buffer.body.copy_(guarded.source)
            if poison is not None and (outputs := [view for view in guarded.views if view.role == "outputs"]):
                for view in outputs:
                    poison_view(without_repeats(view.copy), poison)
                for view in guarded.views:  # An output may share its memory with an input.
                    if view.role != "outputs":
                        view.restore()
        self._is_intact = False
        # The tensor objects are new each time, as a kernel may have reshaped the last ones in place.
        return map_tensors(self._source, self._view)

    def check(self) -> None:
        """Raises a `Mismatch` if the run wrote outside its declared arguments, and restores those."""
        if _any_of(mask for guarded in self._storages.values() for mask in guarded.changes()):
            for guarded in self._storages.values():
                guarded.check()
        self._is_intact = True

    def make_reset(self) -> Callable[[], None] | None:
        """A function that restores what one run leaves changed for the next, or None if none is needed."""
        stateful = [
            view
            for guarded in self._storages.values()
            for view in guarded.views
            if view.role in ("mutates", "scratch")
            or (view.role == "outputs" and any(other.role == "inputs" for other in guarded.views))
        ]

        def reset() -> None:
            for view in stateful:
                view.restore()

        return reset if stateful else None

    def _add_storage(self, name: str, tensor: torch.Tensor, spares: list[_GuardedStorage]) -> _GuardedStorage:
        data = bytes_of(tensor.untyped_storage())
        spare = spares.pop(0) if spares else None
        if spare and (spare.source.shape, spare.source.device) == (data.shape, data.device):
            buffer = spare.buffer
        else:
            buffer = GuardedBuffer(name, data.numel(), data.device, data.data_ptr() % 16)
        return self._storages.setdefault(storage_key(tensor), _GuardedStorage(buffer, buffer.storage(), data))

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _has_memory(tensor):
            return torch.empty_like(tensor)  # It has no bands, since a kernel may resize it, as `out=` does.
        guarded = self._storages.get(storage_key(tensor))  # The tensors of submodules have no copies.
        return view_of(guarded.storage, tensor) if guarded else tensor


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0


class InputSnapshot:
    """Records each input tensor's sizes, strides and address, and each input array's contents, before a run.

    A kernel can change these without writing to the arena's memory, so `Arena.check` would not notice.
    """

    def __init__(self, declaration: Declaration, arguments: Arguments) -> None:
        written = (*declaration.outputs, *declaration.mutates, *declaration.scratch)
        self._inputs = {name: value for name, value in arguments.items() if name not in written}
        aliases = {id(leaf) for _, leaf in leaves([arguments[name] for name in written])}
        found = ((path, leaf, _state(leaf)) for path, leaf in leaves(self._inputs) if id(leaf) not in aliases)
        self._before = [(path, leaf, state) for path, leaf, state in found if state]

    def check(self) -> None:
        """Raises a `Mismatch` if an input has changed."""
        after = dict(leaves(self._inputs))
        for path, leaf, state in self._before:
            # Only the items of a dict or list must stay. An object may replace a tensor, as to grow a table.
            now = after.get(path) if isinstance(self._inputs[path[0]], dict | list) else leaf
            if _state(now) != state:
                raise Mismatch(
                    f'it changes argument "{label(path)}", which is not in outputs, mutates or scratch,',
                    "the array differs" if isinstance(leaf, np.ndarray) else "it is reshaped or replaced",
                )


def _state(value: object) -> tuple[object, ...] | None:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else placement(value)


class DispatchMode(TorchDispatchMode):
    """The base of the modes with which veritune intercepts the torch ops of a kernel or a reference."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports Dynamo, which costs each new process two seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a torch.compile'd kernel would be checked in eager mode, but timed compiled.


class GuardedAllocations(DispatchMode):
    """While active, gives guard bands to the tensors that a kernel allocates, and poisons empty ones."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison, self._fills = poison, poison_bytes(poison, 11)
        # Each buffer, with a weak reference that expires when the kernel drops its tensor.
        self._held: list[tuple[GuardedBuffer, StorageWeakRef]] = []
        self._unswept_bytes = 0
        self._fault: Mismatch | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.resize_.default and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())  # A tensor cannot grow between its bands, so move it out first.
        made = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if (name not in _UNINITIALISED and name not in _INITIALISED) or not _can_guard(made, kwargs):
            return made
        like = torch.empty_strided(made.shape, made.stride(), dtype=made.dtype, device="meta")
        size, device = made.untyped_storage().nbytes(), made.device
        contents = bytes_of(made.untyped_storage()) if name in _INITIALISED else None
        del made  # Free an empty tensor before its replacement is allocated.
        buffer = GuardedBuffer(f"a tensor of shape {tuple(like.shape)} that it allocated", size, device)
        buffer.fill_bands(next(self._fills))
        if contents is None:
            buffer.body.fill_(self._poison == 0xFF if like.dtype is torch.bool else self._poison)
        else:
            buffer.body.copy_(contents)
        storage = buffer.storage()
        self._held.append((buffer, StorageWeakRef(storage)))
        self._unswept_bytes += size + 2 * _BAND
        if self._unswept_bytes > _SWEEP_BYTES:  # A kernel that allocates in a loop must not fill the memory.
            self._sweep(everything=False)
        return view_of(storage, like)

    def check(self) -> None:
        """Raises a `Mismatch` if the kernel wrote to a band of anything that it allocated."""
        self._sweep(everything=True)
        if self._fault:
            raise self._fault

    def _sweep(self, *, everything: bool) -> None:
        """Checks and releases the buffers that the kernel has dropped, or all of them."""
        held, self._held, self._unswept_bytes = self._held, [], 0
        done = []
        for buffer, in_use in held:
            if everything or in_use.expired():
                done.append(buffer)
            else:
                self._held.append((buffer, in_use))
        if self._fault is None and _any_of(buffer.touched() for buffer in done):
            try:
                for buffer in done:
                    buffer.check()
            except Mismatch as fault:
                self._fault = fault


def _can_guard(made: object, kwargs: dict[str, Any] | None) -> bool:
    return (
        type(made) is torch.Tensor
        and made.layout is torch.strided
        and made.device.type in ("cpu", "cuda")
        and math.prod(made.shape) > 0  # A tensor with no elements is likely to be resized.
        and not made.is_quantized
        and not (kwargs and (kwargs.get("pin_memory") or kwargs.get("non_blocking")))
        and not (made.is_cuda and torch.cuda.is_current_stream_capturing())
    )
