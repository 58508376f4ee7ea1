"""Launching an autotuned function. The first call with a key chooses a config, and the rest repeat it."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from veritune.storage.ranges import Bucket
from veritune.tuner.autotune import journal
from veritune.tuner.autotune.choosing import Chooser, LeftToTriton
from veritune.tuner.autotune.declaring import Extras
from veritune.tuner.lookup.serving import Memory
from veritune.tuner.platform import triton_autotuner
from veritune.tuner.platform.torch_graphs import never_trace
from veritune.tuner.platform.triton_keys import Keys
from veritune.tuner.platform.triton_launch import Repeat
from veritune.tuner.platform.triton_repeat import repeater

_LIMIT = 4096


class _Launches(Memory):
    """Each key's config, and how to launch it. A refresh, and so any tune, forgets them."""

    def __init__(self, cache: dict[Hashable, Any]) -> None:
        self.known: dict[Hashable, tuple[Any, Repeat]] = {}
        # What this put in Triton's own cache, for code that reads it. The rest was put there by others.
        self.shown: dict[Hashable, Any] = {}
        self._cache = cache
        super().__init__()

    def forget(self) -> None:
        super().forget()
        shown, self.known, self.shown = self.shown, {}, {}
        for key, config in list(shown.items()):
            if self._cache.get(key) is config:
                self._cache.pop(key, None)


class Adapter:
    """Stands in for the `run` of one of Triton's autotuners. `own_run` is Triton's, if that may be used."""

    def __init__(self, tuner: Any, extras: Extras, own_run: Callable[..., Any] | None = None) -> None:
        self._tuner, self._own_run, self._configs = tuner, own_run, tuner.configs
        self._chooser = Chooser(tuner, extras, may_leave=own_run is not None)
        self._keys = Keys(triton_autotuner.below(tuner.fn)[0], tuner.keys)
        self._launches = _Launches(tuner.cache)

    @never_trace
    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, raw = self._keys.of(args, kwargs)
        known, tuner = self._launches.known.get(key), self._tuner
        if known is None or tuner.configs is not self._configs:
            return self._first(key, grid, args, kwargs)
        tuner.best_config, repeat = known
        return repeat(grid, args, kwargs, raw)

    def compile(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compiles the config that a launch would run. It neither tunes nor counts as a miss."""
        self._tuner.best_config = config = self._chooser.peek(args, kwargs)
        return triton_autotuner.run(self._tuner.fn, config, grid, args, kwargs, warmup=True)

    def winner(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Bucket] | None:
        """For torch.compile: the config to put in a graph, and the keys that it holds for."""
        return self._chooser.for_a_graph(args, kwargs)

    def _first(self, key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner, launches = self._tuner, self._launches
        if tuner.configs is not self._configs or len(launches.known) >= _LIMIT:
            self._configs = tuner.configs
            launches.forget()
        own_key: Hashable = triton_autotuner.own_key(
            tuner, dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        )
        try:
            is_taken = tuner.cache.get(own_key) is not launches.shown.get(own_key) and own_key in tuner.cache
        except TypeError:
            own_key, is_taken = None, False
        try:
            if is_taken and self._own_run is not None:
                raise LeftToTriton("it has a config for this key in a cache of its own")
            self._chooser.tune_if_asked(grid, args, kwargs)
            # Taken now: after a refresh during the launch, this choice must not be kept.
            known, shown = launches.known, launches.shown
            config, compiled, is_final = self._chooser.launch(grid, args, kwargs)
        except LeftToTriton as why:
            journal.note(self._chooser.name, "left", str(why))
        else:
            tuner.best_config = config
            if key is not None and is_final:
                known[key] = config, repeater(tuner.fn, config, args, kwargs, compiled)
                with contextlib.suppress(TypeError):
                    tuner.cache[own_key] = shown[own_key] = config
            return compiled
        return self._by_triton(key, grid, args, kwargs)

    def _by_triton(self, key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._own_run is not None
        run = functools.partial(self._own_run, self._tuner, warmup=False)
        compiled = run(*args, grid=grid, **kwargs)
        if key is not None:
            self._launches.known[key] = (
                self._tuner.best_config,
                lambda grid, args, kwargs, _: run(*args, grid=grid, **kwargs),
            )
        return compiled
