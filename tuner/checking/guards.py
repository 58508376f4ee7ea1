"""Guard bands around tensors, and poison in the memory that a kernel is meant to fill."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from veritune.tuner.checking.copies import Storage, bytes_of, view_of
from veritune.tuner.checking.evidence import Mismatch
from veritune.tuner.checking.modes import Mode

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


class Banded:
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
    memory: Banded
    in_use: StorageWeakRef


class GuardedAllocations(Mode):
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
        memory = Banded(f"a tensor of shape {tuple(like.shape)} that it allocated", size, device)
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
