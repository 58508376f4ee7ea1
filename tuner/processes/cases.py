"""The arguments that a workload's configs are checked on: its own, other values, and other shapes."""

import contextlib
import functools
import uuid
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.checking.blanks import Fills, for_other_shapes, refill
from veritune.tuner.checking.case import Case, CheckPolicy, Watch
from veritune.tuner.checking.copies import is_foreign_array, map_tensors
from veritune.tuner.checking.inputs import (
    AxisSplit,
    axis_splits,
    conform,
    differing_scalars,
    same_values,
    seed_everything,
    split_axes,
    vary_values,
)
from veritune.tuner.checking.mismatch import Unchecked
from veritune.tuner.declare.call import Arguments, Path, label, leaves, tensors_in
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.transfer import PackedArguments
from veritune.tuner.scope.arguments import Layout, describe_arguments, device_of
from veritune.tuner.scope.conditions import is_attribute, with_attributes
from veritune.tuner.scope.devices import free_memory
from veritune.tuner.scope.modes import current as current_modes
from veritune.tuner.scope.overlaps import with_overlaps
from veritune.tuner.scope.references import full_name
from veritune.tuner.scope.tensors import needing_gradients


@dataclass(frozen=True)
class WorkloadSpec:
    """A workload as it is sent to a child. It has either `sizes` for `inputs`, or `packed` real arguments.

    `gradients` has the labels of the arguments that need gradients. With None, `inputs` decides that.
    """

    sizes: dict[str, Any] | None
    packed: PackedArguments | None = field(repr=False)
    dtype: str
    seed: int
    cache: Literal["cold", "warm"]
    timeout: float
    gradients: tuple[str, ...] | None = None
    modes: dict[str, str] = field(default_factory=current_modes)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


def bytes_in(arguments: Arguments) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(arguments))


class Cases:
    """Makes the cases of one workload inside the runner, and keeps them while memory allows."""

    def __init__(self, kernel: Kernel, spec: WorkloadSpec, device: torch.device, watch: Watch) -> None:
        self._declaration, self._device, self._watch = kernel.declaration, device, watch
        self._inputs, self.policy = _InputMaker(kernel, spec, device), CheckPolicy()
        self._kept: dict[str, Case] = {}
        self._on_loan: str | None = None  # The key of a case that is kept only until another is made.
        self._gradients = spec.gradients

    @functools.cached_property
    def tuned(self) -> Case:
        """The workload's own arguments."""
        arguments = self._inputs.tuned
        # No such array is copied for a run, so a config would be compared with its own output.
        for path, leaf in leaves(arguments):
            if is_foreign_array(leaf) and (path[0] in self._declaration.written or not tensors_in(arguments)):
                raise DeclarationError(
                    f'{self._declaration.name}\'s argument "{label(path)}" is a {full_name(leaf)}, and only '
                    "torch tensors can be checked. Pass torch.from_dlpack(array), which shares its memory."
                )
        return self._case("tuned", arguments)

    @functools.cached_property
    def gradients(self) -> tuple[str, ...]:
        """The labels of the arguments that need gradients."""
        return needing_gradients(self._inputs.tuned) if self._gradients is None else self._gradients

    @functools.cached_property
    def shape(self) -> dict[str, Any]:
        return self._declaration.shape_of(self.tuned.arguments)

    def set_policy(self, policy: CheckPolicy) -> None:
        vars(self.policy).update(vars(policy))  # In place, because the cases that exist share it.

    def fresh(self, turn: int, fills: Fills | None = None) -> Case:
        """The tuned shape with other values. Odd turns reuse its addresses, as a caching allocator would.

        `fills` take the place of the policy's.
        """
        fills = (self.policy.fills or {}) if fills is None else fills
        if (key := f"fresh {turn} {fills}") in self._kept:
            return self._kept[key]
        self._end_loan()
        declaration, tuned, made = self._declaration, self.tuned, None
        if declaration.inputs is not None:
            with contextlib.suppress(Exception):  # `inputs` may not know a real call's sizes.
                made = self._inputs.at(self.shape, turn)
        if made is None or same_values(made, tuned.arguments, declaration):
            arguments = vary_values(refill(declaration, tuned.arguments, fills, turn), declaration, turn)
        else:
            arguments = refill(declaration, made, fills, turn)
        return self._case(key, arguments, recycle=tuned) if turn % 2 else self._keep(key, arguments)

    def at(self, shape: Shape) -> Case:
        """The case for another shape. Raises NotApplicable if that makes no sense, or is in another scope."""
        fills = for_other_shapes(self.policy.fills or {})
        if (key := f"{key_of(shape)} {fills}") in self._kept:
            return self._kept[key]
        self._end_loan()
        return self._keep(key, refill(self._declaration, self._inputs.at(shape, 0), fills, 0))

    def outvoted(self) -> dict[str, dict[str, Any]]:
        """The keys of the configs that have lost a vote on a case that is kept, each with such a shape."""
        cases = (*self._kept.values(), self.tuned)
        return {key: self._declaration.shape_of(case.arguments) for case in cases for key in case.outvoted}

    def served_at(self, config: Config, shape: Shape, bucket: Bucket) -> tuple[Case, dict[str, Any]] | None:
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
        return (case, real) if bucket.holds(real) and declaration.applies(config, real) else None

    def _case(self, key: str, arguments: Arguments, recycle: Case | None = None) -> Case:
        declaration = self._declaration
        # Autograd refuses a write to a leaf that requires grad. A `Tape` tracks such arguments its own way.
        if written := needing_gradients(
            {n: arguments[n] for n in (*declaration.outputs, *declaration.mutates)}
        ):
            arguments = map_tensors(arguments, lambda t: t, {*needing_gradients(arguments)} - {*written})
        return Case(declaration, arguments, self._watch, self.policy, recycle, zlib.crc32(key.encode()))

    def _keep(self, key: str, arguments: Arguments) -> Case:
        """Makes a case, and keeps it for the next finalist if all that are kept take little of the memory.

        A larger one is kept until another is made, as each trial of a search may ask for the same one.
        """
        case, free = self._case(key, arguments), free_memory(self._device)
        # With its copies and the reference in float64, a case takes about ten times its arguments.
        own, *others = (10 * bytes_in(each.arguments) for each in (case, *self._kept.values()))
        if own < free // 2:
            self._kept[key] = case
            self._on_loan = None if own + sum(others) < free // 8 else key
        return case

    def _end_loan(self) -> None:
        if self._on_loan is not None:
            del self._kept[self._on_loan]
            self._on_loan = None


