"""Declares how a real launch of an autotuned function is run and checked in a job's children.

The author of a declared kernel says which arguments are outputs. Here that is found by running the configs,
and `LaunchChecks` turns what was found into a declaration.

`Reference`, `Inputs` and `BySums` are hashed into the judge of every entry. Renaming one of them, or changing
its fields or their order, would change the judge of entries that users have stored.
"""

import functools
import inspect
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch

from veritune.storage.values import Config, key_of
from veritune.storage.wording import listing
from veritune.tuner.autotune import autotuner
from veritune.tuner.autotune.kernel import (
    AutotunedCall,
    ConfigTable,
    Launch,
    kernel_call,
    kernel_parameter,
    triton_arguments,
)
from veritune.tuner.checking.copies import copy_arguments, same_bits
from veritune.tuner.checking.guards import POISONS, poison_view
from veritune.tuner.checking.inputs import differing_scalars
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.checking.reference import PartialCompare
from veritune.tuner.checking.roles import Role, flatten, sums_agree, tensors_by_name
from veritune.tuner.compilers import one_line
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
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.sizes import sizes_among
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import references
from veritune.tuner.scope.arguments import describe_arguments, device_of
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.reading import Reading

WITH_HOOKS = "with hooks"  # Added to a config, this makes the autotuner's own hooks run around it.
_DOT_PRODUCTS = {"dot", "dot_scaled"}


def portable_call(call: AutotunedCall, grid: Any) -> Call | None:
    """The launch as a call that a child can run with any config, or None if every config's grid is empty.

    A grid function is often a closure over much of the program, so it is called here, and only its results
    are sent.
    """
    named = dict(zip(call.tuner.arg_names, call.args, strict=False)) | call.kwargs
    grids: dict[str, tuple[int, ...] | str] = {}
    for key, config in call.allowed.items():
        try:
            grids[key] = autotuner.grid_of(call.tuner.fn, config, grid, named)
        except Exception as error:
            grids[key] = one_line(error)
    if all(isinstance(each, tuple) and 0 in each for each in grids.values()):
        return None
    launcher = ConfigLauncher(call.allowed, grids, autotuner.user_hooks(call.tuner))
    return kernel_call(Launch(launcher), call.args, call.kwargs)


@dataclass(frozen=True)
class CheckedLaunch:
    """What a job needs to tune a launch. `notes` tell the user of anything that is checked less strictly."""

    kernel: Kernel
    call: Call
    notes: list[str]


