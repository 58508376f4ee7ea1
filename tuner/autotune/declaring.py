"""An autotuned Triton function as an ordinary `Kernel`, whose shape is its key."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.autotune import triton_autotuner
from veritune.tuner.autotune.configs import Table, stored_config, stored_value, table_of
from veritune.tuner.declare.call import Arguments, Call, tensors_in
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.declare.validation import declare
from veritune.tuner.lookup.dispatch import LaunchPlan
from veritune.tuner.lookup.kernel import Kernel, tunable
from veritune.tuner.scope.references import snapshot_of

ABSENT = ...  # An argument that a config or a heuristic supplies.
_OPTIONS = "launch_options"
# Parameters of the Triton function whose names the kernel needs for itself.
_RENAMED = {"config": "config_", _OPTIONS: f"{_OPTIONS}_"}
_RESTORED = {new: old for old, new in _RENAMED.items()}


@dataclass(frozen=True)
class Extras:
    """The arguments that `vt.autotune` has and `triton.autotune` lacks."""

    reference: Function | None = None
    buckets: Any = None
    inputs: Function | None = None
    scratch: tuple[str, ...] = ()
    compare: Function | None = None
    precision: str | None = None
    name: str | None = None
    version: object = None
    bundled: Any = None


class Launch:
    """The argument `grid` of the kernel: given a config and the other arguments, it launches.

    Scopes and checks do not look inside it, and do not carry it over from one call to another.
    """

    __slots__ = ("run",)

    def __init__(self, run: Callable[[Any, Config, Arguments], object]) -> None:
        self.run = run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Launch)

    __hash__ = None  # type: ignore[assignment]


class Body:
    """The kernel's function. It has the Triton function's parameters, and that function's fingerprint."""

    is_autotuned = True  # Messages and `veritune list` then name the right command for it.

    def __init__(self, fn: Any, configs: Sequence[Any]) -> None:
        jit, heuristics = triton_autotuner.below(fn)
        supplied = {name for config in configs for name in config.all_kwargs()} | dict(heuristics).keys()
        self.__wrapped__, self.__module__ = fn, jit.fn.__module__
        self.__name__, self.__qualname__ = jit.fn.__name__, jit.fn.__qualname__
        self._defaults = {
            _RENAMED.get(name, name): ABSENT if name in supplied or p.default is p.empty else p.default
            for name, p in inspect.signature(jit.fn).parameters.items()
        }

    @property
    def __signature__(self) -> inspect.Signature:
        own = (Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=d) for n, d in self._defaults.items())
        added = (Parameter(name, Parameter.KEYWORD_ONLY) for name in ("grid", "config"))
        return inspect.Signature([*own, *added, Parameter(_OPTIONS, Parameter.VAR_KEYWORD)])

    def __call__(self, /, *args: Any, grid: Launch, config: Config, **kwargs: Any) -> None:
        grid.run(self.__wrapped__, config, as_given(dict(zip(self._defaults, args, strict=False)) | kwargs))


def as_given(arguments: Arguments) -> Arguments:
    """The kernel's arguments as the Triton function takes them."""
    named = {**arguments, **arguments.get(_OPTIONS, {})}
    return {
        _RESTORED.get(name, name): value
        for name, value in named.items()
        if value is not ABSENT and name not in ("grid", _OPTIONS)
    }


def kernel_name(name: str) -> str:
    """What the kernel calls a parameter of the Triton function."""
    return _RENAMED.get(name, name)


def call_of(launch: Launch, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    return Call(*args, grid=launch, **{kernel_name(name): value for name, value in kwargs.items()})


class _Key:
    """The shape: the arguments in `key`, and Triton's dtypes, which a scope does not know."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        given = as_given(arguments)
        names = [*self._names, *(name for name, value in given.items() if triton_autotuner.is_dtype(value))]
        return {
            name: stored_value(given[name]) for name in names if name in given and not tensors_in(given[name])
        }


class _Among:
    def __init__(self, table: Table) -> None:
        self._keys = frozenset(table)

    def __call__(self, config: Config, shape: Shape) -> bool:
        return key_of(config) in self._keys


class AutotunedKernel(Kernel):
    def missed_plan(self, arguments: Arguments) -> LaunchPlan | None:
        """The plan in which this call was counted, if it was a miss. The adapter counts its repeats there."""
        with contextlib.suppress(NotApplicable):
            plan = self.plan(arguments)
            return plan if plan.is_miss and plan.counter is not None else None
        return None


def kernel_for(tuner: Any, extras: Extras, allowed: Table, timed: Table, **checks: Any) -> AutotunedKernel:
    """A stored config is served if it is `allowed`. The space is `timed`. `checks` go to `tunable`."""
    body = Body(tuner.fn, [*tuner.configs, *allowed.values()])
    given = dict(tunable.__kwdefaults__ or {}) | {
        "space": [{name: [v] for name, v in stored_config(config).items()} for config in timed.values()],
        "where": _Among(allowed),
        "shape": _Key(tuner.keys),
        "buckets": extras.buckets,
        "name": extras.name,
        "version": extras.version,
        "bundled": extras.bundled,
    }
    function = triton_autotuner.below(tuner.fn)[0].fn
    return AutotunedKernel(declare(body, given | checks), snapshot_of(function))


def unpruned_kernel(tuner: Any) -> AutotunedKernel:
    """With every config, for questions about its entries when there is no call."""
    if why := triton_autotuner.obstacle(tuner.fn):
        raise InputError(f"veritune leaves {tuner.base_fn.__name__} to Triton: {why}.")
    adapter = tuner.veritune_adapter() if isinstance(tuner, triton_autotuner.Autotuned) else None
    table = table_of(tuner.configs)
    return kernel_for(tuner, adapter.extras if adapter else Extras(), table, table)
