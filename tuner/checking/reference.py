"""Computes the expected output of a call, from the reference or by majority vote, and checks runs by it."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from veritune.tuner.checking.comparison import Comparator, Parts, PreciseReference, voter_sensitivity
from veritune.tuner.checking.copies import (
    copy_arguments,
    dense_tensors,
    is_foreign_array,
    map_tensors,
    placement,
    same_bits,
    unwrap,
)
from veritune.tuner.checking.mismatch import Mismatch, Outvoted
from veritune.tuner.declare.call import Arguments, Path, children, label, leaves, map_leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration


class NoMajority(Exception):
    """The kernel has no reference, and too few configs agree on an output."""


class SplitVote(NoMajority):
    """Enough configs ran, and they disagree."""


@dataclass(frozen=True)
class Output:
    """All that a run produced: its return value, and the arguments declared in `outputs` or `mutates`."""

    result: Any
    written: Arguments

    @classmethod
    def of(cls, declaration: Declaration, result: Any, arguments: Arguments) -> "Output":
        written = (*declaration.outputs, *declaration.mutates)
        return cls(result, {name: arguments[name] for name in written if name not in declaration.dead_inputs})

    def clone(self) -> "Output":
        """A copy of every tensor. One that is both returned and written is still one tensor in the copy."""
        return map_tensors(self, torch.clone, ())

    def detached(self) -> "Output":
        return map_tensors(self, lambda tensor: tensor, ())

    def parts(self, *, result: bool = True, without: object = None) -> Parts:
        """The values to compare, by the names that a rejection gives them.

        Written arguments that appear in `without` are left out, and so is the result unless `result` is set.
        """
        parts, left_out = {}, {id(tensor) for tensor in tensors_in(without)}
        if result and self.result is not None:
            for path, value in leaves(self.result):
                for at, part in _comparable(path or (0,), value):
                    parts[f"output {label((repr(at[0]), *at[1:]))}"] = part
        for path, value in leaves(self.written):
            if id(value) not in left_out:
                parts |= {f'argument "{label(at)}"': part for at, part in _comparable(path, value)}
        return parts

    def returns_its_arguments(self) -> bool:
        """Whether the run wrote arguments, and returned either those or nothing."""
        written = {_identity(tensor) for tensor in tensors_in(self.written)}
        return bool(self.written) and all(
            leaf is None or _identity(leaf) in written for _, leaf in leaves(self.result)
        )

    def for_custom_compare(self, has_result: bool) -> Any:
        """The result, or the written arguments if there is none."""
        if has_result:
            return self.result
        values = tuple(self.written.values())
        return values[0] if len(values) == 1 else values


# Gives a config's outputs from two runs on other arguments.
RunTwice = Callable[[Arguments], Sequence[Output]]


@dataclass(frozen=True)
class Voter:
    """A config in a vote. `run` gives its output on the arguments that are voted on."""

    run: Callable[[], Output]
    run_twice: RunTwice


class PartialCompare(abc.ABC):
    """A `compare` that judges only some written arguments, and leaves the rest to the built-in comparison."""

    @abc.abstractmethod
    def judges(self, name: str) -> bool: ...


class ExpectedOutput:
    """The right output for one set of arguments.

    `rerun` computes it for other arguments, which lets the comparison repeat it in higher precision. An
    output that a config gave has `run_twice` instead.
    """

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        output: Output,
        rerun: Callable[[Arguments], Output] | None = None,
        run_twice: RunTwice | None = None,
    ) -> None:
        self._declaration, self._arguments, self.output, self.rerun = declaration, arguments, output, rerun
        parts, precise = output.parts(), None
        if rerun is not None:
            precise = functools.partial(PreciseReference, lambda each: rerun(each).parts(), arguments, parts)
        floats = [tensor.dtype for _, tensor in dense_tensors(arguments) if tensor.is_floating_point()]
        input_eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
        tf32 = declaration.precision == "tf32"
        measure = run_twice and functools.partial(
            voter_sensitivity,
            lambda each: [run.parts() for run in run_twice(each)],
            arguments,
            parts,
            tf32=tf32,
        )
        self._comparator = Comparator(parts, precise, tf32=tf32, input_eps=input_eps, measure_voter=measure)

    @classmethod
    def from_reference(cls, declaration: Declaration, arguments: Arguments) -> "ExpectedOutput":
        """Runs the reference. It may write the kernel's output arguments, or return their values instead."""

        def run(copies: Arguments) -> Output:
            assert declaration.reference is not None
            result = declaration.signature.prepare(declaration.reference, copies)()
            return Output.of(declaration, result, copies)

        copies = copy_arguments(arguments)
        versions = _versions(Output.of(declaration, None, copies))
        output = run(copies)
        if _versions(output) == versions and _returns_instead_of_writing(output, arguments):
            return cls(declaration, arguments, _as_written(output), lambda other: _as_written(run(other)))
        return cls(declaration, arguments, output, run)

    def prepare(self) -> None:
        """Does the comparison's costly work ahead of time, for a caller that would otherwise be idle."""
        if self._declaration.compare is None:
            self._comparator.prepare()

    def check(self, got: Output) -> None:
        """Raises a `Mismatch` unless `got` is right."""
        expected = self.output
        # The kernel may return the arguments that it wrote while the reference returns None, or the reverse.
        is_in_place = got.returns_its_arguments() and expected.returns_its_arguments()
        has_result = not is_in_place or not (got.result is None or expected.result is None)
        if (compare := self._declaration.compare) is not None:
            compared = got.for_custom_compare(has_result)
            self._custom_compare(compared, expected.for_custom_compare(has_result))
            if isinstance(compare, PartialCompare):
                compared = [value for name, value in got.written.items() if compare.judges(name)]
            self._comparator.match(got.parts(result=False, without=compared))
            return
        if has_result and (children(got.result) is None) != (children(expected.result) is None):
            kinds = f"got a {type(got.result).__name__}, expected a {type(expected.result).__name__}"
            raise Mismatch("its result has the wrong structure", kinds)
        parts = got.parts(result=has_result)
        if missing := [name for name in expected.parts(result=has_result) if name not in parts]:
            raise Mismatch(f"it does not return {missing[0]}")
        if not parts:
            raise Mismatch("nothing can be compared: it returns nothing, and has no outputs or mutates")
        self._comparator.match(parts)

    def _custom_compare(self, got: Any, expected: Any) -> None:
        """Calls the kernel's own `compare`, which may reject an output by raising or by returning False."""
        declaration = self._declaration
        assert declaration.compare is not None
        call = declaration.signature.unbind(self._arguments)
        try:
            verdict = declaration.compare(got, expected, (*call.args, *call.kwargs.values()))
        except (Mismatch, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A wrong output can raise anything, such as an index out of range.
            how = "fails" if isinstance(error, AssertionError) else f"raises {type(error).__name__}"
            raise Mismatch(f"compare {how}", " ".join(str(error).split()).rstrip(".")[:400]) from error
        if verdict is not None and not verdict:
            raise Mismatch(f"compare returns {verdict}")


class VotedOutput(ExpectedOutput):
    """The output that some configs gave. To differ from it is weaker evidence than to fail the reference."""

    def check(self, got: Output) -> None:
        try:
            super().check(got)
        except Mismatch as mismatch:
            raise Outvoted(mismatch.what, mismatch.detail) from mismatch.__cause__


def majority_vote(
    declaration: Declaration, arguments: Arguments, voters: Sequence[Voter], *, ask_all: bool = True
) -> tuple[ExpectedOutput, list[int]]:
    """The output on which more than half of the voters that run agree, and the indices of those voters.

    Without `ask_all`, the vote ends when the voters that are left could not change it.
    """
    groups: list[tuple[ExpectedOutput, list[int]]] = []
    for number, voter in enumerate(voters):
        if not ask_all and any(2 * len(members) > len(voters) for _, members in groups):
            break
        try:
            output = voter.run()
        except Exception:
            continue  # The voter abstains. Its own trial will report the failure.
        for expected, members in groups:
            with contextlib.suppress(Mismatch):
                expected.check(output)
                members.append(number)
                break
        else:
            groups.append((VotedOutput(declaration, arguments, output, run_twice=voter.run_twice), [number]))
    sizes = sorted((len(members) for _, members in groups), reverse=True)
    if sum(sizes) < 2:
        raise NoMajority(
            "there is no reference, and no two configs passed alone, to be checked against each other"
        )
    if 2 * sizes[0] <= sum(sizes):
        split = " to ".join(map(str, sizes))
        raise SplitVote(f"there is no reference, and the configs disagree, {split}, with no majority")
    return max(groups, key=lambda group: len(group[1]))


def _versions(output: Output) -> list[int]:
    """Torch's count of the writes to each written argument, which includes writes that change no value."""
    return [tensor._version for tensor in tensors_in(output.written)]


def _returns_instead_of_writing(output: Output, before: Arguments) -> bool:
    """Whether a run left its output arguments as they were, and returned tensors of their shapes."""
    returned, written = tensors_in(output.result), tensors_in(output.written)
    originals = tensors_in([before[name] for name in output.written])
    return (
        bool(written)
        and [tensor.shape for tensor in returned] == [tensor.shape for tensor in written]
        and all(map(same_bits, written, originals))
    )


def _as_written(output: Output) -> Output:
    """The output as if the returned tensors had been written to the output arguments, in order."""
    returned = iter(tensors_in(output.result))
    written = map_leaves(lambda _, leaf: next(returned) if torch.is_tensor(leaf) else leaf, output.written)
    return Output(output.result, written)


def _identity(value: object) -> object:
    """Like `id`, but equal for a tensor and its `.data`."""
    return placement(value) or id(value)


def _comparable(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """Turns floats, NumPy and CuPy arrays, and sparse or complex tensors into dense real tensors.

    A wrapper subclass becomes the tensors and the floats that it holds, such as its scales, and its outline.
    """
    if isinstance(value, float | np.ndarray | np.floating):
        value = torch.as_tensor(np.array(value))
    elif is_foreign_array(value):
        value = torch.as_tensor(value)
    if not isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(contents := unwrap(value)[0], dict):
        sizes = tuple(value.shape) if value.layout is torch.strided else "ragged"
        yield path, f"a {type(value).__name__} of {value.dtype}, {sizes}"
        for name, part in (vars(value) | contents).items():
            if isinstance(part, float) or name in contents:
                yield from _comparable((*path, name), part)
    else:
        dense = contents.resolve_conj().resolve_neg()
        dense = dense if dense.layout is torch.strided else dense.to_dense()
        yield path, torch.view_as_real(dense) if dense.is_complex() else dense