class LaunchChecks:
    """Works out how to check one launch. `portable` is what `portable_call` made of it."""

    def __init__(self, call: AutotunedCall, portable: Call) -> None:
        self._call, self._declaration = call, call.kernel.declaration
        self._arguments = self._declaration.signature.bind(portable)
        floats = (tensor.dtype for tensor in tensors_in(self._arguments) if tensor.is_floating_point())
        self.dtype = next(floats, torch.float32)
        # A dot product rounds its operands to TF32 or 16 bits, so right configs can differ by that much.
        codes = (code for f in call.kernel.code.functions for code in references.codes(f.__code__))
        has_dot_product = any(_DOT_PRODUCTS.intersection(code.co_names) for code in codes)
        self.precision = call.options.precision or ("tf32" if has_dot_product else None)

    def declare(self, found: dict[str, Role], call: AutotunedCall) -> CheckedLaunch:
        """Declares the checks of a variant of the call, given the role of each written argument."""
        options, signature = self._call.options, self._declaration.signature
        scratch = [kernel_parameter(name) for name in options.scratch]
        roles = {name: role for name, role in found.items() if name not in scratch}

        def having(*wanted: Role) -> tuple[str, ...]:
            return tuple(n for n, role in roles.items() if role in wanted and n not in call.dead_inputs)

        outputs, mutates = having("output"), having("patch", "updated", "sums")
        sums, workspace = having("sums"), having("workspace")
        checks: dict[str, Any] = {
            "outputs": outputs,
            "mutates": (*mutates, *call.dead_inputs),
            "scratch": (*scratch, *workspace),
            "precision": self.precision,
            "compare": options.compare,
        }
        notes = []
        if call.dead_inputs:
            notes.append(
                f"Used as workspace where the program never reads it again: {listing(call.dead_inputs)}."
            )
        if workspace:
            notes.append(f"Not compared, as each config lays it out its own way: {listing(workspace)}.")
        if unwatched := self._read_only_by_hooks():
            notes.append(
                f"A config's pre_hook reads {listing(unwatched)}. "
                "After a change there, pass --retune (retune=True)."
            )
        if sums and options.compare is None:
            checks["compare"] = BySums(signature.names, (*outputs, *mutates), sums, bool(self.precision))
            notes.append(f"Compared by the total, as partial sums: {listing(sums)}.")
        if options.reference is not None:
            checks["reference"] = Reference(options.reference, having("output", "patch", "updated", "sums"))
        if options.inputs is not None:
            if isinstance(inputs := self._inputs_like_the_launch(options.inputs), str):
                notes.append(f"The bucket was not checked: {inputs}.")
            else:
                checks["inputs"] = inputs
        # A reference may return a whole tensor, with the caller's values where the kernel does not write.
        arguments = self._poisoned(having("patch") if options.reference is None else ())
        return CheckedLaunch(call.kernel_with(**checks), signature.unbind(arguments), notes)

    def is_input_of_the_reference(self, names: Collection[str], outputs: tuple[str, ...]) -> bool:
        """Whether the reference gives the `outputs`, and neither returns nor changes those with `names`."""
        assert self._call.options.reference is not None
        copies = copy_arguments(self._arguments)
        try:
            self._declaration.signature.prepare(Reference(self._call.options.reference, outputs), copies)()
        except Exception:  # If that is no matter of what it returns, the job reports it.
            return False
        before, after = (tensors_in([each[name] for name in names]) for each in (self._arguments, copies))
        return all(map(same_bits, before, after))

    def _read_only_by_hooks(self) -> list[str]:
        """The settings that only the configs' hooks read. They are no conditions, so nothing watches them."""
        names: set[str] = set()
        for hook in {id(c.pre_hook): c.pre_hook for c in self._call.allowed.values() if c.pre_hook}.values():
            code = Fingerprint(hook, package=getattr(hook, "__module__", None) or "")
            names.update(Reading(hook, code).conditions().settings)
        return sorted(names.difference(self._call.scope.conditions)) if names else []

    def _poisoned(self, names: tuple[str, ...]) -> Arguments:
        """Poisons copies of partly written outputs, which might hold the right answer, or huge garbage."""
        arguments = copy_arguments(self._arguments) if names else self._arguments
        for tensor in tensors_in(tensors_by_name({name: arguments[name] for name in names})):
            poison_view(tensor, POISONS[0])
        return arguments

    def _inputs_like_the_launch(self, function: Function) -> "Inputs | str":
        """The author's `inputs` as a function of the key alone, or a clause on why it misses this launch.

        A size that is not in the key, such as a sequence length, stays as it is in this launch. A tensor of
        another dtype or layout cannot be converted, because the kernel takes its strides as arguments too.
        """
        real, declaration, device = self._arguments, self._declaration, device_of(self._arguments)
        given = {**declaration.shape_of(real), "dtype": self.dtype, "device": device}
        known = {**sizes_among(triton_arguments(real), function), **self._call.made_from}
        others = {p.name: p.default for p in parameters_of(function) or () if p.name not in given}
        sizes = {name: known[name] for name, default in others.items() if known.get(name, default) != default}
        if absent := [n for n, default in others.items() if default is Parameter.empty and n not in sizes]:
            return f"inputs takes {listing(absent)}, which is neither in the key nor an argument"
        tuner = self._call.tuner
        function = followed_by_heuristics(function, autotuner.heuristics_running(tuner), tuner.arg_names)
        inputs = Inputs(functools.partial(function, **sizes) if sizes else function, self._call.allowed)
        try:
            with own_generators(device):
                made = declaration.signature.bind(inputs(**given))
        except NotApplicable as error:
            return f"inputs declines this launch ({error})"
        have, want = describe_arguments(made), describe_arguments(real)
        ints = [str(path[0]) for path, value in differing_scalars(made, real).items() if type(value) is int]
        differing = [name for name in have | want if have.get(name) != want.get(name)] + ints
        return f'inputs makes "{differing[0]}" unlike that of this launch' if differing else inputs


