"""Triton's `Autotuner`: a subclass that launches through an adapter, and what veritune reads from either.

Throughout this package, `tuner` is an `Autotuner`, `fn` is what it decorates, and `jit` is the function under
`triton.jit` beneath any heuristics.
"""

import copy
import inspect
import traceback
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime import _allocation
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from veritune.tuner.autotune.torch_compile import TracerHook
from veritune.tuner.compilers.triton_jit import is_jit

# These mean that a config does not compile or does not fit, so another config may be tried.
CANNOT_RUN: tuple[type[Exception], ...] = (OutOfResources, CompilationError, PTXASError, InterpreterError)
Heuristic = tuple[str, Callable[[dict[str, Any]], Any]]


class Autotuned(Autotuner):  # type: ignore[misc]
    """What `vt.autotune` returns. It hands every launch to the adapter that `adapt` makes for it.

    It is a subclass because torch.compile and many libraries recognise autotuned kernels by their type.
    """

    use_cuda_graph = TracerHook()

    def __init__(
        self, adapt: Callable[[Any], Any], fn: Any, configs: Any, key: Any, *args: Any, **kwargs: Any
    ) -> None:
        # The adapter warns of a key that names no argument. Triton ignores it or raises, by its release.
        super().__init__(fn, fn.arg_names, configs, [], *args, **kwargs)
        self.keys = key
        self._adapt, self._adapter = adapt, adapt(self)

    def veritune_adapter(self) -> Any:
        return self._adapter

    def veritune_kernel(self, decorated: Any) -> Any:
        return self._adapter.standalone(decorated)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return MethodType(self._adapter.launch, grid)  # Quicker than a partial, to make and to call.

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return (self._adapter.compile if warmup else self._adapter.launch)(grid, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapter": None, "cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._adapter = self._adapt(self)


def unwrap(fn: Any) -> tuple[Any, list[Heuristic]]:
    """Returns what is under any `triton.heuristics`, and the heuristics in the order of their evaluation."""
    heuristics: list[Heuristic] = []
    while type(fn) is Heuristics:
        heuristics += fn.values.items()
        fn = fn.fn
    return fn, heuristics


def heuristics_running(tuner: Any) -> list[Heuristic]:
    """The heuristics above an autotuner, found on the stack of its launch, as it has no link to them."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is Heuristics.run.__code__)
    stacks = (unwrap(frame.f_locals["self"]) for frame in frames)
    return max((heuristics for inner, heuristics in stacks if inner is tuner), key=len, default=[])


def why_unsupported(fn: Any) -> str | None:
    """Says why veritune cannot tune what an autotuner decorates, or returns None if it can."""
    inner = unwrap(fn)[0]
    if not (is_jit(inner) and hasattr(inner, "arg_names")):
        return f"it decorates a {type(inner).__name__}, not a function under triton.jit or triton.heuristics"
    if any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(inner.fn).parameters.values()):
        return "it takes *args"
    return None


def pruned(tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Returns the configs that `early_config_prune` allows for a call, and those that `perf_model` keeps."""
    if len(tuner.configs) == 1:
        return list(tuner.configs), list(tuner.configs)
    # Prune on a copy: Triton keeps a call's arguments on the autotuner, where another thread may change them.
    clone = object.__new__(type(tuner))
    vars(clone).update(vars(tuner), nargs=dict(zip(tuner.arg_names, args, strict=False)), perf_model=None)
    allowed = list(clone.prune_configs(dict(kwargs)))
    clone.perf_model, clone.early_config_prune = tuner.perf_model, lambda *_, **__: allowed
    return allowed, (list(clone.prune_configs(dict(kwargs))) if tuner.perf_model else allowed) or allowed[:1]


def cache_key(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """The key of a call in Triton's own `cache`."""
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    given = {name: value for name, value in named.items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in given.values() if hasattr(value, "dtype"))
    return (*(given[name] for name in tuner.keys if name in given), *dtypes)


def user_hooks(tuner: Any) -> tuple[Any, Any]:
    """The autotuner's `pre_hook` and `post_hook`, with None in place of one that Triton made itself."""
    return (
        tuner.pre_hook if tuner.user_defined_pre_hook else None,
        tuner.post_hook if tuner.user_defined_post_hook else None,
    )


def launch_config(fn: Any, config: Any, grid: Any, args: Any, kwargs: Any, *, warmup: bool = False) -> Any:
    """Launches one config, as Triton's autotuner would."""
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(fn.arg_names, args, strict=False)) | kwargs | settings)
    return fn.run(*args, grid=grid, warmup=warmup, **kwargs, **settings)


def grid_of(fn: Any, config: Any, grid: Any, named: Mapping[str, Any]) -> tuple[int, ...]:
    """The grid that a config would be launched on. Its `pre_hook` is not run: that may write to tensors."""
    if callable(grid):
        inner, heuristics = unwrap(fn)
        meta = {**named, **config.all_kwargs()}
        for name, heuristic in heuristics:
            meta[name] = heuristic(copy.copy(meta))
        parameters = inspect.signature(inner.fn).parameters
        grid = grid({name: meta.get(name, parameter.default) for name, parameter in parameters.items()})
    return tuple(map(int, grid))


def provide_allocator() -> None:
    """Gives a job's child the allocator that tensor descriptors need, as the program's own is not sent."""
    if isinstance(_allocation._allocator.get(), _allocation.NullAllocator):
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
