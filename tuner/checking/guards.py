"""Guard bands around tensors, and poison in the memory that a kernel is meant to fill."""

import itertools
import math
from collections.abc import Callable, Iterator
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
    map_tensors,
    placement,
    same_bits,
    storage_key,
    view_of,
    without_repeats,
)
from veritune.tuner.checking.mismatch import ErrorCounter, Mismatch
from veritune.tuner.declare.call import Arguments, label, leaves
from veritune.tuner.declare.declaration import Declaration

# All ones is NaN in every float, and -1, which can be right. The other is large, which max() keeps.
POISONS = (0xFF, 0x7B)
BAND = 4096  # bytes; a multiple of every allocator's alignment

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_INITIALISED = {
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"),
    *("clone", "_to_copy", "constant_pad_nd"),
}
_SWEEP_BYTES = 256 << 20


def band_bytes(poison: int, turn: int) -> Iterator[int]:
    """What to fill each buffer's bands with. They differ, or a copy with no mask would match the band."""
    return itertools.repeat(poison) if poison == 0xFF else (poison - n % 23 for n in itertools.count(turn))


def poison_view(tensor: torch.Tensor, poison: int) -> None:
    if tensor.dtype is torch.bool:
        tensor.fill_(poison == 0xFF)
    else:
        tensor.copy_(
            torch.full((tensor.itemsize,), poison, dtype=torch.uint8, device=tensor.device).view(
                tensor.dtype
            )[0]
        )


class GuardedBuffer:
    """Memory with a band on each side, which nothing may write."""

    def __init__(self, name: str, size: int, device: torch.device, misalignment: int = 0) -> None:
        self.name, self._start, self._fill = name, BAND + misalignment, 0
        self._buffer = torch.empty(self._start + size + BAND, dtype=torch.uint8, device=device)
        self.body = self._buffer[self._start : self._start + size]
        self._bands = self._buffer.as_strided((2, BAND), (size + BAND, 1), misalignment)

    def storage(self) -> Storage:
        """Starts at the body, so that a view keeps its storage offset."""
        return self._buffer.untyped_storage()[self._start :]  # type: ignore[no-any-return]

    def arm(self, fill: int) -> None:
        self._fill = fill
        self._bands.fill_(fill)

    def check(self) -> None:
        touched = self._bands != self._fill
        if touched.any():
            before, after = touched.sum(1).tolist()
            side, count = ("past the end", after) if after else ("before the start", before)
            first = int(touched[1].int().argmax()) if after else BAND - int(touched[0].int().argmax())
            raise Mismatch(
                f"it writes {side} of {self.name}", f"{count} bytes changed, from {first} bytes out"
            )


@dataclass
class _Allocation:
    memory: GuardedBuffer
    in_use: StorageWeakRef


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first op imports Dynamo, which costs each new process two seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Else a torch.compile'd kernel would be checked in eager mode, and timed compiled.


