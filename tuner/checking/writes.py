"""Finding out, by running a config on guarded copies, which arguments it writes, and where."""

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from veritune.storage.values import Config
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.comparison import Expected
from veritune.tuner.checking.copies import bits_of, without_repeats
from veritune.tuner.checking.evidence import Mismatch
from veritune.tuner.checking.guards import POISONS, poison_view
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.arguments import tensors_in
from veritune.tuner.scope.layout import Layout

Tensors = dict[str, list[torch.Tensor]]


@dataclass(frozen=True)
class Footprint:
    """What one config did to one argument. Both tensors are flat."""

    final: torch.Tensor  # after a run on the arguments as they were given
    written: torch.Tensor
    is_read: bool  # whether anything that it wrote depends on what this argument held


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy of an argument's tensors as one row."""
    parts = [(torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in tensors]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.double() for part in parts]
    return torch.cat(parts)


def agree(one: torch.Tensor, other: torch.Tensor, where: torch.Tensor, *, tf32: bool) -> bool:
    one, other = (bits_of(each)[where].view(each.dtype) for each in (one, other))
    try:
        Expected({"": other}, None, tf32=tf32, input_eps=0.0).match({"": one})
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


class Prober:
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
        written = {name: _changed(flat(self.given[name]), finals[name]) for name in names}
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
        before = {name: flat(tensors[name]) for name in names}
        self._case.run_unchecked(arguments, config)
        return before, {name: flat(tensors[name]) for name in names}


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
