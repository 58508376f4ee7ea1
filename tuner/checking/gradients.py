"""Checks a backward pass: the gradients that a config gives its arguments for random seeds.

A seed is the gradient that arrives at an output. The gradients are treated as the output of a second call,
whose arguments are the kernel's and the seeds, so they get the same comparison and the same vote.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward

from veritune.tuner.checking.copies import copy_arguments, dense_tensors, is_inexact, map_tensors
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.checking.reference import ExpectedOutput, Output, Voter, majority_vote
from veritune.tuner.checking.topk import selection_axis
from veritune.tuner.declare.call import Arguments, label, map_leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.tensors import every_tensor, inner_tensors

_ByLabel = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Backward:
    """Which gradients a workload's checks compare.

    Attributes:
        arguments: The labels of the arguments that need gradients.
        outputs: The labels of the outputs that get seeds.
        is_voted: The policy's voters give the expected gradients, since no reference does.
    """

    arguments: Sequence[str]
    outputs: Sequence[str]
    is_voted: bool = False


class Tape:
    """The `arguments` for one run, in the memory of the given ones. Autograd tracks those with `labels`."""

    def __init__(self, declaration: Declaration, arguments: Arguments, labels: Collection[str]) -> None:
        tracked = map_tensors(arguments, lambda tensor: tensor, labels)
        self._leaves = {label(path): t for path, t in every_tensor(tracked) if t.requires_grad}
        # Autograd refuses a write to a leaf. A caller would pass an activation there, but not a parameter.
        written = tensors_in([tracked[name] for name in (*declaration.outputs, *declaration.mutates)])
        activations = (t for t in written if t.requires_grad and not isinstance(t, torch.nn.Parameter))
        aliases = {id(tensor): _Activation.apply(tensor) for tensor in activations}
        self._own_nodes = [alias.grad_fn for alias in aliases.values()]
        self.arguments: Arguments = map_leaves(lambda _, value: aliases.get(id(value), value), tracked)

    def differentiable(self, output: Output) -> dict[str, bool]:
        """Whether each float output of a run has a gradient. It runs the backward pass to find out."""
        written = {id(tensor) for tensor in tensors_in(output.written)}
        # Of an argument that is written and also returned, only the first is sure to be in every output.
        result = map_leaves(lambda _, value: None if id(value) in written else value, output.result)
        floats = _floats_in(replace(output, result=result))
        found = [name for name, t in floats.items() if t.grad_fn and t.grad_fn not in self._own_nodes]
        seeds = {name: _random_like(floats[name], 0) for name in found}
        is_connected = bool(self.backward(output, map_tensors(seeds, torch.clone)))
        return {name: is_connected and name in found for name in floats}

    def backward(self, output: Output, seeds: _ByLabel) -> _ByLabel:
        """The gradients of those tracked arguments that get one. No tensor's `.grad` is touched."""
        seeded = {name: t for name, t in _floats_in(output).items() if name in seeds and t.requires_grad}
        if not (seeded and self._leaves):
            return {}
        torch.clear_autocast_cache()  # As leaving an autocast block does, which precedes a backward pass.
        with torch._C._DisableAutocast():
            # This is `torch.autograd.grad`, less a test of the seeds that imports SymPy in each child.
            gradients = _engine_run_backward(
                tuple(seeded.values()),
                grad_tensors=tuple(seeds[name] for name in seeded),
                keep_graph=False,
                create_graph=False,
                inputs=tuple(self._leaves.values()),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        return {name: each for name, each in zip(self._leaves, gradients, strict=True) if each is not None}

    def gradients(self, output: Output, seeds: _ByLabel) -> Output:
        """The gradients to compare, with zeros for None. Copied seeds get guards, and may be overwritten."""
        found = self.backward(output, map_tensors(seeds, torch.clone))
        missing = {name: leaf for name, leaf in self._leaves.items() if name not in found}
        found |= map_tensors(missing, torch.zeros_like, ())
        # The parts of a wrapper's gradient must not take the names of its inner tensors' own gradients.
        wrappers = {name for name, leaf in self._leaves.items() if inner_tensors(leaf)}
        return Output(None, {name + ".grad" * (name in wrappers): found[name] for name in self._leaves})


class _Activation(torch.autograd.Function):
    """Gives a leaf's memory to a tensor that has a history, and so may be written in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return map_tensors(leaf, lambda tensor: tensor, ())

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor) -> torch.Tensor:
        return seeds[0]


class GradientCheck:
    """The seeds for one set of arguments, and the comparison of the gradients that they lead to.

    Each `variant` has other seeds.
    """

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        forward: ExpectedOutput,
        backward: Backward,
        variant: int,
    ) -> None:
        self._declaration, self._forward, self._labels = declaration, forward, backward.arguments
        outputs = (item for item in _floats_in(forward.output).items() if item[0] in backward.outputs)
        self.seeds = {name: _random_like(like, variant + n) for n, (name, like) in enumerate(outputs)}
        call = declaration.signature.unbind(arguments)
        if (axis := selection_axis(declaration.compare, (*call.args, *call.kwargs.values()))) is not None:
            # A top-k may come in any order, so its k values share a seed.
            self.seeds = {n: s.narrow(axis, 0, 1).expand_as(s).contiguous() for n, s in self.seeds.items()}
        self._call = {"arguments": arguments, "seeds": self.seeds}
        self._built_in = replace(declaration, compare=None)

    def from_reference(self) -> ExpectedOutput:
        def run(call: Arguments) -> Output:
            assert self._forward.rerun is not None
            tape = Tape(self._declaration, call["arguments"], self._labels)
            return tape.gradients(self._forward.rerun(tape.arguments), call["seeds"])

        return ExpectedOutput(self._built_in, self._call, run(copy_arguments(self._call)), run)

    def vote(self, voters: Sequence[Voter]) -> tuple[ExpectedOutput, list[int]]:
        return majority_vote(self._built_in, self._call, voters)

    def compare(self, expected: ExpectedOutput, got: Output) -> None:
        """Raises a `Mismatch` unless each gradient passes the built-in comparison, or the kernel's own."""
        try:
            expected.check(got)
        except Mismatch as mismatch:
            right = expected.output.written
            if not all(self._passes_own_compare(got.written[name], right[name]) for name in right):
                raise type(mismatch)(f"the gradient of {mismatch.what}", mismatch.detail) from None

    def _passes_own_compare(self, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """A `compare` for a single tensor may be there to loosen the tolerance, which gradients need too."""

        def passes(tensor: torch.Tensor) -> bool:
            try:
                judge.check(Output(tensor, {}))
            except Mismatch:
                return False
            return True

        if self._declaration.compare is None or not torch.is_tensor(self._forward.output.result):
            return False
        judge = ExpectedOutput(self._declaration, self._call["arguments"], Output(expected, {}))
        return passes(got) and not passes(2 * expected)  # One that passes anything shows nothing.


def _floats_in(output: Output) -> _ByLabel:
    return {label(path): tensor for path, tensor in every_tensor(output) if is_inexact(tensor.dtype)}


def _random_like(output: torch.Tensor, seed: int) -> torch.Tensor:
    """A seed for an output. It has the output's class, unless that holds other dtypes, as a quantised one."""
    generator = torch.Generator(output.device).manual_seed(seed)

    def random(like: torch.Tensor) -> torch.Tensor:
        dtype = torch.complex64 if like.is_complex() else torch.float32
        return torch.randn(like.shape, generator=generator, dtype=dtype, device=like.device).to(like.dtype)

    is_uniform = {inner.dtype for _, inner in dense_tensors(output)} == {output.dtype}
    return (
        map_tensors(output, random, ()) if is_uniform and type(output) is not torch.Tensor else random(output)
    )
