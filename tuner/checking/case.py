"""Checked runs of a config on one set of arguments.

A run gets guarded copies of the arguments (`guards`), and what it produces is compared with the output of
the reference or of most configs (`reference`).
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch

from veritune.storage.values import Config, key_of
from veritune.tuner.checking.blanks import Fills
from veritune.tuner.checking.copies import copy_arguments
from veritune.tuner.checking.gradients import Backward, GradientCheck, Tape
from veritune.tuner.checking.guards import POISONS, Arena, GuardedAllocations, InputSnapshot
from veritune.tuner.checking.mismatch import Mismatch, Unchecked
from veritune.tuner.checking.reference import ExpectedOutput, Output, RunTwice, Voter, majority_vote
from veritune.tuner.compilers import streams
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.scope.arguments import device_of

_Result = TypeVar("_Result")


class Watch(Protocol):
    """Makes the context for each run of a config, so that a hang or a crash is blamed on the right one.

    `voter` is the config's key if it runs only to vote on the expected output.
    """

    def __call__(self, *, voter: str | None = None) -> AbstractContextManager[object]: ...


@dataclass
class CheckPolicy:
    """How a workload's configs are checked. A job works this out by running a few configs first."""

    # The configs that vote on the expected output or gradients, if no reference gives them.
    voters: Sequence[Config] = ()
    # Whether the job still has to learn which voters are wrong, so that each one must run in every vote.
    asks_all_voters: bool = True
    # Whether the kernel returns a result, so that a config which returns None is wrong.
    needs_result: bool = False
    # The random values that replace blanks in fresh inputs. Unless it is None, trials run on those too.
    fills: Fills | None = None
    # Which gradients are checked, if any.
    backward: Backward | None = None


