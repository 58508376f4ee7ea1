"""Describes an autotuned Triton function as an ordinary `Kernel`, so that lookups and jobs need nothing new.

The kernel's space is the list of configs, its shape is the autotuner's key, and its arguments are those of
the Triton function, with one more, `grid`, which does the launching.
"""

import contextlib
import copy
import enum
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
import triton.language as tl

from veritune.storage.bounded import Bounded
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, Value, canonical, digest, from_numpy, key_of, words
from veritune.tuner import compilers
from veritune.tuner.autotune import autotuner
from veritune.tuner.autotune.writes import may_write
from veritune.tuner.compilers.triton import autotuner_in
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.declare.call import Arguments, Call, tensors_in
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.declare.validation import declare
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.choice import Lookup
from veritune.tuner.lookup.kernel import Kernel, tunable
from veritune.tuner.lookup.plans import LaunchPlan
from veritune.tuner.scope import sources
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.references import snapshot_of

# Triton's Config objects, by the key of their stored form.
ConfigTable = dict[str, Any]

_ABSENT = ...  # The default of an argument that a config or a heuristic supplies.
_OPTIONS = "launch_options"
# The kernel needs these names for itself, so a Triton function's parameters of the same names are renamed.
_RENAMED = {"config": "config_", _OPTIONS: f"{_OPTIONS}_"}
_RESTORED = {new: old for old, new in _RENAMED.items()}


@dataclass(frozen=True)
class KernelOptions:
    """The arguments that `vt.autotune` adds to those of `triton.autotune`."""

    reference: Function | None = None
    buckets: Any = None
    inputs: Function | None = None
    scratch: tuple[str, ...] = ()
    compare: Function | None = None
    precision: str | None = None
    name: str | None = None
    version: object = None
    bundled: Any = None

    @functools.cached_property
    def checks(self) -> str:
        """A digest of `reference` and `compare`. Unlike an entry's judge, it is known without a job."""
        package = getattr(self.reference, "__module__", None) or ""
        return Fingerprint(self.reference, self.compare, package=package).digest


class Launch:
    """The kernel's argument `grid`. Its `run` launches the Triton function with a config and arguments.

    All instances are equal and have no visible contents, so that scopes and checks ignore this argument.
    """

    __slots__ = ("run",)

    def __init__(self, run: Callable[[Any, Config, Arguments], object]) -> None:
        self.run = run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Launch)

    __hash__ = None  # type: ignore[assignment]


_NO_LAUNCH = Launch(lambda *_: None)


