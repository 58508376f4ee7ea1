"""What a run gave, from its result and its written arguments, as named values that can be compared."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from veritune.tuner.checking.comparison import Comparator, PreciseReference
from veritune.tuner.checking.copies import copy_arguments, placement, same_bits
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.declare.call import Arguments, children, label, leaves, map_leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration


@dataclass(frozen=True)
class Output:
    result: Any
    written: Arguments

    @classmethod
    def of(cls, declaration: Declaration, result: Any, arguments: Arguments) -> "Output":
        return cls(result, {name: arguments[name] for name in (*declaration.outputs, *declaration.mutates)})

    def parts(self, *, result: bool = True, but: object = None) -> dict[str, Any]:
        """Less the written arguments that are in `but`."""
        parts, left_out = {}, {id(tensor) for tensor in tensors_in(but)}
        if result and self.result is not None:
            for path, value in leaves(self.result):
                parts[f"output {label((repr(path[0]), *path[1:])) if path else 0}"] = _comparable(value)
        for path, value in leaves(self.written):
            if id(value) not in left_out:
                parts[f'argument "{label(path)}"'] = _comparable(value)
        return parts

    def versions(self) -> list[int]:
        """Torch counts each write to a tensor, even one that changes no value."""
        return [tensor._version for tensor in tensors_in(self.written)]

    def returns_its_arguments(self) -> bool:
        """Whether the result is nothing, or only the written arguments again."""
        written = {_identity(tensor) for tensor in tensors_in(self.written)}
        return bool(self.written) and all(
            leaf is None or _identity(leaf) in written for _, leaf in leaves(self.result)
        )

    def whole(self, has_result: bool) -> Any:
        """What a custom `compare` is given: the result, or the written arguments where there is none."""
        if has_result:
            return self.result
        values = tuple(self.written.values())
        return values[0] if len(values) == 1 else values


def only_returns(answer: Output, before: Arguments) -> bool:
    """Whether a reference returned the values for the written arguments, in place of writing them."""
    returned, written = tensors_in(answer.result), tensors_in(answer.written)
    originals = tensors_in([before[name] for name in answer.written])
    return (
        bool(written)
        and [tensor.shape for tensor in returned] == [tensor.shape for tensor in written]
        and all(map(same_bits, written, originals))
    )


def _identity(value: object) -> object:
    """Equal for a tensor and its `.data`."""
    return placement(value) or id(value)


def _comparable(value: Any) -> Any:
    if isinstance(value, float | np.ndarray | np.floating):
        value = torch.as_tensor(np.array(value))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().resolve_conj().resolve_neg()
    value = value if value.layout is torch.strided else value.to_dense()
    return torch.view_as_real(value) if value.is_complex() else value


class NoMajority(Exception):
    """With no reference, the configs did not agree enough to say what is right."""


class ExpectedOutput:
    """Judges answers to `arguments` by `answer`. `evaluate` answers other arguments, if given."""

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        answer: Output,
        evaluate: Callable[[Arguments], Output] | None = None,
    ) -> None:
        self._declaration, self._arguments, self.output = declaration, arguments, answer
        parts = answer.parts()
        floats = [tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()]
        self._expected = Comparator(
            parts,
            None
            if evaluate is None
            else lambda: PreciseReference(lambda other: evaluate(other).parts(), arguments, parts),
            tf32=declaration.precision == "tf32",
            input_eps=max((torch.finfo(dtype).eps for dtype in floats), default=0.0),
        )

    @classmethod
    def from_reference(cls, declaration: Declaration, arguments: Arguments) -> "ExpectedOutput":
        def run(copies: Arguments) -> Output:
            assert declaration.reference is not None
            return Output.of(
                declaration, declaration.signature.prepare(declaration.reference, copies)(), copies
            )

        def as_written(answer: Output) -> Output:
            returned = iter(tensors_in(answer.result))
            written = map_leaves(
                lambda _, leaf: next(returned) if torch.is_tensor(leaf) else leaf, answer.written
            )
            return Output(answer.result, written)

        before = Output.of(declaration, None, copies := copy_arguments(arguments)).versions()
        answer = run(copies)
        if answer.versions() == before and only_returns(answer, arguments):
            return cls(declaration, arguments, as_written(answer), lambda other: as_written(run(other)))
        return cls(declaration, arguments, answer, run)

    def prepare(self) -> None:
        if self._declaration.compare is None:
            self._expected.prepare()

    def judge(self, got: Output) -> None:
        """Raises a `Mismatch` unless `got` is right."""
        expected = self.output
        # The kernel may return the arguments that it wrote and the reference nothing, or the reverse.
        is_in_place = got.returns_its_arguments() and expected.returns_its_arguments()
        has_result = not is_in_place or not (got.result is None or expected.result is None)
        if self._declaration.compare is not None:
            self._custom(whole := got.whole(has_result), expected.whole(has_result))
            self._expected.match(got.parts(result=False, but=whole))
            return
        if has_result and (children(got.result) is None) != (children(expected.result) is None):
            kinds = f"got a {type(got.result).__name__}, expected a {type(expected.result).__name__}"
            raise Mismatch("its result has the wrong structure", kinds)
        parts = got.parts(result=has_result)
        if missing := [name for name in expected.parts(result=has_result) if name not in parts]:
            raise Mismatch(f"it does not return {missing[0]}")
        if not parts:
            raise Mismatch("nothing can be compared: it returns nothing, and has no outputs or mutates")
        self._expected.match(parts)

    def _custom(self, got: Any, expected: Any) -> None:
        declaration = self._declaration
        assert declaration.compare is not None
        call = declaration.signature.unbind(self._arguments)
        try:
            verdict = declaration.compare(got, expected, (*call.args, *call.kwargs.values()))
        except (Mismatch, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A wrong result breaks a comparison in many ways, such as by an index.
            how = "fails" if isinstance(error, AssertionError) else f"raises {type(error).__name__}"
            raise Mismatch(f"compare {how}", " ".join(str(error).split()).rstrip(".")[:400]) from error
        if verdict is not None and not verdict:
            raise Mismatch(f"compare returns {verdict}")


def majority_vote(
    declaration: Declaration, arguments: Arguments, voters: Sequence[Callable[[], Output]]
) -> tuple[ExpectedOutput, list[int]]:
    """The answer of more than half of the voters that give one, and who gave it. No voter is trusted more."""
    camps: list[tuple[ExpectedOutput, list[int]]] = []
    for number, voter in enumerate(voters):
        try:
            answer = voter()
        except Exception:
            continue  # It abstains. What it did wrong is for its own trial to say.
        for oracle, members in camps:
            with contextlib.suppress(Mismatch):
                oracle.judge(answer)
                members.append(number)
                break
        else:
            camps.append((ExpectedOutput(declaration, arguments, answer), [number]))
    sizes = sorted((len(members) for _, members in camps), reverse=True)
    if sum(sizes) < 2:
        raise NoMajority(
            "there is no reference, and no two configs passed alone, to be checked against each other"
        )
    if 2 * sizes[0] <= sum(sizes):
        split = " to ".join(map(str, sizes))
        raise NoMajority(f"there is no reference, and the configs disagree, {split}, with no majority")
    return max(camps, key=lambda camp: len(camp[1]))