class Case:
    """One set of arguments, with its expected output and the guarded memory in which configs run on it.

    With `recycle`, it reuses that case's memory, so that a kernel sees new values at the old addresses.
    Each `variant` has other seeds for the backward pass.
    """

    def __init__(
        self,
        declaration: Declaration,
        arguments: Arguments,
        watch: Watch = lambda voter=None: nullcontext(),
        policy: CheckPolicy | None = None,
        recycle: "Case | None" = None,
        variant: int = 0,
    ) -> None:
        self.declaration, self.arguments, self._watch = declaration, arguments, watch
        self._policy, self._variant = policy or CheckPolicy(), variant
        self.device = device_of(arguments)
        self.outvoted: set[str] = set()  # The keys of the configs that lost a vote here.
        self.arena: Arena = Arena(declaration, arguments, recycle.arena if recycle else None)

    @functools.cached_property
    def expected(self) -> ExpectedOutput:
        """The reference's output, or the one that most voters give."""
        if self.declaration.reference is None:
            return self.vote(self._voters(), ask_all=self._policy.asks_all_voters)[0]
        return ExpectedOutput.from_reference(self.declaration, self.arguments)

    @property
    def backward(self) -> Backward | None:
        return self._policy.backward

    @functools.cached_property
    def gradient_check(self) -> GradientCheck:
        assert self.backward is not None
        return GradientCheck(self.declaration, self.arguments, self.expected, self.backward, self._variant)

    @functools.cached_property
    def expected_gradients(self) -> ExpectedOutput:
        """The reference's gradients, or those that most voters give."""
        if self.backward and self.backward.is_voted:
            return self.vote_on_gradients(self._voters())[0]
        return self.gradient_check.from_reference()

    def check(self, config: Config, poison: int | None) -> bool:
        """Runs a config once, raises a `Mismatch` if it was wrong, and returns whether it gave a result.

        With no `poison`, its outputs and allocations are left alone, as they are when it is timed.
        """
        try:
            expected, inspect_gradients = self.expected, None
            if self.backward:
                inspect_gradients = functools.partial(self.gradient_check.compare, self.expected_gradients)
        except NotApplicable as refusal:
            try:
                self.run_unchecked(self.arena.load(poison), config)
            except Exception:
                raise refusal from None  # The config cannot run here either, so it gives no wrong output.
            raise Unchecked(f"the reference declines it: {refusal}") from None
        try:
            has_result = self._run(config, self.arena.load(poison), poison, expected.check, inspect_gradients)
        except Mismatch as mismatch:
            if self.backward:
                self._run(config, self.arena.load(poison), poison, expected.check)  # Is it right forward?
                mismatch.is_backward = True
            raise
        if self._policy.needs_result and not has_result:
            raise Mismatch("it returns None", "other configs return their result")
        return has_result

    def check_without_gradients(self, config: Config) -> None:
        """Checks a config as inference runs it, since a kernel may take another path there."""
        expected = self.expected
        with suppress(NotApplicable):
            try:
                with torch.no_grad():
                    self._run(config, self.arena.load(POISONS[0]), POISONS[0], expected.check)
            except RuntimeError:  # It may use autograd itself. Any other error will come again.
                self._run(config, self.arena.load(POISONS[0]), POISONS[0], expected.check)

    def check_on_used_scratch(self, config: Config) -> None:
        """Checks a config on the scratch memory that its last run left, as callers reuse a workspace."""
        left: list[torch.Tensor] = []

        def scratch(arguments: Arguments) -> list[torch.Tensor]:
            return tensors_in([arguments[name] for name in self.declaration.scratch])

        first, expected = self.arena.load(POISONS[0]), self.expected
        self._run(config, first, None, lambda _: left.extend(tensor.clone() for tensor in scratch(first)))
        second = self.arena.load(POISONS[0])
        for tensor, contents in zip(scratch(second), left, strict=True):
            if tensor.numel():
                tensor.detach().copy_(contents)
        self._run(config, second, None, expected.check)

    def check_against_itself(self, config: Config) -> bool:
        """Checks that a config stays within its memory, and gives the same output under both poisons.

        This needs no reference. Returns whether the config gave a result.
        """
        output = self._output_of(config)
        first = ExpectedOutput(self.declaration, self.arguments, output, run_twice=self._twice(config))
        return self._run(config, self.arena.load(POISONS[1]), POISONS[1], first.check)

    def vote(self, configs: Sequence[Config], *, ask_all: bool = True) -> tuple[ExpectedOutput, list[int]]:
        """The output that most of `configs` give, and the indices of those that give it."""
        decide = functools.partial(majority_vote, self.declaration, self.arguments, ask_all=ask_all)
        return self._vote(
            configs, lambda config: self._output_of(config, key_of(config)), self._twice, decide
        )

    def likely_output(self, arguments: Arguments) -> Output:
        """The output on other arguments, from one run of the reference or else of the first voter."""
        if self.declaration.reference is not None:
            return ExpectedOutput.from_reference(self.declaration, arguments).output
        voter = self._policy.voters[0]
        return self.on_others()(arguments)._output_of(voter, key_of(voter))

    def on_others(self) -> Callable[[Arguments], "Case"]:
        """Makes cases like this one for other arguments. It does not keep this one's memory alive."""
        return functools.partial(Case, self.declaration, watch=self._watch, policy=self._policy)

    def is_random(self, config: Config | None) -> bool:
        """Whether two runs of a config give different outputs. None stands for the reference."""
        first, second = (
            self.likely_output(self.arguments) if config is None else self._output_of(config)
            for _ in range(2)
        )
        try:
            ExpectedOutput(replace(self.declaration, compare=None), self.arguments, first).check(second)
        except Mismatch:
            return bool(first.parts())
        return False

    def vote_on_gradients(self, configs: Sequence[Config]) -> tuple[ExpectedOutput, list[int]]:
        """The gradients that most of `configs` give, and the indices of those that give them."""
        check = self.gradient_check
        gradients_of = functools.partial(self._gradients_of, check.seeds)
        return self._vote(configs, gradients_of, self._gradients_twice, check.vote)

    def differentiable(self, config: Config | None, labels: Sequence[str]) -> dict[str, bool]:
        """Whether each float output has a gradient for the arguments with `labels`. None is the reference."""
        if config is None:
            assert self.expected.rerun is not None
            tape = Tape(self.declaration, copy_arguments(self.arguments), labels)
            return tape.differentiable(self.expected.rerun(tape.arguments))
        tape = Tape(self.declaration, self.arena.load(None), labels)
        with self._watch(), GuardedAllocations(POISONS[0]):  # The bands take an overrun, which may be there.
            result = self.declaration.run(tape.arguments, config)
            found = tape.differentiable(Output.of(self.declaration, result, tape.arguments))
            self.synchronise()
        return found

    def rehearse(self, config: Config, labels: Sequence[str]) -> None:
        """Runs all of a config's code for a trace: with `labels`, also the backward pass for them."""
        if labels:
            with suppress(Exception):  # The kernel may refuse arguments that require grad.
                tape = Tape(self.declaration, self.arena.load(None), labels)
                result = self.declaration.run(tape.arguments, config)
                tape.differentiable(Output.of(self.declaration, result, tape.arguments))
        self.declaration.run(self.arena.load(None), config)

    def run_unchecked(self, arguments: Arguments, config: Config) -> None:
        """Runs a config under the watch, and compares nothing."""
        with self._watch():
            self.declaration.run(arguments, config)
            self.synchronise()

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            streams.join()
            # C++ may launch without looking for errors. torch's next launch raises them, so make that now.
            torch.cuda._sleep(0)
            torch.cuda.synchronize()

    def _vote(
        self,
        configs: Sequence[Config],
        output_of: Callable[[Config], Output],
        twice: Callable[[Config], RunTwice],
        decide: Callable[[Sequence[Voter]], tuple[ExpectedOutput, list[int]]],
    ) -> tuple[ExpectedOutput, list[int]]:
        ran: set[str] = set()

        def ballot(config: Config) -> Output:
            output = output_of(config)
            ran.add(key_of(config))
            return output

        expected, majority = decide([Voter(functools.partial(ballot, each), twice(each)) for each in configs])
        self.outvoted |= ran - {key_of(configs[index]) for index in majority}
        return expected, majority

    def _voters(self) -> list[Config]:
        shape = self.declaration.shape_of(self.arguments)
        return [config for config in self._policy.voters if self.declaration.applies(config, shape)]

    def _twice(self, voter: Config) -> RunTwice:
        """The two runs are under different poisons, so that any garbage in the output differs too."""
        case_on = self.on_others()

        def run_twice(arguments: Arguments) -> list[Output]:
            case = case_on(arguments)
            return [case._output_of(voter, key_of(voter), poison) for poison in POISONS]

        return run_twice

    def _gradients_twice(self, voter: Config) -> RunTwice:
        case_on = self.on_others()

        def run_twice(call: Arguments) -> list[Output]:
            case = case_on(call["arguments"])
            return [case._gradients_of(call["seeds"], voter, poison) for poison in POISONS]

        return run_twice

    def _output_of(self, config: Config, voter: str | None = None, poison: int = POISONS[0]) -> Output:
        """A copy of a config's output, taken before the arena restores the written arguments."""
        kept: list[Output] = []
        arguments = self.arena.load(poison)
        self._run(config, arguments, poison, lambda output: kept.append(output.clone()), voter=voter)
        return kept[0]

    def _gradients_of(
        self, seeds: dict[str, torch.Tensor], voter: Config, poison: int = POISONS[0]
    ) -> Output:
        kept: list[Output] = []
        arguments, keep = self.arena.load(poison), lambda got: kept.append(got.clone())
        self._run(voter, arguments, poison, lambda _: None, keep, key_of(voter), seeds)
        return kept[0]

    def _run(
        self,
        config: Config,
        arguments: Arguments,
        poison: int | None,
        inspect: Callable[[Output], None],
        inspect_gradients: Callable[[Output], None] | None = None,
        voter: str | None = None,
        seeds: dict[str, torch.Tensor] | None = None,
    ) -> bool:
        """Runs a config, passes its output to `inspect` and checks the guards.

        With `inspect_gradients`, its backward pass runs too, on `seeds` or else on the case's own. Returns
        whether the config gave a result.
        """

        def guarded(step: Callable[..., _Result], *args: object) -> _Result:
            with self._watch(voter=voter):
                with allocations or nullcontext():
                    made = step(*args)
                self.synchronise()  # An illegal access must surface here, not in the next config's run.
            return made

        tape = None
        if inspect_gradients and self.backward:
            tape = Tape(self.declaration, arguments, self.backward.arguments)
            arguments = tape.arguments
        allocations = None if poison is None else GuardedAllocations(poison)
        snapshot = InputSnapshot(self.declaration, arguments)
        result = guarded(self.declaration.run, arguments, config)
        output = Output.of(self.declaration, result, arguments)
        try:
            inspect(output.detached() if tape else output)
            if tape and inspect_gradients:
                seeds = self.gradient_check.seeds if seeds is None else seeds
                inspect_gradients(guarded(tape.gradients, output, seeds))
        finally:
            # If there is both a stray write and a wrong value, report the write: it is the likely cause.
            self.arena.check()
            snapshot.check()
            if allocations:
                allocations.check()
        return result is not None