class AutotunedCall:
    """One call of an autotuned function, with the configs that pruning leaves for it and their kernel.

    Attributes:
        bucket_rule: The text of VERITUNE_BUCKETS. It is parsed only where needed, so that a bad value cannot
            stop a process that only serves.
        allowed: The configs that may run on this call. A stored config is served only if it is among them.
        timed: Those of them that are worth timing. They are the kernel's space.
        offered: A digest of each config in the autotuner's list, which a job stores with its entry.
        dead_inputs: The arguments that its caller is taken never to read again. They are part of its scope.
        disputed: The arguments that only some configs overwrite, which a job stores with its entry.
        made_from: The sizes from which `inputs` made it, if it does not come from a program.
        failures: Those of configs in a job's panel, by their keys. They outlast a job that is cancelled.
        first: The config to run if there is no winner.
        has_a_choice: False if there is one config and no reference, so nothing to look up, tune or check.
    """

    def __init__(
        self,
        tuner: Any,
        options: KernelOptions,
        kernels: Bounded[tuple[str, ...], Kernel],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        bucket_rule: str | None,
    ) -> None:
        """`kernels` is the caller's cache, through which calls with the same configs share a kernel."""
        self.tuner, self.options, self.args, self.kwargs = tuner, options, args, kwargs
        self.bucket_rule = bucket_rule
        self.name: str = options.name or tuner.base_fn.__name__
        allowed, timed = autotuner.pruned(tuner, args, kwargs)
        if twice := sorted(kwargs.keys() & {name for config in timed for name in config.kwargs}):
            raise ValueError(f"{self.name} is given {', '.join(twice)}, which its configs set. Leave it out.")
        self.allowed = _table_of(allowed)
        self.timed = self.allowed if timed is allowed else _table_of(timed)
        self.offered: list[str] | None = None
        self.dead_inputs: tuple[str, ...] = ()
        self.disputed: tuple[str, ...] = ()
        self.made_from: Shape = {}
        self.failures: dict[str, Failure] = {}
        self._kernels = kernels
        self.kernel = self._shared_kernel()
        self.first = timed[0]
        self.has_a_choice = len(self.timed) > 1 or options.reference is not None

    def kernel_with(self, **checks: Any) -> Kernel:
        """A new kernel for this call's configs. `checks` are arguments of `tunable`, such as `outputs`."""
        origin = {"configs": self.offered, "disputed": list(self.disputed)}
        return _declare(
            self.tuner, self.options, self.allowed, self.timed, origin, self.dead_inputs, **checks
        )

    def assuming_dead(self, names: tuple[str, ...]) -> "AutotunedCall":
        """This call, from a program that never reads these arguments again."""
        call = copy.copy(self)
        call.dead_inputs = names
        call.kernel = call._shared_kernel()
        return call

    def without(self, keys: Collection[str], disputed: tuple[str, ...]) -> "AutotunedCall":
        """This call, for a job that leaves out the configs which lose over the `disputed` arguments."""
        call = copy.copy(self)
        call.timed = {key: config for key, config in self.timed.items() if key not in keys}
        call.disputed = disputed
        return call

    def for_report(self) -> "AutotunedCall":
        """This call's name, shape and identity, without the arguments that it would keep alive."""
        call = object.__new__(AutotunedCall)
        vars(call).update(name=self.name, shape=self.shape, identity=self.identity)
        return call

    def faults(self) -> dict[str, Failure]:
        """Those of its `failures` that are the config's own, and so a reason not to run it."""
        found = self.failures.items()
        return {
            key: each for key, each in found if not (each.was_killed or each.cause is Cause.OUT_OF_MEMORY)
        }

    def _shared_kernel(self) -> Kernel:
        key = (*self.allowed, "", *self.timed, "", *self.dead_inputs)
        return self._kernels.get(key) or self._kernels.put(key, self.kernel_with())

    def for_search(self, keys: Collection[str] | None = None) -> "AutotunedCall":
        """This call, for a job whose entry stands for the whole list. With `keys`, only those are timed."""
        call = copy.copy(self)
        call.offered = [config_digest(key) for key in _table_of(self.tuner.configs)]
        call.timed = {key: config for key, config in self.timed.items() if keys is None or key in keys}
        return call

    def include_untimed(self) -> None:
        """Makes the space all the allowed configs. A check wants those that `perf_model` drops, too."""
        if len(self.timed) < len(self.allowed):
            self.timed, self.has_a_choice = self.allowed, True
            self.kernel = self.kernel_with()

    @functools.cached_property
    def arguments(self) -> Arguments:
        return self.kernel.declaration.signature.bind(kernel_call(_NO_LAUNCH, self.args, self.kwargs))

    @functools.cached_property
    def shape(self) -> Shape:
        return self.kernel.declaration.shape_of(self.arguments)

    @property
    def shape_in_words(self) -> str:
        return words(self.shape) or "its one key"

    @functools.cached_property
    def identity(self) -> str:
        """A digest that is equal, in every process, for all the calls that one tune would serve."""
        # With `inputs`, an entry may cover only part of its bucket, and the other shapes need tunes too.
        bucket = self.kernel.declaration.buckets.of(self.shape, override_rule(self.bucket_rule))
        served = self.shape if self.options.inputs else bucket
        scope = self.kernel.query(kernel_call(_NO_LAUNCH, self.args, self.kwargs)).scope
        return digest(canonical([scope.id, served, list(self.timed)]))

    @property
    def scope(self) -> Scope:
        return self.kernel.query(kernel_call(_NO_LAUNCH, self.args, self.kwargs)).scope

    def lookup(self) -> Lookup:
        """What this call would launch. Looking it up does not count as a miss."""
        call = kernel_call(_NO_LAUNCH, self.args, self.kwargs)
        return self.kernel.lookup(*call.args, **call.kwargs)

    def entry(self) -> Entry | None:
        """The entry that serves this call."""
        with contextlib.suppress(NotApplicable):
            return self.lookup().entry
        return None

    def revocations(self) -> list[Revocation]:
        """The configs that have been found wrong in this call's scope, at any key."""
        scope = self.scope
        return serving.database().evaluate(lambda database: database.revocations(scope))

    def plan(self) -> LaunchPlan | None:
        """The first plan that this call tries, if there is one."""
        with contextlib.suppress(NotApplicable):
            return self.kernel.plan(self.arguments)
        return None

    def missed_plan(self) -> LaunchPlan | None:
        """The plan that counted this call as a miss, if it was one. The adapter counts its repeats there."""
        plan = self.plan()
        return plan if plan and plan.is_miss and plan.counter is not None else None

    def run(self, launch: Launch = _NO_LAUNCH) -> None:
        """Calls the kernel, which reports a miss and hands configs to `launch` until one of them applies."""
        call = kernel_call(launch, self.args, self.kwargs)
        self.kernel(*call.args, **call.kwargs)


