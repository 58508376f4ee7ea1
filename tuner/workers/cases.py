"""The cases of one workload, inside a worker: the tuned call, fresh values for it, and other sizes."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from veritune.storage.ranges import Bucket, holds
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.checking.case import Case, Watch
from veritune.tuner.checking.inputs import conform, departures, same_values, seed_everything, varied
from veritune.tuner.checking.ranks import Grouping, groupings, regrouped
from veritune.tuner.declare.call import Path, label, leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.lookup.layout import Layout
from veritune.tuner.lookup.scope import describe_arguments, device_of, tensors_in
from veritune.tuner.platform.devices import free_memory
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Problem


class Unchecked(Exception):
    """No call could be made for a shape, so nothing is known of any config there."""


def bytes_in(arguments: Arguments) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(arguments))


class Cases:
    def __init__(
        self, declaration: Declaration, problem: Problem, device: torch.device, watch: Watch
    ) -> None:
        self.problem, self._declaration, self._device, self._watch = problem, declaration, device, watch
        self.jury: list[Config] = []
        self._others: dict[str, tuple[Case, int]] = {}

    @functools.cached_property
    def tuned(self) -> Case:
        if self.problem.packed is not None:
            return self._case(shipping.unpack(self.problem.packed))
        assert self.problem.sizes is not None
        arguments = self._make(self.problem.sizes, self._dtype, 0)
        self._expect_shape(arguments, self.problem.sizes)
        if tensors_in(arguments) and device_of(arguments).type != self._device.type:
            raise DeclarationError(
                f"{self._declaration.name}'s inputs were asked for {self._device} and made tensors on "
                f"{device_of(arguments)}. Pass `device` on to them, or tune on that device."
            )
        return self._case(arguments)

    @functools.cached_property
    def shape(self) -> dict[str, Any]:
        return self._declaration.shape_of(self.tuned.arguments)

    def seat(self, jury: Sequence[Config]) -> None:
        self.jury[:] = jury  # In place: the cases hold this list.

    def fresh(self, turn: int) -> Case:
        """The tuned shape with other values. Odd turns reuse its addresses, as a caching allocator would."""
        key = f"fresh {turn}"
        if key not in self._others:
            tuned, arguments = self.tuned, None
            if self._declaration.inputs is not None:
                try:
                    arguments = self._remake(self.shape, turn)
                except Exception:  # `inputs` may not know a real call's sizes; its own values will do.
                    arguments = None
            if arguments is None or same_values(arguments, tuned.arguments, self._declaration):
                arguments = varied(tuned.arguments, self._declaration, turn)
            return self._keep(key, self._case(arguments, tuned if turn % 2 else None), is_kept=turn % 2 == 0)
        return self._others[key][0]

    def at(self, shape: Shape | None) -> Case:
        """The case for another shape. It declines one that makes no sense, or falls in another scope."""
        if shape is None:
            return self.tuned
        key = key_of(shape)
        if key not in self._others:
            return self._keep(key, self._case(self._remake(shape, 0)), is_kept=True)
        return self._others[key][0]

    def serving(self, config: Config, shape: Shape, bucket: Bucket) -> tuple[Case, dict[str, Any]] | None:
        """The case that `inputs` makes for these sizes, with its shape, if an entry would be served there."""
        declaration, taken = self._declaration, self._declaration.size_parameters()
        has_derived_sizes = taken is not None and not shape.keys() <= {p.name for p in taken}
        if not (has_derived_sizes or declaration.applies(config, shape)):
            return None
        try:
            case = self.at(shape)
        except NotApplicable:
            return None
        real = declaration.shape_of(case.arguments)
        return (case, real) if holds(bucket, real) and declaration.applies(config, real) else None

    @functools.cached_property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, self.problem.dtype)  # type: ignore[no-any-return]

    def _case(self, arguments: Arguments, recycle: Case | None = None) -> Case:
        return Case(self._declaration, arguments, self._watch, self.jury, recycle)

    def _keep(self, key: str, case: Case, *, is_kept: bool) -> Case:
        """Keeps a case for the next finalist, while that takes a small share of the memory."""
        size = 10 * bytes_in(case.arguments)
        held = sum(size for _, size in self._others.values())
        if is_kept and held + size < free_memory(self._device) // 8:
            self._others[key] = case, size
        return case

    def _make(self, sizes: Shape, dtype: torch.dtype, turn: int) -> Arguments:
        # Not by the order of requests, so that `veritune check` makes the same values.
        seed_everything(zlib.crc32(f"{self.problem.seed} {turn}".encode()))
        return self._declaration.make_arguments(sizes, dtype, self._device)

    @functools.cached_property
    def _recipes(self) -> list[tuple[Grouping, dict[Path, Any]]]:
        """Ways from what `inputs` makes to the like of a real call, the most faithful first."""
        if self.problem.sizes is not None:
            return [({}, {})]
        made, recipes = self._make(self.shape, self._dtype, 0), []
        for grouping in groupings(made, self.tuned.arguments):
            replacements = self._replacements(regrouped(made, grouping))
            # An axis may keep the tuned shape only because two of its sizes are equal.
            without_ints = {path: value for path, value in replacements.items() if type(value) is not int}
            recipes += [(grouping, replacements), (grouping, without_ints)]
        return recipes

    def _replacements(self, made: Arguments) -> dict[Path, Any]:
        """What a real call passes that `inputs` would not, less the ints by which its shape is named."""
        model = self.tuned.arguments

        def keeps_the_shape(path: Path, value: Any) -> bool:
            try:
                return self._declaration.shape_of(conform(made, model, {path: value})) == self.shape
            except Exception:  # Such as an axis that the made tensor lacks.
                return False

        return {path: v for path, v in departures(made, model).items() if keeps_the_shape(path, v)}

    def _remake(self, shape: Shape, turn: int) -> Arguments:
        sizes, taken = {**(self.problem.sizes or {}), **shape}, self._declaration.size_parameters()
        asked = sizes if taken is None else {p.name: sizes[p.name] for p in taken if p.name in sizes}
        *others, last = self._recipes
        made = self._make(sizes, self._dtype, turn)

        def by(grouping: Grouping, replacements: dict[Path, Any]) -> Arguments:
            arguments = conform(regrouped(made, grouping), self.tuned.arguments, replacements)
            self._expect_shape(arguments, asked)
            return arguments

        for recipe in others:
            try:
                arguments = by(*recipe)
            except Exception:  # The last recipe changes least, and raises for them all.
                continue
            return self._in_scope(arguments)
        return self._in_scope(by(*last))

    def _in_scope(self, arguments: Arguments) -> Arguments:
        model = self.tuned.arguments
        made, wanted = describe_arguments(arguments), describe_arguments(model)
        differing = sorted(name for name in {*made, *wanted} if made.get(name) != wanted.get(name))
        tensors, models = ({label(path): leaf for path, leaf in leaves(each)} for each in (arguments, model))
        for name in differing:
            if not _differs_by_size_alone(tensors.get(name), models.get(name)):
                raise Unchecked(f'inputs cannot make "{name}" as {wanted.get(name)}, as in the tuned call')
        if differing:
            raise NotApplicable("calls of this shape are in another scope")
        return arguments

    def _expect_shape(self, arguments: Arguments, asked: Shape) -> None:
        made = self._declaration.shape_of(arguments)
        if wrong := {name: made[name] for name in asked if name in made and made[name] != asked[name]}:
            raise DeclarationError(
                f"{self._declaration.name}'s inputs do not give the shape asked for: "
                f"{words({name: asked[name] for name in wrong})} gave {words(wrong)}."
            )


def _differs_by_size_alone(tensor: object, model: object) -> bool:
    """An axis of size 1 has no stride, offsets outgrow 32 bits, and a flag may follow from a size."""
    if not (isinstance(tensor, torch.Tensor) and isinstance(model, torch.Tensor)):
        return isinstance(tensor, bool | str) and type(tensor) is type(model)
    layout, wanted = Layout.of(tensor), Layout.of(model)
    has_lost_an_axis = tensor.dim() == model.dim() and any(
        a <= 1 < b for a, b in zip(tensor.shape, model.shape, strict=True)
    )
    return layout.large != wanted.large or has_lost_an_axis
