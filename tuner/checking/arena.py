"""The copy of a call's arguments that a kernel really runs on, and the check that it kept to its part."""

from dataclasses import dataclass, field

import torch

from veritune.tuner.checking.copies import (
    Storage,
    bits_of,
    bytes_of,
    rehouse,
    same_bits,
    storage_key,
    view_of,
    without_repeats,
)
from veritune.tuner.checking.evidence import Mismatch, Tally
from veritune.tuner.checking.guards import Banded, band_bytes, poison_view
from veritune.tuner.declare.call import label, leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.signature import Arguments


@dataclass
class _View:
    name: str
    role: str  # "outputs", "mutates", "scratch", or "inputs"
    source: torch.Tensor
    copy: torch.Tensor

    def restore(self) -> None:
        bits_of(without_repeats(self.copy)).copy_(bits_of(without_repeats(self.source)))


@dataclass
class _Block:
    """One storage, with the arguments that are views of it."""

    memory: Banded
    storage: Storage
    source: torch.Tensor
    views: list[_View] = field(default_factory=list)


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
                block.views.append(_View(name, role, tensor.detach(), view_of(block.storage, tensor)))

    def _add_block(self, name: str, tensor: torch.Tensor, spares: list[_Block]) -> _Block:
        data = bytes_of(tensor.untyped_storage())
        spare = spares.pop(0) if spares else None
        if spare and (spare.source.shape, spare.source.device) == (data.shape, data.device):
            memory = spare.memory
        else:
            memory = Banded(name, data.numel(), data.device, data.data_ptr() % 16)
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
        return rehouse(self._source, self._view)

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _has_memory(tensor):
            return torch.empty_like(tensor)  # A kernel may resize it, as `out=` does.
        return view_of(self._blocks[storage_key(tensor)].storage, tensor)

    def stateful_views(self) -> list[_View]:
        """What one run leaves changed for the next."""
        return [
            view
            for block in self._blocks.values()
            for view in block.views
            if view.role in ("mutates", "scratch")
            or (view.role == "outputs" and any(other.role == "inputs" for other in block.views))
        ]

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
        tally = Tally(view.copy.shape)
        tally.add(changed, changed.float(), view.copy, view.source)
        tally.expect_none(f"it changes {view.name}, which is not in outputs, mutates or scratch,")
    count = int((block.memory.body != block.source).sum())
    raise Mismatch(
        f"it writes outside {block.views[0].name}",
        f"{count} bytes changed in the tensor that it is a view of",
    )
