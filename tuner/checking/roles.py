"""From what a panel of configs writes to how each argument is checked. In doubt, it is compared."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from veritune.storage.values import Config
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.comparison import Comparator
from veritune.tuner.checking.copies import bits_of, storage_key, without_repeats
from veritune.tuner.checking.guards import POISONS, poison_view
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.scope.layout import Layout

# "output": written whole, whatever it held.    "patch": written in part, whatever it held.
# "updated": what it held counts.               "sums": partial sums, as many as the config has blocks.
# "workspace": laid out by the config, with nothing that two configs could be compared by.
Role = Literal["output", "patch", "updated", "sums", "workspace"]
# Configs with other blocks write this many times as many elements, or more. Rounding explains less.
_OTHER_LAYOUT = 1.2
Tensors = dict[str, list[torch.Tensor]]


@dataclass(frozen=True)
class Footprint:
    """What one config did to one argument. Both tensors are flatten."""

    final: torch.Tensor  # after a run on the arguments as they were given
    written: torch.Tensor
    is_read: bool  # whether anything that it wrote depends on what this argument held


class _WriteTracker:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.given = tensors_by_name(case.arguments)

    def written(self, config: Config, *, disturb: bool) -> set[str]:
        """An output may hold the right answer already, so a second run is made on other values."""
        found = self._written(config, lambda _: None)
        if disturb:
            found |= self._written(config, lambda tensors: _disturb(tensors, floats=True))
            # Integers may be indices or locks, so they are the last resort.
            found = found or self._written(config, lambda tensors: _disturb(tensors, floats=False))
        return found

    def footprints(
        self, config: Config, names: Collection[str], kept: Collection[str]
    ) -> dict[str, Footprint]:
        """Each of `names` but those that are `kept` is spoilt in turn, to see what is written over that."""
        finals = self._run(config, names, lambda _: None)[1]
        written = {name: _changed(flatten(self.given[name]), finals[name]) for name in names}
        read = set(kept)
        for name, poison in itertools.product([name for name in names if name not in kept], POISONS):
            before, after = self._run(config, names, functools.partial(_spoil, name, finals[name], poison))
            written[name] |= _changed(before[name], after[name])
            if not all(agree(after[each], finals[each], written[each], tf32=True) for each in names):
                read.add(name)
        return {name: Footprint(finals[name], written[name], name in read) for name in names}

    def _written(self, config: Config, change: Callable[[Tensors], None]) -> set[str]:
        before, after = self._run(config, self.given, change)
        return {name for name in after if _changed(before[name], after[name]).any()}

    def _run(
        self, config: Config, names: Collection[str], change: Callable[[Tensors], None]
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """These arguments before a run, but after `change`; and after it."""
        arguments = self._case.arena.load(None)
        change(tensors := tensors_by_name(arguments))
        before = {name: flatten(tensors[name]) for name in names}
        self._case.run_unchecked(arguments, config)
        return before, {name: flatten(tensors[name]) for name in names}


def find_roles(
    case: Case, configs: Sequence[Config], updated: Collection[str], *, poison: bool
) -> dict[str, Role]:
    """`updated` are known to be read too. Without `poison`, every run is on the values as they were given."""
    prober, tf32 = _WriteTracker(case), case.declaration.precision == "tf32"
    found = {name for config in configs for name in prober.written(config, disturb=poison)}
    names = [name for name in prober.given if name in found or name in updated]
    kept = [name for name in names if not poison or name in updated or _is_aliased(prober, name)]
    panels = {name: _Panel(flatten(prober.given[name]), tf32) for name in names}
    for config in configs:
        for name, footprint in prober.footprints(config, names, kept).items():
            panels[name].add(footprint)
    roles: dict[str, Role] = {name: panel.role() for name, panel in panels.items()}
    if all(role == "workspace" for role in roles.values()):
        return {name: panel.compared_role() for name, panel in panels.items()}
    return roles


def _is_aliased(prober: _WriteTracker, name: str) -> bool:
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


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy of an argument's tensors as one row."""
    parts = [(torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in tensors]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.double() for part in parts]
    return torch.cat(parts)


def agree(one: torch.Tensor, other: torch.Tensor, where: torch.Tensor, *, tf32: bool) -> bool:
    one, other = (bits_of(each)[where].view(each.dtype) for each in (one, other))
    try:
        Comparator({"": other}, None, tf32=tf32, input_eps=0.0).match({"": one})
    except Mismatch:
        return False
    return True


def tensors_by_name(arguments: Arguments) -> Tensors:
    found = {
        name: [
            without_repeats(t.detach()) for t in tensors_in(value) if t.layout is torch.strided and t.numel()
        ]
        for name, value in arguments.items()
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def _changed(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return bits_of(before) != bits_of(after)


def _spoil(name: str, final: torch.Tensor, poison: int, tensors: Tensors) -> None:
    ends = final.split([tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors[name]])
    for tensor, end in zip(tensors[name], ends, strict=True):
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
            poison_view(tensor, poison)
        else:  # To either side of its result, and near it, as it may be an index.
            tensor.copy_(end.view(tensor.shape))
            (bits_of(tensor).add_ if poison == POISONS[0] else bits_of(tensor).sub_)(1)


def _disturb(tensors: Tensors, *, floats: bool) -> None:
    """Each tensor in another way, so that an old result does not follow its inputs."""
    for turn, tensor in enumerate(tensors_in(tensors), 1):
        is_plain = not tensor.is_complex() and Layout.of(tensor).density != "overlapping"
        if is_plain and tensor.is_floating_point() == floats:
            values = bits_of(tensor).reshape(-1).roll(turn).view(tensor.dtype).view(tensor.shape)
            tensor.copy_(values.float().nan_to_num(0.0, 0.0, 0.0) * 0.75 + turn / 64 if floats else values)
