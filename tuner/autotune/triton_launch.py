"""Repeating a launch that Triton has made once, straight through the compiled kernel's launcher.

Whatever else Triton would do for a launch, such as call a hook or refuse a changed global, is left to it.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from veritune.tuner.autotune.triton_grids import Grids
from veritune.tuner.autotune.triton_keys import current_device

# Takes the grid, the arguments, the keywords, and what `Keys.of` gave beside the key.
Repeat = Callable[[Any, tuple[Any, ...], dict[str, Any], tuple[Any, ...]], Any]
_runtime, _compilation = knobs.runtime, knobs.compilation


def _is_watched(jit: Any) -> object:
    """Whether a launch now has hooks to call, or takes a binary other than the usual one."""
    try:
        hooks = _runtime.launch_enter_hook.calls or _runtime.launch_exit_hook.calls
    except AttributeError:  # A chain of hooks has been replaced, by one hook or by None.
        both = _runtime.launch_enter_hook, _runtime.launch_exit_hook
        hooks = any(getattr(hook, "calls", hook) for hook in both)
    return (
        hooks
        or jit.pre_run_hooks
        or _runtime.debug
        or _compilation.instrumentation_mode
        or _runtime.add_stages_inspection_hook
    )


def direct(jit: Any, settings: dict[str, Any], args: Any, kwargs: Any, compiled: Any) -> Repeat:
    """Launches `compiled` on calls with the key of this one, which Triton has just made with it."""

    def by_triton(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: tuple[Any, ...]) -> Any:
        return jit.run(*args, grid=grid, warmup=False, **kwargs, **settings)

    kind, run = type(jit), getattr(jit.run, "__func__", None)
    is_tritons = isinstance(jit, JITFunction) and getattr(run, "__globals__", {}).get("JITFunction")
    if not (is_tritons and isinstance(compiled, CompiledKernel)) or _is_watched(jit):
        return by_triton

    names, values = jit.arg_names, (*args, *kwargs.values())
    given = [*names[: len(args)], *kwargs]
    rest = {p.name: settings.get(p.name, p.default) for p in jit.params if p.name not in given}
    blank, constants = dict.fromkeys(names) | rest, tuple(rest.values())
    places = [[*given, *rest].index(name) for name in names]
    in_order = (
        operator.itemgetter(*places) if len(places) > 1 else lambda row: tuple(row[at] for at in places)
    )
    # Triton asks the driver whether the GPU can reach each tensor. The key holds their devices.
    takes_addresses = all(value.is_cuda for value in values if isinstance(value, torch.Tensor))
    used = [
        (name, home, home.get(name), getattr(home.get(name), "value", None))
        for (name, _), (_, home) in jit.used_global_vals.items()
    ]
    launch, fixed, takes_a_tuple = _launcher(compiled)
    stream, device, debug = driver.active.get_current_stream, current_device(jit)(), jit.debug
    attributes, cache = vars(jit), jit.device_caches[device]
    tensors = {name for name, value in zip(given, values, strict=True) if isinstance(value, torch.Tensor)}
    grid_of = Grids([None if name in tensors else name for name in names]).of

    def meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        made = blank.copy()
        made.update(zip(names, args), **kwargs)  # noqa: B905 - `strict` costs half a microsecond
        return made

    def repeat(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
        is_patched = kind.run is not run or "run" in attributes or jit.debug is not debug
        if is_patched or _is_watched(jit) or jit.device_caches.get(device) is not cache:
            return by_triton(grid, args, kwargs, raw)
        for name, home, held, value in used:
            if home.get(name) is not held or getattr(held, "value", None) is not value:
                return by_triton(grid, args, kwargs, raw)
        row = in_order((raw if takes_addresses else (*args, *kwargs.values())) + constants)
        if callable(grid):
            grid = grid_of(grid, row, meta, args, kwargs)
        rank = len(grid)
        head = grid[0], grid[1] if rank > 1 else 1, grid[2] if rank > 2 else 1, stream(device)
        launch(*(head + fixed + ((row,) if takes_a_tuple else row)))
        return compiled

    return repeat


def _launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """What to call; what goes between the stream and the kernel's arguments; whether those go as a tuple.

    Each version of Triton passes other things from a launcher to its C function, so a copy is asked.
    """
    launcher, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    sizes = [getattr(launcher, f"{kind}_scratch_size", None) for kind in ("global", "profile")]
    if sizes == [0, 0] and "launch" in vars(launcher) and not getattr(launcher, "gsan_enabled", False):
        passed: list[Any] = []
        spy, head, argument = copy.copy(launcher), (2, 3, 5, 7), object()
        spy.launch = lambda *words: passed.extend(words)
        spy(*head, *fixed, argument)
        if tuple(passed[:4]) == head and passed[-1] in (argument, (argument,)):
            return launcher.launch, tuple(passed[4:-1]), passed[-1] is not argument
    return launcher, fixed, False
