"""What a job's child runs and calls for an autotuned function. All of it is sent there."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from veritune.storage.values import Config, key_of
from veritune.tuner.autotune import triton_autotuner
from veritune.tuner.autotune.configs import Table
from veritune.tuner.autotune.declaring import Launch, as_given, call_of
from veritune.tuner.checking.comparison import Comparator
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.checking.roles import flatten, sums_agree, tensors_by_name
from veritune.tuner.declare.call import (
    Arguments,
    Call,
    call_by_name,
    declared_parameters,
    map_leaves,
    parameters_of,
    tensors_in,
)
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import DeclarationError

WITH_HOOKS = "with hooks"  # Added to a config, for the one run that the autotuner's own hooks surround.


@dataclass(frozen=True)
class ConfigLauncher:
    """Launches configs. A real call's grid is often a closure over much else, so only its values travel."""

    table: Table
    grid: Any  # or, for each config, its grid or the error that asking for it raised
    hooks: tuple[Any, Any] = (None, None)

    def __call__(self, fn: Any, config: Config, arguments: Arguments) -> None:
        key = key_of({name: value for name, value in config.items() if name != WITH_HOOKS})
        grid = self.grid[key] if isinstance(self.grid, dict) else self.grid
        if isinstance(grid, str):
            raise ValueError(f"its grid raised {grid}")
        triton_autotuner.provide_allocator()
        if self.table[key].pre_hook is not None:
            # It may set a descriptor's block shape, which is no part of the answer.
            arguments = map_leaves(lambda _, leaf: leaf, arguments)
        before, after = self.hooks if WITH_HOOKS in config else (None, None)
        seen = arguments | self.table[key].all_kwargs() if before or after else {}
        failure = None
        if before:
            before(seen)
        try:
            triton_autotuner.run(fn, self.table[key], grid, (), arguments)
        except Exception as error:
            failure = error
            raise
        finally:
            if after:
                after(seen, exception=failure)


@dataclass(frozen=True)
class Reference:
    """The author's reference. What it returns goes into the `written` arguments, in their order."""

    function: Function
    written: tuple[str, ...]

    def __call__(self, /, **arguments: Any) -> None:
        given, declared = as_given(arguments), declared_parameters(self.function)
        named = [p for p in declared or () if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        kinds = {p.kind for p in declared or ()}
        required = [p for p in named if p.default is p.empty]
        if declared is None or inspect.Parameter.VAR_POSITIONAL in kinds:
            result = self.function(*given.values())
        elif not all(p.name in given for p in required):
            result = self.function(*list(given.values())[: len(required)])
        elif inspect.Parameter.VAR_KEYWORD in kinds:
            result = self.function(**given)
        else:
            result = call_by_name(self.function, named, given)
        returned, targets = tensors_in(result), tensors_in([arguments[name] for name in self.written])
        if all(any(tensor is target for target in targets) for tensor in returned):
            return
        if [tensor.numel() for tensor in returned] != [target.numel() for target in targets]:
            raise DeclarationError(
                f"the reference returns shapes {[tuple(t.shape) for t in returned]}, but the kernel "
                f"writes {', '.join(self.written)}, of shapes {[tuple(t.shape) for t in targets]}"
            )
        for target, tensor in zip(targets, [tensor.clone() for tensor in returned], strict=True):
            target.copy_(tensor.reshape(target.shape))


@dataclass(frozen=True)
class Inputs:
    """The author's `inputs`, with the grid that it gives made into a launch."""

    function: Function
    table: Table

    def __call__(self, /, **sizes: Any) -> Call:
        parameters = parameters_of(self.function)
        made = (
            self.function(**sizes) if parameters is None else call_by_name(self.function, parameters, sizes)
        )
        if not isinstance(made, Call) or "grid" not in made.kwargs:
            raise DeclarationError("An autotuned kernel's inputs must return vt.Call(..., grid=grid).")
        kwargs = dict(made.kwargs)
        return call_of(Launch(ConfigLauncher(self.table, kwargs.pop("grid"))), made.args, kwargs)


@dataclass(frozen=True)
class BySums:
    """Compares the arguments in `sums` by their totals, and the other `written` ones as usual."""

    names: tuple[str, ...]
    written: tuple[str, ...]
    sums: tuple[str, ...]
    tf32: bool

    def __call__(self, got: Any, expected: Any, args: tuple[Any, ...]) -> None:
        have, want = (
            tensors_by_name(dict(zip(self.written, each if len(self.written) > 1 else [each], strict=True)))
            for each in (got, expected)
        )
        given = tensors_by_name(dict(zip(self.names, args, strict=False)))
        for name in have:
            what = f'argument "{name}"'
            if name not in self.sums:
                floats = [t.dtype for t in tensors_in(given) if t.is_floating_point()]
                eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
                for one, other in zip(have[name], want[name], strict=True):
                    Comparator({what: other}, None, tf32=self.tf32, input_eps=eps).match({what: one})
            elif not sums_agree(
                flatten(have[name]), flatten(want[name]), flatten(given[name]), tf32=self.tf32
            ):
                raise Mismatch(f"the partial sums in {what} have another total")
