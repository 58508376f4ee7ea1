"""From what a panel of configs writes to how each argument is checked. In doubt, it is compared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from veritune.storage.values import Config
from veritune.tuner.checking.copies import bits_of, storage_key
from veritune.tuner.checking.writes import Footprint, Prober, agree, flat

# "output": written whole, whatever it held.    "patch": written in part, whatever it held.
# "updated": what it held counts.               "sums": partial sums, as many as the config has blocks.
# "workspace": laid out by the config, with nothing that two configs could be compared by.
Role = Literal["output", "patch", "updated", "sums", "workspace"]
# Configs with other blocks write this many times as many elements, or more. Rounding explains less.
_OTHER_LAYOUT = 1.2


def find_roles(
    prober: Prober, configs: Sequence[Config], updated: Collection[str], *, spoil: bool, tf32: bool
) -> dict[str, Role]:
    """`updated` are known to be read too. Without `spoil`, every run is on the values as they were given."""
    found = {name for config in configs for name in prober.written(config, disturb=spoil)}
    names = [name for name in prober.given if name in found or name in updated]
    kept = [name for name in names if not spoil or name in updated or _is_aliased(prober, name)]
    panels = {name: _Panel(flat(prober.given[name]), tf32) for name in names}
    for config in configs:
        for name, footprint in prober.footprints(config, names, kept).items():
            panels[name].add(footprint)
    roles: dict[str, Role] = {name: panel.role() for name, panel in panels.items()}
    if all(role == "workspace" for role in roles.values()):
        return {name: panel.compared_role() for name, panel in panels.items()}
    return roles


def _is_aliased(prober: Prober, name: str) -> bool:
    """Whether another argument is the very same memory, as in an update in place."""
    starts = {(storage_key(t), t.data_ptr()) for t in prober.given[name]}
    others = (t for other, tensors in prober.given.items() if other != name for t in tensors)
    return any((storage_key(t), t.data_ptr()) in starts for t in others)


def sums_agree(one: torch.Tensor, other: torch.Tensor, given: torch.Tensor, *, tf32: bool) -> bool:
    """Whether what two runs wrote over `given` has the same total."""
    parts = [torch.where(bits_of(each) != bits_of(given), each.double(), 0.0) for each in (one, other)]
    rate = max(torch.finfo(one.dtype).eps, 2.0 ** (-8 if tf32 else -14)) if one.is_floating_point() else 0.0
    totals, size = [float(part.sum()) for part in parts], max(float(part.abs().sum()) for part in parts)
    return totals[0] == totals[1] or abs(totals[0] - totals[1]) <= 2 * rate * size < float("inf")


@dataclass
class _Camp:
    """Configs that leave the same in an argument. Only the first one's tensors are kept."""

    first: Footprint
    size: int
    votes: int = 0


class _Panel:
    def __init__(self, given: torch.Tensor, tf32: bool) -> None:
        self._given, self._tf32 = given, tf32
        self._camps: list[_Camp] = []
        self._seen: list[tuple[int, bool]] = []  # how many elements each config wrote, and whether it read

    def add(self, footprint: Footprint) -> None:
        size = int(footprint.written.sum())
        self._seen.append((size, footprint.is_read))
        for camp in self._camps:
            if self._agree(camp.first, footprint, camp.first.written | footprint.written):
                break
        else:
            self._camps.append(camp := _Camp(footprint, size))
        camp.votes += 1

    def role(self) -> Role:
        camps, half = self._camps, len(self._seen) / 2
        if len(camps) > 1 and sum(size == 0 and not is_read for size, is_read in self._seen) > half:
            return "workspace"  # Most configs have no use for it, as when only some split their work.
        writers = [camp for camp in camps if camp.size]
        if not writers or not _vary(writers):
            return self.compared_role()
        most, least = max(writers, key=lambda c: c.size), min(writers, key=lambda c: c.size)
        only_stops_short = self._agree(most.first, least.first, most.first.written & least.first.written)
        for camp in () if only_stops_short else writers:
            same = [
                c
                for c in writers
                if sums_agree(c.first.final, camp.first.final, self._given, tf32=self._tf32)
            ]
            if _vary(same) and sum(c.votes for c in same) > half:
                return "sums"
        is_agreed = any(camp.votes > half for camp in camps)
        is_output = only_stops_short and most.size == self._given.numel()
        return self.compared_role() if is_agreed or is_output else "workspace"

    def compared_role(self) -> Role:
        whole = self._given.numel()
        overwriters = [size for size, is_read in self._seen if size and not is_read]
        if 2 * len(overwriters) < len(self._seen) and whole not in overwriters:
            return "updated"
        # A config may rely on a fill, such as zeros, for what it skips. No old answer can hide in that.
        is_filled = bool((bits_of(self._given) == bits_of(self._given)[0]).all())
        if is_filled and any(size < whole for size in overwriters):
            return "updated"
        return "output" if whole in overwriters else "patch"

    def _agree(self, one: Footprint, other: Footprint, where: torch.Tensor) -> bool:
        return agree(one.final, other.final, where, tf32=self._tf32)


def _vary(camps: Sequence[_Camp]) -> bool:
    sizes = [camp.size for camp in camps]
    return bool(sizes) and max(sizes) >= _OTHER_LAYOUT * min(sizes)
