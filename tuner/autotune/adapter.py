"""`vt.autotune`, and the adapter that runs an autotuned function's launches in place of Triton's tuner.

The first launch with a key tunes it if the program has asked for that, and then runs the config that the
lookup gives. Later launches with that key repeat the first directly.
"""

import contextlib
import functools
import gc
import logging
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.resources.abc import Traversable
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.storage.bucket import Bucket
from veritune.storage.settings import on_miss_as_set
from veritune.storage.values import Config, key_of
from veritune.storage.wording import listing, suggestion
from veritune.tuner import compilers
from veritune.tuner.autotune import autotuner, event_log
from veritune.tuner.autotune.block import Block, Directions
from veritune.tuner.autotune.dead_inputs import DeadInputs
from veritune.tuner.autotune.direct_launch import LaunchKeys, Repeat, repeater
from veritune.tuner.autotune.kernel import AutotunedCall, KernelOptions, Launch, stored_config
from veritune.tuner.autotune.tuning import current_block
from veritune.tuner.autotune.usage import Usage, identity_of, usage_of
from veritune.tuner.autotune.writes import may_write
from veritune.tuner.declare.buckets import Buckets
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.validation import check_types, names_among
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.plans import LaunchPlan, Planner
from veritune.tuner.lookup.serving import Cache
from veritune.tuner.scope.arguments import Layout
from veritune.tuner.scope.symbols import never_trace

log = logging.getLogger("veritune")

_MOST_KEYS = 4096
_layouts = Bounded[Hashable, str](_MOST_KEYS)


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Function | None = None,
    post_hook: Function | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Function | None = None,
    cache_results: bool = False,
    *,
    reference: Function | None = None,
    buckets: str | Sequence[int] | Mapping[str, str | Sequence[int]] | None = None,
    inputs: Function | None = None,
    scratch: str | Sequence[str] = (),
    compare: Callable[[Any, Any, Any], object] | None = None,
    precision: str | None = None,
    name: str | None = None,
    version: object = None,
    bundled: str | os.PathLike[str] | Traversable | None = None,
) -> Callable[[Any], Any]:
    """A replacement for `triton.autotune` whose winners are checked, stored and shared.

    A launch runs the stored winner, or else the first config that works. It tunes only within `tuning`, or
    under `veritune run --tune`. The positional arguments are Triton's own.

    Args:
        configs: The `triton.Config` objects to choose from.
        key: The names of the arguments whose values each get their own winner.
        prune_configs_by: As in Triton.
        reset_to_zero: The names of arguments that the kernel adds to. Trials run on copies, so unlike in
            Triton, your own tensors are never zeroed.
        restore_value: The names of arguments that the kernel both reads and writes.
        pre_hook: Called before a config's first trial run, in a child process and on its copies.
        post_hook: Called after that run.
        warmup: Ignored, because veritune has its own timer.
        rep: Ignored.
        use_cuda_graph: Ignored.
        do_bench: Ignored.
        cache_results: Ignored, because winners are always stored.
        reference: A function that takes any of the kernel's arguments by name. It writes the correct outputs
            in place, or returns them in the order of the kernel's parameters. Without it, configs are checked
            against one another.
        buckets: Which other values of the key share a winner: one rule for its ints, or a dict of rules by
            name, as for `tunable`. Without `inputs`, a winner is checked only at the size that was tuned.
        inputs: A function that makes a whole launch from the key, `dtype` and `device`, as `vt.Call(x, out,
            n, grid=grid)`. With it, a winner is checked across its bucket, and `tune` can tune the kernel
            without its program. It must make the same layouts and ints as the real launch, or the entry
            covers only that key.
        scratch: The names of arguments that are workspace, and are not compared.
        compare: A function of `(got, expected, args)` to use instead of the built-in comparison, as for
            `tunable`.
        precision: "tf32" loosens the built-in comparison. It is implied if the kernel calls `tl.dot`.
        name: The kernel's name in the database.
        version: Change this value to make the stored entries stale after an edit that veritune cannot see.
        bundled: A file from `veritune export` that ships with the kernel. Launches use its entries where the
            user's database has none.

    Returns:
        A decorator for a `triton.jit` function. It makes an instance of a subclass of Triton's `Autotuner`.
    """
    workspace = (scratch,) if isinstance(scratch, str) else tuple(scratch or ())
    options = KernelOptions(reference, buckets, inputs, workspace, compare, precision, name, version, bundled)

    def decorate(fn: Any) -> Any:
        if why := autotuner.why_unsupported(fn):
            raise DeclarationError(f"vt.autotune cannot be used here: {why}. Put it above @triton.jit.")
        kernel = name or autotuner.unwrap(fn)[0].fn.__name__
        for config in configs or ():
            if not hasattr(config, "all_kwargs"):
                raise DeclarationError(f"{kernel}'s configs hold {config!r}. Each must be a triton.Config.")
        check_types(kernel, vars(options))
        names_among(workspace, fn.arg_names, f"{kernel}'s scratch")
        Buckets.parse(buckets, kernel).check_names(key, kernel)
        adapt = functools.partial(Adapter, options=options)
        hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
        return autotuner.Autotuned(adapt, fn, configs, key, reset_to_zero, restore_value, **hooks)

    return decorate