def own_generators(device: torch.device) -> AbstractContextManager[None]:
    """Within it, the author's functions may draw random numbers without changing those of the program."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@dataclass(frozen=True)
class ConfigLauncher:
    """Launches a config in a child.

    `grid` is a grid, a grid function, or a dict that has each config's grid or the error that it raised.
    """

    table: ConfigTable
    grid: Any
    hooks: tuple[Any, Any] = (None, None)

    def __call__(self, fn: Any, config: Config, arguments: Arguments) -> None:
        key = key_of({name: value for name, value in config.items() if name != WITH_HOOKS})
        grid = self.grid[key] if isinstance(self.grid, dict) else self.grid
        if isinstance(grid, str):
            raise ValueError(f"its grid raised {grid}")
        autotuner.provide_allocator()
        if self.table[key].pre_hook is not None:
            # The hook may set a descriptor's block shape. Give it copies, or that would count as a write.
            arguments = map_leaves(lambda _, leaf: leaf, arguments)
        before, after = self.hooks if WITH_HOOKS in config else (None, None)
        seen = arguments | self.table[key].all_kwargs() if before or after else {}
        failure = None
        if before:
            before(seen)
        try:
            autotuner.launch_config(fn, self.table[key], grid, (), arguments)
        except Exception as error:
            failure = error
            raise
        finally:
            if after:
                after(seen, exception=failure)


@dataclass(frozen=True)
class Reference:
    """Calls the author's reference, and copies what it returns into the `written` arguments, in order."""

    function: Function
    written: tuple[str, ...]

    def __call__(self, /, **arguments: Any) -> None:
        given, declared = triton_arguments(arguments), declared_parameters(self.function)
        required = [p for p in declared or () if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        if declared is None or any(p.kind is p.VAR_POSITIONAL for p in declared):
            result = self.function(*given.values())
        elif not all(p.name in given for p in required):
            result = self.function(*list(given.values())[: len(required)])
        else:
            result = call_by_name(self.function, given)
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
    """Calls the author's `inputs`, and turns the launch that it returns into a call of the kernel."""

    function: Function
    table: ConfigTable

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, /, **sizes: Any) -> Call:
        made = expect_launch(call_by_name(self.function, sizes))
        kwargs = dict(made.kwargs)
        return kernel_call(Launch(ConfigLauncher(self.table, kwargs.pop("grid"))), made.args, kwargs)


def expect_launch(made: object) -> Call:
    """Returns what the author's `inputs` made, if that is a launch."""
    if not isinstance(made, Call) or "grid" not in made.kwargs:
        raise DeclarationError("An autotuned kernel's inputs must return vt.Call(..., grid=grid).")
    return made


def with_heuristics(heuristics: list[autotuner.Heuristic], names: list[str], launch: Call) -> Call:
    """Adds to a launch the arguments that the heuristics above the autotuner supply."""
    kwargs = dict(expect_launch(launch).kwargs)
    for name, heuristic in heuristics:
        kwargs[name] = heuristic(dict(zip(names, launch.args, strict=False)) | kwargs)
    return Call(*launch.args, **kwargs)


def followed_by_heuristics(
    inputs: Function, heuristics: list[autotuner.Heuristic], names: list[str]
) -> Function:
    """The author's `inputs` makes a launch of the decorated function. This makes one of its autotuner."""

    @functools.wraps(inputs)  # Its signature names the sizes.
    def both(*args: Any, **sizes: Any) -> Any:
        return with_heuristics(heuristics, names, inputs(*args, **sizes))

    return both if heuristics else inputs


@dataclass(frozen=True)
class BySums(PartialCompare):
    """Compares the arguments in `sums` by their totals, and the other `written` ones as usual."""

    names: tuple[str, ...]
    written: tuple[str, ...]
    sums: tuple[str, ...]
    tf32: bool

    def judges(self, name: str) -> bool:
        return name in self.sums

    def __call__(self, got: Any, expected: Any, args: tuple[Any, ...]) -> None:
        have, want = (
            tensors_by_name(dict(zip(self.written, each if len(self.written) > 1 else [each], strict=True)))
            for each in (got, expected)
        )
        given = tensors_by_name(dict(zip(self.names, args, strict=False)))
        for name in filter(self.judges, have):
            if not sums_agree(flatten(have[name]), flatten(want[name]), flatten(given[name]), tf32=self.tf32):
                raise Mismatch(f'the partial sums in argument "{name}" have another total')