def unpruned_kernel(decorated: Any) -> Kernel:
    """The kernel with every config, for commands that ask about its entries and have no call."""
    tuner = autotuner_in(decorated)
    if why := autotuner.why_unsupported(tuner.fn):
        raise InputError(f"veritune leaves {tuner.base_fn.__name__} to Triton: {why}.")
    options = tuner.veritune_adapter().options if isinstance(tuner, autotuner.Autotuned) else KernelOptions()
    table = _table_of(tuner.configs)
    return _declare(tuner, options, table, table)


def _declare(
    tuner: Any,
    options: KernelOptions,
    allowed: ConfigTable,
    timed: ConfigTable,
    origin: Mapping[str, Any] | None = None,
    dead_inputs: tuple[str, ...] = (),
    **checks: Any,
) -> Kernel:
    function = _KernelFunction(tuner.fn, [*tuner.configs, *allowed.values()], origin or {}, dead_inputs)
    if "reference" in checks:
        function.origin_fields["checks"] = options.checks
    given = dict(tunable.__kwdefaults__ or {}) | {
        "space": [{name: [v] for name, v in stored_config(config).items()} for config in timed.values()],
        "where": _IsAllowed(allowed),
        "shape": _KeyAsShape(tuner.keys),
        "buckets": options.buckets,
        "name": options.name,
        "version": options.version,
        "bundled": options.bundled,
    }
    source = autotuner.unwrap(tuner.fn)[0].fn
    return Kernel(declare(function, given | checks), {**snapshot_of(source), **_first_seen(source)})


@functools.lru_cache(maxsize=1024)
def _first_seen(function: Any) -> sources.Snapshot:
    """A function's file as its first kernel read it. The interpreter, too, reads that only once."""
    return {function.__code__.co_filename: sources.read(function.__code__.co_filename)}


