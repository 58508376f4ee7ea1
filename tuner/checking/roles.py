"""Finds out which arguments a kernel writes, and so how each must be checked, by running several configs.

A `triton.autotune` kernel needs this, since it declares no `outputs`, `mutates` or `scratch`. An argument
whose role is unclear gets one under which it is compared.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from veritune.storage.values import Config
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.comparison import Comparator, voter_sensitivity
from veritune.tuner.checking.copies import (
    bits_of,
    copy_arguments,
    dense_tensors,
    is_float,
    same_bits,
    storage_key,
    without_repeats,
)
from veritune.tuner.checking.guards import POISONS, poison_bytes, poison_view
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.scope.arguments import Layout

Role = Literal[
    "output",  # The kernel overwrites all of it.
    "patch",  # The kernel overwrites part of it.
    "updated",  # The kernel's output depends on what it held before.
    "sums",  # It holds a partial sum for each of the config's blocks, so only the total can be compared.
    "workspace",  # Each config lays it out in its own way, so it cannot be compared.
]
Tensors = dict[str, list[torch.Tensor]]

# Two configs lay an argument out differently if one writes this many times as many elements as the other.
# A smaller difference can come from rounding, where a written value happens to equal the old one.
_OTHER_LAYOUT = 1.2


class Roles(NamedTuple):
    """What a panel of configs does to a launch's arguments.

    Attributes:
        written: The role of each argument that any config writes.
        disputed: Those that some configs only read and others overwrite, each with whether each config does.
    """

    written: dict[str, Role]
    disputed: dict[str, list[bool]]


def find_roles(case: Case, configs: Sequence[Config], updated: Collection[str], *, poison: bool) -> Roles:
    """Runs `configs` to see what they write.

    `updated` names arguments that are known to be read as well as written. Without `poison`, every run is
    on the values as they were given, which is safer but shows less.
    """
    tracker, tf32 = _WriteTracker(case), case.declaration.precision == "tf32"
    changed = tracker.written(configs, perturb=poison)
    found = set[str]().union(*changed)
    names = [name for name in tracker.given if name in found or name in updated]
    kept = [name for name in names if not poison or name in updated or tracker.is_aliased(name)]
    votes = {name: _RoleVote(flatten(tracker.given[name]), tf32) for name in names}
    for config in configs:
        for name, footprint in tracker.footprints(config, names, kept).items():
            votes[name].add(footprint)
    roles: dict[str, Role] = {name: vote.role() for name, vote in votes.items()}
    if all(role == "workspace" for role in roles.values()):  # Something has to be compared.
        return Roles({name: vote.compared_role() for name, vote in votes.items()}, {})
    writers = {name: [name in each for each in changed] for name in names if not tracker.is_aliased(name)}
    disputed = {name: each for name, each in writers.items() if votes[name].is_disputed(each)}
    if all(role == "workspace" or name in disputed for name, role in roles.items()):
        return Roles(roles, {})
    return Roles(roles | dict.fromkeys(disputed, "updated"), disputed)


def sums_agree(one: torch.Tensor, other: torch.Tensor, given: torch.Tensor, *, tf32: bool) -> bool:
    """Whether the elements that two runs wrote over `given` add up to the same total."""
    parts = [torch.where(_changed(given, each), each.double(), 0.0) for each in (one, other)]
    rate = max(torch.finfo(one.dtype).eps, 2.0 ** (-8 if tf32 else -14)) if one.is_floating_point() else 0.0
    totals, size = [float(part.sum()) for part in parts], max(float(part.abs().sum()) for part in parts)
    return totals[0] == totals[1] or abs(totals[0] - totals[1]) <= 2 * rate * size < float("inf")


def tensors_by_name(arguments: Arguments) -> Tensors:
    """Writable views of each argument's dense tensors. An argument that has no elements is left out."""
    found = {
        name: [without_repeats(tensor) for _, tensor in dense_tensors(value) if tensor.numel()]
        for name, value in arguments.items()
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy of an argument's tensors as one flat tensor."""
    parts = [(torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in tensors]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.double() for part in parts]
    return torch.cat(parts)


@dataclass(frozen=True)
class _Footprint:
    """What one config did to one argument. Both tensors are flat."""

    final: torch.Tensor  # the argument's values after a run on the arguments as they were given
    written: torch.Tensor  # the mask of the elements that the config writes
    is_read: bool  # whether anything that the config wrote depends on what this argument held
    sensitivity: Callable[[], torch.Tensor | None]  # of each of `final`; the first call costs many runs


class _WriteTracker:
    """Runs configs on a case's guarded arguments, and sees which elements change."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.given = tensors_by_name(case.arguments)

    def written(self, configs: Sequence[Config], *, perturb: bool) -> list[set[str]]:
        """The arguments that each config changes.

        An output may hold the right values already, so `perturb` adds a run on other values.
        """
        found = [self._changed_by(config, self.given) for config in configs]
        for floats in (True, False) if perturb else ():
            # Integers may be indices or locks, so changing them is the last resort.
            if asked := [
                (config, names) for config, names in zip(configs, found, strict=True) if floats or not names
            ]:
                _perturb(values := tensors_by_name(copy_arguments(self._case.arguments)), floats=floats)
                for config, names in asked:
                    names |= self._changed_by(config, values)
        return found

    def footprints(
        self, config: Config, names: Collection[str], kept: Collection[str]
    ) -> dict[str, _Footprint]:
        """Poisons `names`, to see what a config overwrites and whether it reads it.

        Most are not read, which one try with all the floats shows. Otherwise each is poisoned in turn. Those
        in `kept` are not poisoned, and are assumed to be read.
        """
        finals = self._run(config, names, lambda _: None)[1]
        written = {name: _changed(flatten(self.given[name]), finals[name]) for name in names}

        def is_any_read(poisoned: Sequence[str]) -> bool:
            masks, is_read = dict(written), False
            for poison in POISONS:
                before, after = self._run(config, names, functools.partial(_poison, poisoned, finals, poison))
                seen = {name: masks[name] | _changed(before[name], after[name]) for name in names}
                masks |= {name: seen[name] for name in poisoned}
                is_read |= not all(_agree(after[each], finals[each], seen[each], tf32=True) for each in names)
                if is_read and len(poisoned) > 1:
                    return True  # The poison of one may have spread to the others.
            written.update(masks)
            return is_read

        read, unknown = set(kept), [name for name in names if name not in kept]
        floats = [name for name in unknown if finals[name].is_floating_point()]
        if len(floats) > 1 and not is_any_read(floats):
            unknown = [name for name in unknown if name not in floats]
        read |= {name for name in unknown if is_any_read([name])}

        def footprint(name: str) -> _Footprint:
            measure = functools.partial(self._sensitivity, config, name, finals[name])
            return _Footprint(finals[name], written[name], name in read, functools.cache(measure))

        return {name: footprint(name) for name in names}

    def is_aliased(self, name: str) -> bool:
        """Whether another argument starts at the same address, as in an in-place update."""
        starts = {(storage_key(t), t.data_ptr()) for t in self.given[name]}
        others = (t for other, tensors in self.given.items() if other != name for t in tensors)
        return any((storage_key(t), t.data_ptr()) in starts for t in others)

    def _sensitivity(self, config: Config, name: str, final: torch.Tensor) -> torch.Tensor | None:
        def run_twice(arguments: Arguments) -> list[dict[str, torch.Tensor]]:
            tracker = _WriteTracker(self._case.on_others()(arguments))
            return [tracker._run(config, [name], lambda _: None)[1] for _ in range(2)]

        tf32 = self._case.declaration.precision == "tf32"
        return voter_sensitivity(run_twice, self._case.arguments, {name: final}, tf32=tf32).get(name)

    def _changed_by(self, config: Config, values: Tensors) -> set[str]:
        """The arguments that a config changes when they hold these values."""
        arguments = self._case.arena.load(None)
        tensors = tensors_by_name(arguments)
        for tensor, value in zip(tensors_in(tensors), tensors_in(values), strict=True):
            bits_of(tensor).copy_(bits_of(value))
        self._case.run_unchecked(arguments, config)
        return {name for name in values if not all(map(same_bits, tensors[name], values[name]))}

    def _run(
        self, config: Config, names: Collection[str], prepare: Callable[[Tensors], None]
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Lets `prepare` change the arguments and runs a config. Returns `names` before and after the run."""
        arguments = self._case.arena.load(None)
        prepare(tensors := tensors_by_name(arguments))
        before = {name: flatten(tensors[name]) for name in names}
        self._case.run_unchecked(arguments, config)
        return before, {name: flatten(tensors[name]) for name in names}


def _poison(names: Sequence[str], finals: dict[str, torch.Tensor], poison: int, tensors: Tensors) -> None:
    """Fills arguments with values that differ from the `finals` which a config writes there."""
    for name, byte in zip(names, poison_bytes(poison, 0), strict=False):
        parts = finals[name].split([tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors[name]])
        for tensor, values in zip(tensors[name], parts, strict=True):
            if is_float(tensor) or tensor.dtype is torch.bool:
                poison_view(tensor, byte)
            else:  # An integer may be an index, so it is set only one above or below its final value.
                tensor.copy_(values.view(tensor.shape))
                (bits_of(tensor).add_ if poison == POISONS[0] else bits_of(tensor).sub_)(1)


def _perturb(tensors: Tensors, *, floats: bool) -> None:
    """Changes the floats or the integers, each tensor differently, so that no old output is still right."""
    for turn, tensor in enumerate(tensors_in(tensors), 1):
        is_plain = not tensor.is_complex() and Layout.of(tensor).density != "overlapping"
        if is_plain and tensor.is_floating_point() == floats:
            values = bits_of(tensor).reshape(-1).roll(turn).view(tensor.dtype).view(tensor.shape)
            tensor.copy_(values.float().nan_to_num(0.0, 0.0, 0.0) * 0.75 + turn / 64 if floats else values)


@dataclass
class _AgreeingConfigs:
    """Configs that leave the same values in an argument. Only the first one's footprint is kept."""

    first: _Footprint
    size: int  # how many elements the first one writes
    votes: int = 0


class _RoleVote:
    """Decides one argument's role from the footprints of several configs."""

    def __init__(self, given: torch.Tensor, tf32: bool) -> None:
        self._given, self._tf32 = given, tf32
        self._groups: list[_AgreeingConfigs] = []
        self._seen: list[tuple[int, bool]] = []  # how many elements each config wrote, and whether it read

    def add(self, footprint: _Footprint) -> None:
        size = int(footprint.written.sum())
        self._seen.append((size, footprint.is_read))
        for group in self._groups:
            where, is_alike = group.first.written | footprint.written, not _differ([group.size, size])
            if self._agree(group.first, footprint, where, may_cancel=is_alike):
                break
        else:
            self._groups.append(group := _AgreeingConfigs(footprint, size))
        group.votes += 1

    def role(self) -> Role:
        groups, half = self._groups, len(self._seen) / 2
        if len(groups) > 1 and sum(size == 0 and not is_read for size, is_read in self._seen) > half:
            return "workspace"  # Most configs do not use it, as when only some split their work.
        writers = [group for group in groups if group.size]
        if not writers or not _layouts_differ(writers):
            return self.compared_role()
        most, least = max(writers, key=lambda g: g.size), min(writers, key=lambda g: g.size)
        # If the two agree wherever both write, they have the same layout, and one of them stops early.
        stops_early = self._agree(most.first, least.first, most.first.written & least.first.written)
        if not stops_early and any(self._is_majority_total(group, writers) for group in writers):
            return "sums"
        has_majority = any(group.votes > half for group in groups)
        is_output = stops_early and most.size == self._given.numel()
        return self.compared_role() if has_majority or is_output else "workspace"

    def is_disputed(self, writers: Sequence[bool]) -> bool:
        """Whether the configs that leave it alone read it. Zeros are an accumulator's, and no input."""
        readers = [is_read for (_, is_read), writes in zip(self._seen, writers, strict=True) if not writes]
        return any(writers) and bool(readers) and all(readers) and bool(bits_of(self._given).any())

    def compared_role(self) -> Role:
        """The best fit among the roles whose elements are compared one by one."""
        whole = self._given.numel()
        overwritten = [size for size, is_read in self._seen if size and not is_read]
        if 2 * len(overwritten) < len(self._seen) and whole not in overwritten:
            return "updated"
        # A config may skip elements that the caller filled, as with zeros. A fill cannot be a stale output,
        # so it need not be poisoned.
        is_filled = bool((bits_of(self._given) == bits_of(self._given)[0]).all())
        if is_filled and any(size < whole for size in overwritten):
            return "updated"
        return "output" if whole in overwritten else "patch"

    def _is_majority_total(self, group: _AgreeingConfigs, writers: Sequence[_AgreeingConfigs]) -> bool:
        """Whether most configs, with different layouts among them, write the same total as this group."""
        final = group.first.final
        same = [each for each in writers if sums_agree(each.first.final, final, self._given, tf32=self._tf32)]
        return _layouts_differ(same) and sum(each.votes for each in same) > len(self._seen) / 2

    def _agree(
        self, one: _Footprint, other: _Footprint, where: torch.Tensor, *, may_cancel: bool = True
    ) -> bool:
        sensitivity = one.sensitivity if may_cancel else lambda: None
        return _agree(other.final, one.final, where, tf32=self._tf32, sensitivity=sensitivity)


def _layouts_differ(groups: Sequence[_AgreeingConfigs]) -> bool:
    return bool(groups) and _differ([group.size for group in groups])


def _differ(sizes: Sequence[int]) -> bool:
    return max(sizes) >= _OTHER_LAYOUT * min(sizes)


def _agree(
    one: torch.Tensor,
    other: torch.Tensor,
    where: torch.Tensor,
    *,
    tf32: bool,
    sensitivity: Callable[[], torch.Tensor | None] = lambda: None,
) -> bool:
    """Whether two flat tensors pass the built-in comparison at the elements that `where` selects.

    `sensitivity` gives that of `other`.
    """

    def measure() -> dict[str, torch.Tensor]:
        return {} if (found := sensitivity()) is None else {"": found[where]}

    if not (_changed(one, other) & where).any():
        return True  # This is the usual case, and selecting the elements is slow.
    one, other = (bits_of(each)[where].view(each.dtype) for each in (one, other))
    try:
        Comparator({"": other}, None, tf32=tf32, input_eps=0.0, measure_voter=measure).match({"": one})
    except Mismatch:
        return False
    return True


def _changed(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return bits_of(before) != bits_of(after)