class Adapter(Cache):
    """Takes the place of one autotuner's `run`. Every refresh, and so every tune, clears its cached launches.

    Under `veritune run`, `triton_run` is Triton's own `run`, which gets the calls that veritune cannot serve.
    """

    def __init__(
        self, tuner: Any, options: KernelOptions, triton_run: Callable[..., Any] | None = None
    ) -> None:
        self._tuner, self._triton_run, self._configs = tuner, triton_run, tuner.configs
        self.options, self._name = options, options.name or tuner.base_fn.__name__
        self.kernels = Bounded[tuple[str, ...], Kernel](64)
        self._standalone = Bounded[Hashable, Kernel](4)
        jit = autotuner.unwrap(tuner.fn)[0]
        self._keys = LaunchKeys(jit, tuner.keys, _layout, may_write(jit.fn))
        self._launches: dict[Hashable, tuple[Any, Repeat]] = {}  # Each key's config, and how to launch it.
        # The plan that each launch began with. None for one that every change of the database ends.
        self._plans: dict[Hashable, LaunchPlan | None] = {}
        # The configs that the adapter has copied into Triton's own `cache`, for programs that read that.
        self._published: dict[Hashable, Any] = {}
        self._left_to_triton: set[Hashable] = set()  # What Triton caches for these keys is not a library's.
        # The configs to avoid after a tune with no winner, by the identity of the call that was tuned.
        self._failed_configs: dict[str, frozenset[str]] = {}
        _warn_of_unknown_keys(self._name, tuple(tuner.keys), *tuner.arg_names)
        super().__init__()

    @never_trace
    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, raw = self._keys.of(args, kwargs)
        known, tuner = self._launches.get(key), self._tuner
        if known is None or tuner.configs is not self._configs:
            return self._first_launch(key, grid, args, kwargs)
        tuner.best_config, repeat = known
        return repeat(grid, args, kwargs, raw)

    def compile(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compiles the config that a launch would run. It neither tunes nor counts as a miss."""
        call = self._describe(args, kwargs)
        entry = call.entry() if call.has_a_choice else None
        config = self._tuner.best_config = call.allowed[key_of(entry.config)] if entry else call.first
        return autotuner.launch_config(self._tuner.fn, config, grid, args, kwargs, warmup=True)

    def winner(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Bucket] | None:
        """For torch.compile: the config to put in a graph, and the bucket that its entry covers."""
        call = self._describe(args, kwargs)
        if not call.has_a_choice:
            return None
        if (entry := call.entry()) is None:
            event_log.record(call.name, "left", "it has no entry, and is inside torch.compile")
            with contextlib.suppress(NotApplicable):
                call.run()  # This reports the miss, and launches nothing.
            return None
        _record_choice(call, config_key := key_of(entry.config))
        return call.allowed[config_key], entry.bucket

    def standalone(self, decorated: Any) -> Kernel | None:
        """The kernel that jobs take, if it has `inputs`. `decorated` includes any heuristics above it."""
        if self.options.inputs is None:
            return None
        from veritune.tuner.autotune.standalone import StandaloneKernel

        key = decorated, *map(id, self._tuner.configs)
        return self._standalone.get(key) or self._standalone.put(
            key, StandaloneKernel(decorated, self.options)
        )

    def clear(self) -> None:
        published, self._plans, self._launches, self._published = self._published, {}, {}, {}
        for key, config in list(published.items()):
            if self._tuner.cache.get(key) is config:
                self._tuner.cache.pop(key, None)

    def renewal(self, database: ServingDatabase) -> Callable[[], None]:
        """Keeps the launches that the newer database would not change."""
        configs, launches, plans = self._configs, self._launches.copy(), self._plans.copy()
        planner_for = functools.cache(lambda _readings: Planner({}, (), database))  # One for each kernel.
        for key, old in plans.items():
            new = old and planner_for(old.query.readings).again(old.query, old.situation)
            if not (old and new and new.runs_as(old)):
                launches.pop(key, None)

        def swap() -> None:
            if self._configs is configs:
                self._plans, self._launches = plans, launches

        return swap

    def after_fork(self) -> None:
        self.clear()  # The cached launches would count their misses in the parent's counters.

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AutotunedCall:
        return AutotunedCall(self._tuner, self.options, self.kernels, args, kwargs, settings.buckets())

    def _first_launch(self, key: Hashable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Chooses a config for a new key, launches it, and caches how to launch it again."""
        tuner = self._tuner
        if tuner.configs is not self._configs or len(self._launches) >= _MOST_KEYS:
            self._configs = tuner.configs
            self.clear()
        triton_key, block = autotuner.cache_key(tuner, args, kwargs), current_block()
        call, directions = self._prepare(block, triton_key, grid, args, kwargs)
        why_left, watch, dead, may_overwrite = directions.left_to_triton, directions.watch, None, False
        if call and call.has_a_choice and not (watch or why_left) and (dead := DeadInputs.stored_for(call)):
            watch = dead.watch(args, kwargs)
            may_overwrite = watch is not None and watch.is_proven
            call = call.assuming_dead(dead.names) if may_overwrite else call
        is_counted = event_log.is_enabled() or (block is not None and block.counts_launches)
        usage = usage_of(self._name, call) if is_counted else None
        timing = usage.timing if usage else contextlib.nullcontext

        # A refresh during the launch replaces these dicts, and so discards a choice that may be out of date.
        known, plans, published = self._launches, self._plans, self._published
        if call is not None and call.has_a_choice and not why_left and key is not None:
            plans |= {key: call.plan()} if dead is None else dict.fromkeys([key, (key, may_overwrite)])
        if call is None or why_left:
            event_log.record(self._name, "left", why_left or "", identity_of(call))
            with contextlib.suppress(TypeError):  # An argument in the key may be unhashable.
                self._left_to_triton |= set() if triton_key in tuner.cache else {triton_key}
            with timing():
                compiled = self._launch_by_triton(grid, args, kwargs, ())
            config = tuner.best_config
        else:
            failed = self._failed_configs and not may_overwrite and self._failed_configs.get(call.identity)
            config, compiled, is_lasting = _launch_best(call, grid, failed or frozenset(), timing)
            key = key if is_lasting else None
            tuner.best_config = config
        if usage is not None:
            usage.note_launch(call, config, getattr(compiled, "name", tuner.base_fn.__name__))
        next_look = math.inf if block is None or call is None else block.next_look(call)
        if key is not None and next_look:
            repeat: Repeat = self._launch_by_triton
            if call is not None and not why_left:
                repeat = repeater(tuner.fn, config, args, kwargs, compiled)
                if call.has_a_choice and (plan := call.missed_plan()) is not None:
                    repeat = self._counting_misses(key, plan, repeat)
                if call.has_a_choice and (is_unchanged := call.kernel.readings.watcher()) is not None:
                    repeat = self._watching(key, is_unchanged, repeat)
                with contextlib.suppress(TypeError):
                    if not may_overwrite:
                        tuner.cache[triton_key] = published[triton_key] = config
            known[key] = config, repeat if usage is None else self._counting(key, usage, next_look, repeat)
            if dead is not None:
                known[key, may_overwrite], known[key] = known[key], (config, self._by_liveness(key, dead))
        if watch is not None:  # Last, because all of the above looks at the tensors.
            gc.collect()  # A cycle that a job or a compile has left would keep them alive.
            watch.start(is_overwritten=may_overwrite)
        return compiled

    def _prepare(
        self,
        block: Block | None,
        triton_key: Hashable,
        grid: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[AutotunedCall | None, Directions]:
        """Describes a call, lets the block tune or check it, and says how to launch it."""
        can_fall_back = self._triton_run is not None
        try:
            call = self._describe(args, kwargs)
            if can_fall_back and (call.has_a_choice or event_log.mode() == "check"):
                _ = call.identity  # This raises if the kernel or an argument cannot be described.
        except Exception as error:
            if can_fall_back:  # If the mistake is the caller's, Triton raises it again.
                return None, Directions(left_to_triton=f"{type(error).__name__}: {error}")
            raise
        cached = self._tuner.cache.get(triton_key) if can_fall_back and call.has_a_choice else None
        is_ours = (
            cached is None or cached is self._published.get(triton_key) or triton_key in self._left_to_triton
        )
        if not is_ours and event_log.mode() != "check":
            return call, Directions(
                left_to_triton="its library has put a config for this key in Triton's cache"
            )
        if block is None:
            return call, Directions()
        directions = block.prepare(call, grid, can_fall_back=can_fall_back)
        if directions.avoid:
            self._failed_configs[call.identity] = directions.avoid
        return call, directions

    def _by_liveness(self, key: Hashable, dead: DeadInputs) -> Repeat:
        """Chooses between a key's two winners at each launch, by what its caller does with the inputs."""

        def watched(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
            watch = dead.watch(args, kwargs)
            may_overwrite = watch is not None and watch.is_proven
            if (known := self._launches.get((key, may_overwrite))) is None:
                return self._first_launch(key, grid, args, kwargs)
            self._tuner.best_config, repeat = known
            compiled = repeat(grid, args, kwargs, raw)
            if watch is not None:
                watch.start(is_overwritten=may_overwrite)
            return compiled

        return watched

    def _counting(self, key: Hashable, usage: Usage, next_look: float, repeat: Repeat) -> Repeat:
        """Wraps `repeat` to count each launch, and to ask the block again after `next_look` of them."""
        counts = usage.tally.counts

        def counted(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
            if counts[0] >= next_look:
                return self._first_launch(key, grid, args, kwargs)
            counts[0] += 1
            return repeat(grid, args, kwargs, raw)

        return counted

    def _counting_misses(self, key: Hashable, plan: LaunchPlan, repeat: Repeat) -> Repeat:
        """Wraps `repeat` to count each launch as a miss, and to look again if VERITUNE_ON_MISS changes."""

        def missed(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
            if plan.policy != on_miss_as_set():
                return self._first_launch(key, grid, args, kwargs)
            plan.counter.count += 1
            return repeat(grid, args, kwargs, raw)

        return missed

    def _watching(self, key: Hashable, is_unchanged: Callable[[], bool], repeat: Repeat) -> Repeat:
        """Wraps `repeat` to look again when one of the kernel's conditions has changed."""

        def watched(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
            return (
                repeat(grid, args, kwargs, raw)
                if is_unchanged()
                else self._first_launch(key, grid, args, kwargs)
            )

        return watched

    def _launch_by_triton(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> Any:
        """Hands a launch to Triton's own tuner."""
        assert self._triton_run is not None
        try:
            return self._triton_run(self._tuner, *args, grid=grid, warmup=False, **kwargs)
        finally:
            self._tuner.nargs = None  # Triton leaves the arguments there if it raises.


@functools.cache  # A copy of an autotuner has an adapter of its own, and must not warn again.
def _warn_of_unknown_keys(kernel: str, keys: tuple[str, ...], *arguments: str) -> None:
    for key in keys:
        if key not in arguments:
            hint = suggestion(str(key), arguments) or f" Its arguments are {listing(arguments)}."
            message = '%s has "%s" in its key, but no such argument, so one winner serves all its values.%s'
            log.warning(message, kernel, key, hint)


def _launch_best(
    call: AutotunedCall,
    grid: Any,
    failed_configs: frozenset[str],
    timing: Callable[[], AbstractContextManager[None]],
) -> tuple[Any, Any, bool]:
    """Launches the winner, or else the first config that works.

    Returns that config, what its launch returned, and whether later launches should run it too. They should
    not if a signal killed the compile of a better one.
    """
    launched: list[tuple[Any, Any]] = []
    errors: list[Exception] = []

    def launch(config: Any) -> tuple[Any, Any]:
        with timing():
            return config, autotuner.launch_config(call.tuner.fn, config, grid, call.args, call.kwargs)

    def attempt(_fn: Any, config: Config, _arguments: object) -> None:
        """Raises NotApplicable to make the kernel go on to its next config."""
        if (config_key := key_of(config)) in failed_configs:
            raise NotApplicable("it failed while it was tuned")
        # A miss is recorded before its launch, because an unchecked config may crash the process.
        if event_log.is_enabled() and call.entry() is None:
            _record_choice(call, config_key)
        try:
            with _undone_on_failure([call.args, call.kwargs]):
                launched.append(launch(call.allowed[config_key]))
        except autotuner.CANNOT_RUN as error:
            errors.append(error)
            raise NotApplicable(type(error).__name__) from error
        _record_choice(call, config_key)

    if not call.has_a_choice:
        event_log.record(call.name, "single", "", identity_of(call))
        return *launch(call.first), True
    try:
        with contextlib.suppress(NotApplicable):
            call.run(Launch(attempt))
            return *launched[0], not any(map(compilers.was_killed, errors))
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # An error refers to the frames that hold it. That cycle would keep the tensors.
    log.warning("Every config of %s has failed a check on this call. Running the first.", call.name)
    return *launch(call.first), True


def _record_choice(call: AutotunedCall, config_key: str) -> None:
    """Tells `veritune run` whether the config that ran came from an entry."""
    if event_log.is_enabled():
        is_served = (entry := call.entry()) is not None and key_of(entry.config) == config_key
        winner = stored_config(call.allowed[config_key]) if is_served else None
        facts = {"shape": dict(call.shape)} | ({"winner": winner} if is_served else {})
        event_log.record(
            call.name, "served" if is_served else "missed", call.shape_in_words, call.identity, **facts
        )


@contextlib.contextmanager
def _undone_on_failure(arguments: object) -> Iterator[None]:
    """Restores the tensors if a config fails in the interpreter, which runs the lines before the bad one."""
    tensors = tensors_in(arguments) if settings.interpreting() else []
    saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    try:
        yield
    except autotuner.CANNOT_RUN:
        for storage, contents in saved:
            storage.copy_(contents)
        raise


def _layout(tensor: torch.Tensor) -> str:
    """A tensor's layout as a scope has it, which is the same for similar views of different sizes."""
    key = tensor.shape, tensor.stride()
    if (words := _layouts.get(key)) is None:
        words = _layouts.put(key, " ".join(w for w in Layout.of(tensor).words() if w != "unaligned"))
    return words