class GuardedAllocations(DispatchMode):
    """While active, what a kernel allocates has guard bands, and what it does not initialise is poison."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison, self._fills = poison, band_bytes(poison, 11)
        self._held: list[_Allocation] = []
        self._unswept = 0
        self._fault: Mismatch | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.resize_.default and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())  # It cannot grow between its bands, so it leaves them.
        made = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if (name not in _UNINITIALISED and name not in _INITIALISED) or not _can_guard(made, kwargs):
            return made
        like = torch.empty_strided(made.shape, made.stride(), dtype=made.dtype, device="meta")
        size, device = made.untyped_storage().nbytes(), made.device
        contents = bytes_of(made.untyped_storage()) if name in _INITIALISED else None
        del made
        memory = GuardedBuffer(f"a tensor of shape {tuple(like.shape)} that it allocated", size, device)
        memory.arm(next(self._fills))
        if contents is None:
            memory.body.fill_(self._poison == 0xFF if like.dtype is torch.bool else self._poison)
        else:
            memory.body.copy_(contents)
        storage = memory.storage()
        self._hold(_Allocation(memory, StorageWeakRef(storage)), size)
        return view_of(storage, like)

    def check(self) -> None:
        self._sweep(everything=True)
        if self._fault:
            raise self._fault

    def _hold(self, allocation: _Allocation, size: int) -> None:
        self._held.append(allocation)
        self._unswept += size + 2 * BAND
        if self._unswept > _SWEEP_BYTES:  # A loop that allocates must not keep all it ever had.
            self._sweep(everything=False)

    def _sweep(self, *, everything: bool) -> None:
        held, self._held, self._unswept = self._held, [], 0
        for allocation in held:
            if not (everything or allocation.in_use.expired()):
                self._held.append(allocation)
                continue
            try:
                allocation.memory.check()
            except Mismatch as fault:
                self._fault = self._fault or fault


def _can_guard(made: object, kwargs: dict[str, Any] | None) -> bool:
    return (
        type(made) is torch.Tensor
        and made.layout is torch.strided
        and made.device.type in ("cpu", "cuda")
        and math.prod(made.shape) > 0  # An empty tensor may be resized later, which a guarded one cannot be.
        and not made.is_quantized
        and not (kwargs and (kwargs.get("pin_memory") or kwargs.get("non_blocking")))
        and not (made.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@dataclass
class _ArgumentView:
    name: str
    role: str  # "outputs", "mutates", "scratch", or "inputs"
    source: torch.Tensor
    copy: torch.Tensor

    def restore(self) -> None:
        bits_of(without_repeats(self.copy)).copy_(bits_of(without_repeats(self.source)))


@dataclass
class _Block:
    """One storage, with the arguments that are views of it."""

    memory: GuardedBuffer
    storage: Storage
    source: torch.Tensor
    views: list[_ArgumentView] = field(default_factory=list)


class Arena:
    """Guarded copies of `source`, which is never handed to a kernel. `recycle` gives its memory for them."""

    def __init__(self, declaration: Declaration, source: Arguments, recycle: "Arena | None" = None) -> None:
        self._source = source
        self._blocks: dict[int, _Block] = {}
        self._is_intact = False
        spares = list(recycle._blocks.values()) if recycle else []
        if recycle:
            recycle._is_intact = False
        roles = {
            name: role for role in ("outputs", "mutates", "scratch") for name in getattr(declaration, role)
        }
        for path, tensor in leaves(source):
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and _has_memory(tensor):
                name = f'argument "{label(path)}"'
                block = self._blocks.get(storage_key(tensor)) or self._add_block(name, tensor, spares)
                role = roles.get(path[0], "inputs")
                block.views.append(_ArgumentView(name, role, tensor.detach(), view_of(block.storage, tensor)))

    def _add_block(self, name: str, tensor: torch.Tensor, spares: list[_Block]) -> _Block:
        data = bytes_of(tensor.untyped_storage())
        spare = spares.pop(0) if spares else None
        if spare and (spare.source.shape, spare.source.device) == (data.shape, data.device):
            memory = spare.memory
        else:
            memory = GuardedBuffer(name, data.numel(), data.device, data.data_ptr() % 16)
        return self._blocks.setdefault(storage_key(tensor), _Block(memory, memory.storage(), data))

    def load(self, poison: int | None) -> Arguments:
        """Arguments for one run: as they were given, but for poison in the outputs."""
        for block, fill in zip(self._blocks.values(), band_bytes(poison or 0xFF, 0), strict=False):
            block.memory.arm(fill)
            if not self._is_intact:
                block.memory.body.copy_(block.source)
            if poison is not None and (outputs := [view for view in block.views if view.role == "outputs"]):
                for view in outputs:
                    poison_view(without_repeats(view.copy), poison)
                for view in block.views:  # An output may be an input too.
                    if view.role != "outputs":
                        view.restore()
        self._is_intact = False
        # New tensor objects each time: a kernel may have reshaped the last ones in place.
        return map_tensors(self._source, self._view)

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _has_memory(tensor):
            return torch.empty_like(tensor)  # A kernel may resize it, as `out=` does.
        return view_of(self._blocks[storage_key(tensor)].storage, tensor)

    def make_reset(self) -> Callable[[], None] | None:
        """A function that undoes what one run would leave changed for the next, or None if nothing is."""
        stateful = [
            view
            for block in self._blocks.values()
            for view in block.views
            if view.role in ("mutates", "scratch")
            or (view.role == "outputs" and any(other.role == "inputs" for other in block.views))
        ]

        def reset() -> None:
            for view in stateful:
                view.restore()

        return reset if stateful else None

    def check(self) -> None:
        """Raises if the run wrote anywhere but in its declared arguments. Those are restored."""
        for block in self._blocks.values():
            block.memory.check()
            for view in block.views:
                if view.role != "inputs":
                    view.restore()
            if not same_bits(block.memory.body, block.source):
                _explain(block)
        self._is_intact = True


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0


def _explain(block: _Block) -> None:
    for view in block.views:
        changed = bits_of(view.copy) != bits_of(view.source)
        changed = changed.any(-1) if view.copy.is_complex() else changed
        tally = ErrorCounter(view.copy.shape)
        tally.add(changed, changed.float(), view.copy, view.source)
        tally.expect_none(f"it changes {view.name}, which is not in outputs, mutates or scratch,")
    count = int((block.memory.body != block.source).sum())
    raise Mismatch(
        f"it writes outside {block.views[0].name}",
        f"{count} bytes changed in the tensor that it is a view of",
    )


class InputSnapshot:
    """Made before a run: each input tensor's sizes, strides and address, and each NumPy array's contents."""

    def __init__(self, declaration: Declaration, arguments: Arguments) -> None:
        written = (*declaration.outputs, *declaration.mutates, *declaration.scratch)
        self._inputs = {name: value for name, value in arguments.items() if name not in written}
        aliases = {id(leaf) for _, leaf in leaves([arguments[name] for name in written])}
        found = (
            (path, leaf, _outline(leaf)) for path, leaf in leaves(self._inputs) if id(leaf) not in aliases
        )
        self._before = [(path, leaf, outline) for path, leaf, outline in found if outline]

    def check(self) -> None:
        after = dict(leaves(self._inputs))
        for path, leaf, outline in self._before:
            # An object may replace a tensor of its own, as when it grows a table.
            now = after.get(path) if isinstance(self._inputs[path[0]], dict | list) else leaf
            if _outline(now) != outline:
                raise Mismatch(
                    f'it changes argument "{label(path)}", which is not in outputs, mutates or scratch,',
                    "the array differs" if isinstance(leaf, np.ndarray) else "it is reshaped or replaced",
                )


def _outline(value: object) -> tuple[object, ...] | None:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else placement(value)
