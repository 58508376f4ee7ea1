"""Launching an autotuned function. The first call with a key chooses a config, and the rest repeat it."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from veritune.storage.bounded import Bounded
from veritune.storage.bucket import Bucket
from veritune.storage.settings import on_miss_as_set
from veritune.storage.values import key_of
from veritune.tuner.autotune import choosing, journal, triton_autotuner
from veritune.tuner.autotune.declaring import Extras
from veritune.tuner.autotune.requests import Request
from veritune.tuner.autotune.triton_keys import Keys
from veritune.tuner.autotune.triton_launch import Repeat
from veritune.tuner.autotune.triton_repeat import repeater
from veritune.tuner.lookup.dispatch import LaunchPlan
from veritune.tuner.lookup.serving import Cache
from veritune.tuner.scope.layout import Layout
from veritune.tuner.scope.symbols import never_trace

_LIMIT = 4096
_layouts = Bounded[Hashable, str](_LIMIT)


class _LeftToTriton(Exception):
    """A call cannot be taken over, and Triton's own tuner is to have it."""


class _Launches(Cache):
    """Each key's config, and how to launch it. A refresh, and so any tune, forgets them."""

    def __init__(self, tuner: Any) -> None:
        self.known: dict[Hashable, tuple[Any, Repeat]] = {}
        # What this put in Triton's own cache, for code that reads it. The rest was put there by others.
        self.shown: dict[Hashable, Any] = {}
        self._tuner = tuner
        super().__init__()

    def after_fork(self) -> None:
        self.clear()  # A miss is counted in the parent's tally.

    def clear(self) -> None:
        shown, self.known, self.shown = self.shown, {}, {}
        for key, config in list(shown.items()):
            if self._tuner.cache.get(key) is config:
                self._tuner.cache.pop(key, None)


class Adapter:
    """Stands in for the `run` of one of Triton's autotuners. `own_run` is Triton's, if that may be used."""

    def __init__(self, tuner: Any, extras: Extras, own_run: Callable[..., Any] | None = None) -> None:
        self._tuner, self._own_run, self._configs = tuner, own_run, tuner.configs
        self.extras = extras
        self._request = functools.partial(Request, tuner, extras, Bounded(64))
        self._keys = Keys(triton_autotuner.below(tuner.fn)[0], tuner.keys, _layout)
        self._launches = _Launches(tuner)
        # By a call's identity: configs that a tune without a winner saw crash, hang or go wrong.
        self._shunned: dict[str, frozenset[str]] = {}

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
        request = self._request(args, kwargs)
        entry = request.entry() if request.has_a_choice else None
        config = self._tuner.best_config = (
            request.candidates.allowed[key_of(entry.config)] if entry else request.first
        )
        return triton_autotuner.run(self._tuner.fn, config, grid, args, kwargs, warmup=True)

    def winner(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Bucket] | None:
        """For torch.compile: the config to put in a graph, and the keys that it holds for."""
        return choosing.for_a_graph(self._request(args, kwargs))

    def _first(self, key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner, launches = self._tuner, self._launches
        if tuner.configs is not self._configs or len(launches.known) >= _LIMIT:
            self._configs = tuner.configs
            launches.clear()
        own_key = triton_autotuner.own_key(tuner, args, kwargs)
        try:
            request = self._ready(own_key, grid, args, kwargs)
        except _LeftToTriton as why:
            journal.note(tuner.base_fn.__name__, "left", str(why))
        else:
            # Taken now: after a refresh during the launch, this choice must not be kept.
            known, shown = launches.known, launches.shown
            shunned = self._shunned.get(request.identity) if self._shunned else None
            config, compiled = choosing.launch(request, grid, shunned or frozenset())
            tuner.best_config = config
            if key is not None and not choosing.is_put_off(request):
                repeat = repeater(tuner.fn, config, args, kwargs, compiled)
                plan = (
                    request.candidates.kernel.missed_plan(request.arguments) if request.has_a_choice else None
                )
                known[key] = config, repeat if plan is None else self._counting(key, plan, repeat)
                with contextlib.suppress(TypeError):
                    tuner.cache[own_key] = shown[own_key] = config
            return compiled
        return self._by_triton(key, grid, args, kwargs)

    def _counting(self, key: Hashable, plan: LaunchPlan, repeat: Repeat) -> Repeat:
        def missed(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
            if plan.policy != on_miss_as_set():
                return self._first(key, grid, args, kwargs)
            plan.counter.count += 1
            return repeat(grid, args, kwargs, raw)

        return missed

    def _ready(self, own_key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        """The call, once it has been tuned if that is asked for."""
        may_leave = self._own_run is not None
        try:
            request = self._request(args, kwargs)
            if may_leave and request.has_a_choice:
                _ = request.identity  # Whatever cannot be fingerprinted or described shows here.
        except Exception as error:
            if may_leave:  # If the mistake is the caller's, Triton raises it again.
                raise _LeftToTriton(f"{type(error).__name__}: {error}") from None
            raise
        if may_leave and request.has_a_choice and self._is_taken(own_key):
            raise _LeftToTriton("its library has put a config for this key in Triton's cache")
        if outcome := choosing.tune_if_asked(request, grid, may_leave=may_leave):
            if outcome.obstacle and may_leave:
                raise _LeftToTriton(outcome.obstacle)
            if outcome.shunned:
                self._shunned[request.identity] = outcome.shunned
        return request

    def _is_taken(self, own_key: Hashable) -> bool:
        held = self._tuner.cache.get(own_key)
        return held is not None and held is not self._launches.shown.get(own_key)

    def _by_triton(self, key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def repeat(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> Any:
            assert self._own_run is not None
            return self._own_run(self._tuner, *args, grid=grid, warmup=False, **kwargs)

        compiled = repeat(grid, args, kwargs, None)
        if key is not None:
            self._launches.known[key] = self._tuner.best_config, repeat
        return compiled


def _layout(tensor: torch.Tensor) -> str:
    """Equal for views of other sizes that are made the same way."""
    key = tensor.shape, tensor.stride()
    if (words := _layouts.get(key)) is None:
        words = _layouts.put(key, " ".join(w for w in Layout.of(tensor).words() if w != "unaligned"))
    return words
