"""One set of arguments, and checked runs of a config on it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch

from veritune.storage.values import Config, key_of
from veritune.tuner.checking.guards import POISONS, Arena, GuardedAllocations, InputSnapshot
from veritune.tuner.checking.mismatch import Mismatch, Unchecked
from veritune.tuner.checking.reference import ExpectedOutput, Output, majority_vote
from veritune.tuner.declare.call import Arguments, map_leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.scope.arguments import device_of

_Judge = Callable[[Output], None]


class Watch(Protocol):
    """Entered around each run of a config, so that whoever watches knows whose fault a hang or a crash is."""

    def __call__(self, *, voter: str | None = None) -> AbstractContextManager[object]: ...


@dataclass
class CheckPolicy:
    """What a job has settled about a workload by running several configs."""

    voters: Sequence[Config] = ()  # They vote where there is no reference.
    needs_result: bool = False  # The kernel returns something, so a config that returns None is wrong.
    randomises_constants: bool = (
        False  # The call is a batch of constants, and other values may take their place.
    )


class Case:
    """`recycle` gives its addresses to this case."""

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        watch: Watch = lambda voter=None: nullcontext(),
        policy: CheckPolicy | None = None,
        recycle: "Case | None" = None,
    ) -> None:
        self.declaration, self.arguments, self._watch = declaration, arguments, watch
        self._policy = policy or CheckPolicy()
        self.device = device_of(arguments)
        self.arena: Arena = Arena(declaration, arguments, recycle.arena if recycle else None)

    @functools.cached_property
    def expected(self) -> ExpectedOutput:
        if self.declaration.reference is None:
            shape = self.declaration.shape_of(self.arguments)
            return self.vote([c for c in self._policy.voters if self.declaration.applies(c, shape)])[0]
        return ExpectedOutput.from_reference(self.declaration, self.arguments)

    def check(self, config: Config, poison: int | None) -> bool:
        """Runs a config once, and raises a `Mismatch` if it was wrong. No poison: just as it is timed.

        Gives whether it returned anything.
        """
        try:
            oracle = self.expected
        except NotApplicable as refusal:
            try:
                self.run_unchecked(self.arena.load(poison), config)
            except Exception:
                raise refusal from None  # It gives no answer here, and so no wrong one.
            raise Unchecked(f"the reference declines it: {refusal}") from None
        has_result = self._run(config, poison, oracle.judge)
        if self._policy.needs_result and not has_result:
            raise Mismatch("it returns None", "other configs return their result")
        return has_result

    def check_on_used_scratch(self, config: Config) -> None:
        """Callers keep a workspace from call to call, so a config must cope with what it left there."""
        left: list[torch.Tensor] = []

        def scratch(arguments: Arguments) -> list[torch.Tensor]:
            return tensors_in([arguments[name] for name in self.declaration.scratch])

        first, oracle = self.arena.load(POISONS[0]), self.expected
        self._run_on(first, config, None, lambda _: left.extend(tensor.clone() for tensor in scratch(first)))
        second = self.arena.load(POISONS[0])
        for tensor, contents in zip(scratch(second), left, strict=True):
            if tensor.numel():
                tensor.detach().copy_(contents)
        self._run_on(second, config, None, oracle.judge)

    def check_against_itself(self, config: Config) -> bool:
        """What can be said with no reference: it keeps to its memory, and its answer is not the poison's."""
        first = ExpectedOutput(self.declaration, self.arguments, self._answer(config, POISONS[0]))
        return self._run(config, POISONS[1], first.judge)

    def vote(self, configs: Sequence[Config]) -> tuple[ExpectedOutput, list[int]]:
        voters = [functools.partial(self._answer, config, POISONS[0], key_of(config)) for config in configs]
        return majority_vote(self.declaration, self.arguments, voters)

    def run_unchecked(self, arguments: Arguments, config: Config) -> None:
        with self._watch():
            self.declaration.run(arguments, config)
            self.synchronise()

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _answer(self, config: Config, poison: int, voter: str | None = None) -> Output:
        kept: list[Output] = []

        def keep(answer: Output) -> None:
            clones: dict[int, torch.Tensor] = {}
            kept.append(
                map_leaves(
                    lambda _, v: clones.setdefault(id(v), v.detach().clone()) if torch.is_tensor(v) else v,
                    answer,
                )
            )

        self._run(config, poison, keep, voter)
        return kept[0]

    def _run(self, config: Config, poison: int | None, judge: _Judge, voter: str | None = None) -> bool:
        return self._run_on(self.arena.load(poison), config, poison, judge, voter)

    def _run_on(
        self,
        arguments: Arguments,
        config: Config,
        poison: int | None,
        judge: _Judge,
        voter: str | None = None,
    ) -> bool:
        allocations = None if poison is None else GuardedAllocations(poison)
        outlines = InputSnapshot(self.declaration, arguments)
        with self._watch(voter=voter):
            with allocations or nullcontext():
                result = self.declaration.run(arguments, config)
            self.synchronise()  # An illegal access must surface here, not in the next config's run.
        try:
            judge(Output.of(self.declaration, result, arguments))
        finally:
            # Of a stray write and a wrong value, the write is reported: it is the likely cause.
            self.arena.check()
            outlines.check()
            if allocations:
                allocations.check()
        return result is not None
