"""The cases of one workload, inside a child: the tuned call, fresh values for it, and other sizes."""

import contextlib
import functools
from typing import Any

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.checking.case import Case, CheckPolicy, Watch
from veritune.tuner.checking.inputs import randomise_constants, same_values, vary_values
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.scope.devices import free_memory
from veritune.tuner.workers.messages import Problem
from veritune.tuner.workers.remaking import Remaker


def bytes_in(arguments: Arguments) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(arguments))


class Cases:
    def __init__(
        self, declaration: Declaration, problem: Problem, device: torch.device, watch: Watch
    ) -> None:
        self.problem, self._declaration, self._device, self._watch = problem, declaration, device, watch
        self._remaker, self._standard = Remaker(declaration, problem, device), CheckPolicy()
        self._others: dict[str, tuple[Case, int]] = {}  # with the bytes that each takes

    @functools.cached_property
    def tuned(self) -> Case:
        return self._case(self._remaker.tuned)

    @functools.cached_property
    def shape(self) -> dict[str, Any]:
        return self._declaration.shape_of(self.tuned.arguments)

    def hold_to(self, standard: CheckPolicy) -> None:
        # In place: the cases that were made already share this one.
        self._standard.voters = standard.voters
        self._standard.needs_result, self._standard.randomises_constants = (
            standard.needs_result,
            standard.randomises_constants,
        )

    def fresh(self, turn: int) -> Case:
        """The tuned shape with other values. Odd turns reuse its addresses, as a caching allocator would."""
        if self._standard.randomises_constants and turn % 2 == 0:
            return self.lively(turn)
        key = f"fresh {turn}"
        if key not in self._others:
            tuned, arguments = self.tuned, None
            if self._declaration.inputs is not None:
                with contextlib.suppress(Exception):  # `inputs` may not know a real call's sizes.
                    arguments = self._remaker.remake(self.shape, turn)
            if arguments is None or same_values(arguments, tuned.arguments, self._declaration):
                arguments = vary_values(tuned.arguments, self._declaration, turn)
            return self._case(arguments, tuned) if turn % 2 else self._keep(key, self._case(arguments))
        return self._others[key][0]

    def lively(self, turn: int) -> Case:
        """The tuned call with differing values in place of its constants."""
        if (key := f"lively {turn}") not in self._others:
            return self._keep(
                key, self._case(randomise_constants(self.tuned.arguments, self._declaration, turn))
            )
        return self._others[key][0]

    def at(self, shape: Shape | None) -> Case:
        """The case for another shape. It declines one that makes no sense, or falls in another scope."""
        if shape is None:
            return self.tuned
        key = key_of(shape)
        if key not in self._others:
            return self._keep(key, self._case(self._remaker.remake(shape, 0)))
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
        return (case, real) if bucket.holds(real) and declaration.applies(config, real) else None

    def _case(self, arguments: Arguments, recycle: Case | None = None) -> Case:
        return Case(self._declaration, arguments, self._watch, self._standard, recycle)

    def _keep(self, key: str, case: Case) -> Case:
        """Keeps a case for the next finalist, while that takes a small share of the memory."""
        size = 10 * bytes_in(case.arguments)  # with its copies, and the reference in float64
        held = sum(size for _, size in self._others.values())
        if held + size < free_memory(self._device) // 8:
            self._others[key] = case, size
        return case
