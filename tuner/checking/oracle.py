"""The right answer to one call: the reference's, or the one that most configs give."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from veritune.tuner.checking.answers import Answer, only_returns
from veritune.tuner.checking.comparison import Expected
from veritune.tuner.checking.copies import copy_arguments
from veritune.tuner.checking.evidence import Mismatch
from veritune.tuner.checking.truth import Truth
from veritune.tuner.declare.call import children, map_leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.arguments import tensors_in


class NoMajority(Exception):
    """With no reference, the configs did not agree enough to say what is right."""


class Oracle:
    """Judges answers to `arguments` by `answer`. `evaluate` answers other arguments, if given."""

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        answer: Answer,
        evaluate: Callable[[Arguments], Answer] | None = None,
    ) -> None:
        self._declaration, self._arguments, self.answer = declaration, arguments, answer
        parts = answer.parts()
        floats = [tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()]
        self._expected = Expected(
            parts,
            None
            if evaluate is None
            else lambda: Truth(lambda other: evaluate(other).parts(), arguments, parts),
            tf32=declaration.precision == "tf32",
            input_eps=max((torch.finfo(dtype).eps for dtype in floats), default=0.0),
        )

    @classmethod
    def from_reference(cls, declaration: Declaration, arguments: Arguments) -> "Oracle":
        def run(copies: Arguments) -> Answer:
            assert declaration.reference is not None
            return Answer.of(
                declaration, declaration.signature.prepare(declaration.reference, copies)(), copies
            )

        def as_written(answer: Answer) -> Answer:
            returned = iter(tensors_in(answer.result))
            written = map_leaves(
                lambda _, leaf: next(returned) if torch.is_tensor(leaf) else leaf, answer.written
            )
            return Answer(answer.result, written)

        before = Answer.of(declaration, None, copies := copy_arguments(arguments)).versions()
        answer = run(copies)
        if answer.versions() == before and only_returns(answer, arguments):
            return cls(declaration, arguments, as_written(answer), lambda other: as_written(run(other)))
        return cls(declaration, arguments, answer, run)

    def prepare(self) -> None:
        if self._declaration.compare is None:
            self._expected.prepare()

    def judge(self, got: Answer) -> None:
        """Raises a `Mismatch` unless `got` is right."""
        expected = self.answer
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


def elect(
    declaration: Declaration, arguments: Arguments, voters: Sequence[Callable[[], Answer]]
) -> tuple[Oracle, list[int]]:
    """The answer of more than half of the voters that give one, and who gave it. No voter is trusted more."""
    camps: list[tuple[Oracle, list[int]]] = []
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
            camps.append((Oracle(declaration, arguments, answer), [number]))
    sizes = sorted((len(members) for _, members in camps), reverse=True)
    if sum(sizes) < 2:
        raise NoMajority(
            "there is no reference, and no two configs passed alone, to be checked against each other"
        )
    if 2 * sizes[0] <= sum(sizes):
        split = " to ".join(map(str, sizes))
        raise NoMajority(f"there is no reference, and the configs disagree, {split}, with no majority")
    return max(camps, key=lambda camp: len(camp[1]))