class _InputMaker:
    """Has `inputs` make arguments that are like the workload's own in dtypes, layouts, flags and overlaps."""

    def __init__(self, kernel: Kernel, spec: WorkloadSpec, device: torch.device) -> None:
        self._kernel, self._declaration, self._spec, self._device = kernel, kernel.declaration, spec, device

    @functools.cached_property
    def tuned(self) -> Arguments:
        if self._spec.packed is not None:
            return self._spec.packed.unpack()
        assert self._spec.sizes is not None
        arguments = self._make(self._spec.sizes, 0)
        self._expect_shape(arguments, self._spec.sizes)
        if tensors_in(arguments) and device_of(arguments).type != self._device.type:
            raise DeclarationError(
                f"{self._declaration.name}'s inputs were asked for {self._device} and made tensors on "
                f"{device_of(arguments)}. Pass `device` on to them, or tune on that device."
            )
        return arguments

    def at(self, shape: Shape, turn: int) -> Arguments:
        """Arguments like the tuned ones, at this shape. Each `turn` has other values."""
        sizes, taken = {**(self._spec.sizes or {}), **shape}, self._declaration.size_parameters()
        asked = sizes if taken is None else {p.name: sizes[p.name] for p in taken if p.name in sizes}
        *others, last = self._adaptations
        made = self._make(sizes, turn)

        def adapted(split: AxisSplit, scalars: dict[Path, Any]) -> Arguments:
            arguments = conform(split_axes(made, split), self.tuned, scalars)
            arguments = with_overlaps(with_attributes(arguments, self._own_conditions), self._conditions)
            self._expect_shape(arguments, asked)
            return arguments

        for adaptation in others:
            try:
                arguments = adapted(*adaptation)
            except Exception:  # The last one changes least, so its error is the one to show.
                continue
            return self._expect_scope(arguments)
        return self._expect_scope(adapted(*last))

    def _make(self, sizes: Shape, turn: int) -> Arguments:
        # The seed does not depend on the order of requests, so that `veritune check` makes the same values.
        seed_everything(zlib.crc32(f"{self._spec.seed} {turn}".encode()))
        return self._declaration.make_arguments(sizes, getattr(torch, self._spec.dtype), self._device)

    @functools.cached_property
    def _adaptations(self) -> list[tuple[AxisSplit, dict[Path, Any]]]:
        """Ways to give what `inputs` makes the ranks and scalars of a real call, the most faithful first."""
        if self._spec.sizes is not None:
            return [({}, {})]
        shape = self._declaration.shape_of(self.tuned)
        made, adaptations = self._make(shape, 0), []
        for split in axis_splits(made, self.tuned):
            scalars = self._real_scalars(split_axes(made, split), shape)
            # An int that names an axis may keep the tuned shape only because two of its sizes are equal.
            without_ints = {path: value for path, value in scalars.items() if type(value) is not int}
            adaptations += [(split, scalars), (split, without_ints)]
        return adaptations

    @functools.cached_property
    def _conditions(self) -> dict[str, str]:
        return self._conditions_of(self.tuned)

    @functools.cached_property
    def _own_conditions(self) -> dict[str, str]:
        """Those of a real call that `inputs` would not give it. The others may follow from its sizes."""
        if self._spec.sizes is not None or not self._conditions:
            return {}
        usual = self._conditions_of(self._make(self._declaration.shape_of(self.tuned), 0))
        return dict(self._conditions.items() - usual.items())

    def _conditions_of(self, arguments: Arguments) -> dict[str, str]:
        """The attributes and the overlaps that a call's scope has."""
        return self._kernel.readings.of_call(arguments, self._device, {}).conditions.attributes

    def _real_scalars(self, made: Arguments, shape: Shape) -> dict[Path, Any]:
        """The scalars of the real call that `inputs` would not pass, apart from those that set the shape."""

        def keeps_the_shape(path: Path, value: Any) -> bool:
            try:
                return self._declaration.shape_of(conform(made, self.tuned, {path: value})) == shape
            except Exception:  # It may name an axis that the made tensor lacks.
                return False

        scalars = differing_scalars(made, self.tuned)
        return {path: value for path, value in scalars.items() if keeps_the_shape(path, value)}

    def _expect_scope(self, arguments: Arguments) -> Arguments:
        made, wanted = describe_arguments(arguments), describe_arguments(self.tuned)
        differing = sorted(name for name in {*made, *wanted} if made.get(name) != wanted.get(name))
        values = {label(path): leaf for path, leaf in leaves(arguments)}
        tuned = {label(path): leaf for path, leaf in leaves(self.tuned)}
        for name in differing:
            if not _differs_by_size_alone(values.get(name), tuned.get(name)):
                raise Unchecked(f'inputs cannot make "{name}" as {wanted.get(name)}, as in the tuned call')
        lost = (
            dict(self._conditions.items() - self._conditions_of(arguments).items())
            if self._conditions
            else {}
        )
        for name in sorted(filter(is_attribute, lost)):
            raise Unchecked(
                f'inputs cannot make "{name}" as {lost[name]}. If it is a size, have `shape` read it'
            )
        if differing or lost:
            raise NotApplicable("calls of this shape are in another scope")
        return arguments

    def _expect_shape(self, arguments: Arguments, asked: Shape) -> None:
        made = self._declaration.shape_of(arguments)
        if wrong := {name: made[name] for name in asked if name in made and made[name] != asked[name]}:
            raise DeclarationError(
                f"{self._declaration.name}'s inputs do not give the shape asked for: "
                f"{words({name: asked[name] for name in wrong})} gave {words(wrong)}."
            )


def _differs_by_size_alone(value: object, tuned: object) -> bool:
    """An axis of size 1 has no stride, offsets outgrow 32 bits, and a flag may follow from a size."""
    if not (isinstance(value, torch.Tensor) and isinstance(tuned, torch.Tensor)):
        return isinstance(value, bool | str) and type(value) is type(tuned)
    has_lost_an_axis = value.dim() == tuned.dim() and any(
        a <= 1 < b for a, b in zip(value.shape, tuned.shape, strict=True)
    )
    return Layout.of(value).large != Layout.of(tuned).large or has_lost_an_axis
