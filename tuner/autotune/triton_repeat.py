"""Repeating the launch of a config, with its `pre_hook` and any heuristics below the autotuner."""

from collections.abc import Hashable
from typing import Any

from veritune.storage.bounded import Bounded
from veritune.tuner.autotune import triton_autotuner
from veritune.tuner.autotune.triton_keys import Keys
from veritune.tuner.autotune.triton_launch import Repeat, direct

_FLAGS = frozenset((bool, int, str, type(None)))


def repeater(fn: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: Any) -> Repeat:
    """Launches a config on calls with the key of this one, whose launch gave `compiled`."""
    jit, heuristics = triton_autotuner.below(fn)
    settings, hook, names = config.all_kwargs(), config.pre_hook, jit.arg_names
    if hook is None and not heuristics:
        return direct(jit, settings, args, kwargs, compiled)
    worked_out = dict(heuristics).keys()
    settings_left = {name: value for name, value in settings.items() if name not in worked_out}
    only_adds = hook is None and not worked_out & kwargs.keys()
    keys, binaries = Keys(jit), Bounded[Hashable, Repeat](1024)

    def repeat(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
        named, added = settings.copy(), {}
        named.update(zip(names, args), **kwargs)  # noqa: B905 - `strict` costs half a microsecond
        if hook is not None:
            hook(named.copy() if heuristics else named)
        for name, heuristic in heuristics:
            added[name] = named[name] = heuristic(named)
        kwargs, values = kwargs | added, tuple(added.values())
        key: Hashable
        if only_adds and _FLAGS.issuperset(kinds := tuple(map(type, values))):
            key, raw = (values, kinds), raw + values
        else:  # A hook may have given a descriptor another block, or a tensor other memory.
            key, raw = keys.of(args, kwargs)
        if (known := binaries.get(key)) is not None:
            return known(grid, args, kwargs, raw)
        compiled = jit.run(*args, grid=grid, warmup=False, **kwargs, **settings_left)
        if key is not None:
            binaries.put(key, direct(jit, settings_left, args, kwargs, compiled))
        return compiled

    return repeat
