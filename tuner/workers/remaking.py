"""Having `inputs` make arguments: for a workload's sizes, and for other shapes in the scope of its call."""

import functools
import zlib
from typing import Any

import torch

from veritune.storage.values import Shape, words
from veritune.tuner.checking.inputs import (
    AxisSplit,
    axis_splits,
    conform,
    differing_scalars,
    seed_everything,
    split_axes,
)
from veritune.tuner.checking.mismatch import Unchecked
from veritune.tuner.declare.call import Arguments, Path, label, leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.scope.arguments import describe_arguments, device_of
from veritune.tuner.scope.layout import Layout
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Problem


class Remaker:
    def __init__(self, declaration: Declaration, problem: Problem, device: torch.device) -> None:
        self._declaration, self._problem, self._device = declaration, problem, device

    @functools.cached_property
    def tuned(self) -> Arguments:
        """The workload's own arguments."""
        if self._problem.packed is not None:
            return shipping.unpack(self._problem.packed)  # type: ignore[no-any-return]
        assert self._problem.sizes is not None
        arguments = self._make(self._problem.sizes, 0)
        self._expect_shape(arguments, self._problem.sizes)
        if tensors_in(arguments) and device_of(arguments).type != self._device.type:
            raise DeclarationError(
                f"{self._declaration.name}'s inputs were asked for {self._device} and made tensors on "
                f"{device_of(arguments)}. Pass `device` on to them, or tune on that device."
            )
        return arguments

    def remake(self, shape: Shape, turn: int) -> Arguments:
        """Arguments like the tuned ones, at this shape. Each `turn` has other values."""
        sizes, taken = {**(self._problem.sizes or {}), **shape}, self._declaration.size_parameters()
        asked = sizes if taken is None else {p.name: sizes[p.name] for p in taken if p.name in sizes}
        *others, last = self._recipes
        made = self._make(sizes, turn)

        def by(grouping: AxisSplit, replacements: dict[Path, Any]) -> Arguments:
            arguments = conform(split_axes(made, grouping), self.tuned, replacements)
            self._expect_shape(arguments, asked)
            return arguments

        for recipe in others:
            try:
                arguments = by(*recipe)
            except Exception:  # The last recipe changes least, and raises for them all.
                continue
            return self._in_scope(arguments)
        return self._in_scope(by(*last))

    def _make(self, sizes: Shape, turn: int) -> Arguments:
        # The seed does not follow the order of requests, so that `veritune check` makes the same values.
        seed_everything(zlib.crc32(f"{self._problem.seed} {turn}".encode()))
        return self._declaration.make_arguments(sizes, getattr(torch, self._problem.dtype), self._device)

    @functools.cached_property
    def _recipes(self) -> list[tuple[AxisSplit, dict[Path, Any]]]:
        """Ways from what `inputs` makes to the like of a real call, the most faithful first."""
        if self._problem.sizes is not None:
            return [({}, {})]
        shape = self._declaration.shape_of(self.tuned)
        made, recipes = self._make(shape, 0), []
        for grouping in axis_splits(made, self.tuned):
            replacements = self._replacements(split_axes(made, grouping), shape)
            # An int that names an axis may keep the tuned shape only because two of its sizes are equal.
            without_ints = {path: value for path, value in replacements.items() if type(value) is not int}
            recipes += [(grouping, replacements), (grouping, without_ints)]
        return recipes

    def _replacements(self, made: Arguments, shape: Shape) -> dict[Path, Any]:
        """What a real call passes that `inputs` would not, less the ints by which its shape is named."""

        def keeps_the_shape(path: Path, value: Any) -> bool:
            try:
                return self._declaration.shape_of(conform(made, self.tuned, {path: value})) == shape
            except Exception:  # Such as an axis that the made tensor lacks.
                return False

        return {
            path: v for path, v in differing_scalars(made, self.tuned).items() if keeps_the_shape(path, v)
        }

    def _in_scope(self, arguments: Arguments) -> Arguments:
        model = self.tuned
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