class _KernelFunction:
    """The kernel's function. It has the Triton function's parameters, and that function's fingerprint."""

    is_autotuned = True  # This makes messages and `veritune list` name the right command to tune it.

    def __init__(
        self, fn: Any, configs: Sequence[Any], origin: Mapping[str, Any], dead_inputs: tuple[str, ...]
    ) -> None:
        self.origin_fields = {"autotuned": True} | {name: value for name, value in origin.items() if value}
        self.dead_inputs = dead_inputs
        jit, heuristics = autotuner.unwrap(fn)
        supplied = {name for config in configs for name in config.all_kwargs()} | dict(heuristics).keys()
        self.__wrapped__, self.__module__ = fn, jit.fn.__module__
        self.__name__, self.__qualname__ = jit.fn.__name__, jit.fn.__qualname__
        self.may_write = frozenset(map(kernel_parameter, may_write(jit.fn)))
        self._defaults = {
            kernel_parameter(name): _ABSENT if name in supplied or p.default is p.empty else p.default
            for name, p in inspect.signature(jit.fn).parameters.items()
        }

    @property
    def __signature__(self) -> inspect.Signature:
        own = (Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=d) for n, d in self._defaults.items())
        added = (Parameter(name, Parameter.KEYWORD_ONLY) for name in ("grid", "config"))
        return inspect.Signature([*own, *added, Parameter(_OPTIONS, Parameter.VAR_KEYWORD)])

    def __call__(self, /, *args: Any, grid: Launch, config: Config, **kwargs: Any) -> None:
        arguments = dict(zip(self._defaults, args, strict=False)) | kwargs
        grid.run(self.__wrapped__, config, triton_arguments(arguments))


class _KeyAsShape:
    """The kernel's `shape`: the arguments in `key`, and any Triton dtypes, because a scope omits those."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        given = triton_arguments(arguments)
        names = [*self._names, *(name for name, value in given.items() if isinstance(value, tl.dtype))]
        return {n: _stored_value(given[n]) for n in names if n in given and not tensors_in(given[n])}


class _IsAllowed:
    """The kernel's `where`. As a closure or a dataclass, it would change the ids of stored searches."""

    def __init__(self, allowed: ConfigTable) -> None:
        self._keys = frozenset(allowed)

    def __call__(self, config: Config, shape: Shape) -> bool:
        return key_of(config) in self._keys


def kernel_parameter(name: str) -> str:
    """The kernel's name for a parameter of the Triton function."""
    return _RENAMED.get(name, name)


def triton_parameter(name: str) -> str:
    """The Triton function's name for a parameter of the kernel."""
    return _RESTORED.get(name, name)


def kernel_call(launch: Launch, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Turns the Triton function's arguments into a call of the kernel."""
    return Call(*args, grid=launch, **{kernel_parameter(name): value for name, value in kwargs.items()})


def triton_arguments(arguments: Arguments) -> Arguments:
    """Turns the kernel's arguments back into those of the Triton function."""
    named = {**arguments, **arguments.get(_OPTIONS, {})}
    return {
        triton_parameter(name): value
        for name, value in named.items()
        if value is not _ABSENT and name not in ("grid", _OPTIONS)
    }


def stored_config(config: Any) -> dict[str, Value]:
    """A `triton.Config` as the plain values that a database holds."""
    hook = {} if config.pre_hook is None else {"pre_hook": config.pre_hook}
    return {name: _stored_value(value) for name, value in (config.all_kwargs() | hook).items()}


def config_digest(key: str) -> str:
    """A short name for the config with this key."""
    return digest(key.encode())[:8]


def _table_of(configs: Iterable[Any]) -> ConfigTable:
    table: ConfigTable = {}
    for config in configs:
        table.setdefault(key_of(stored_config(config)), config)
    return table


def _stored_value(value: Any) -> Value:
    """A value that JSON cannot hold is stored as text, which is the same in every process."""
    value = compilers.constant(value)
    if isinstance(value, enum.Enum):
        return value.name
    value = from_numpy(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return f"({','.join(str(_stored_value(part)) for part in value)})"
    if isinstance(value, tl.dtype | torch.dtype):
        return str(value)
    if callable(value):
        return _stored_function(value)
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


@functools.lru_cache(maxsize=256)
def _stored_function(function: Callable[..., Any]) -> str:
    """A name with a fingerprint, so that two lambdas differ, and editing a hook makes a new config."""
    package = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"{name}@{Fingerprint(function, package=package).digest[:8]}"
