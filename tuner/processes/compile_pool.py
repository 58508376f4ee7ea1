"""The compile pool: a child for each core, none of which touches the GPU.

The runner first traces a config, which runs its Python with the launches left out, to find the binaries that
it needs. The pool builds each distinct binary once, into the compiler's cache, where the launch finds it.
"""

import contextlib
import functools
import logging
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from veritune.storage.values import Config
from veritune.tuner import compilers
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import DispatchMode
from veritune.tuner.compilers.protocol import Compiler, Trace, TraceEnded
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.processes import pickling
from veritune.tuner.processes.child import Child, Request, Surroundings, Watcher
from veritune.tuner.processes.forkserver import ForkServer

log = logging.getLogger("veritune")

_NICENESS = 10  # The runner feeds the GPU, and must never wait for a core.

# The seconds that a compile took, or why it failed.
Compile = Future[float | Failure]


@dataclass(frozen=True)
class PackedBinary:
    """A `Binary` on its way from the runner, through the job's process, to the pool."""

    compiler: str
    key: str
    function: bytes = field(repr=False)
    recipe: bytes = field(repr=False)


class CompilePool:
    """Builds binaries in up to `size` children at once."""

    def __init__(self, server: ForkServer, surroundings: Surroundings, size: int) -> None:
        self.size = size
        # A compile that is killed leaves its temporary files behind, so they go where they can be removed.
        self._scratch = tempfile.TemporaryDirectory(prefix="veritune-pool-", ignore_cleanup_errors=True)
        builder = functools.partial(_Builder, self._scratch.name)
        self._new_child = functools.partial(Child, server, surroundings, builder, _NICENESS)
        self._threads = ThreadPoolExecutor(size, "veritune-compile")
        self._idle: queue.SimpleQueue[Child[_Builder]] = queue.SimpleQueue()
        self._busy: set[Child[_Builder]] = set()
        self._lock = threading.Lock()
        self._is_paused = self._has_warned = False
        self._compiles: dict[str, tuple[Compile, list[Budget]]] = {}

    def start(self) -> None:
        """Forks the children ahead of the first compile."""
        for _ in range(self.size - self._idle.qsize() - len(self._busy)):
            self._idle.put(self._new_child())

    def prepare(self, used: Sequence[Compiler]) -> None:
        """Has the idle children import these languages, while the runner does too."""
        for _ in range(self._idle.qsize()):
            child = self._idle.get()
            for compiler in used:
                child.post(Request(_Builder.prepare, compiler.name))
            self._idle.put(child)

    def submit(self, binary: PackedBinary, timeout: float, budget: Budget) -> Compile:
        """Configs that need the same binary share a compile, which lasts while any one's budget does."""
        with self._lock:
            if binary.key not in self._compiles:
                budgets: list[Budget] = []
                future = self._threads.submit(self._build, binary, timeout, budgets)
                self._compiles[binary.key] = future, budgets
            future, budgets = self._compiles[binary.key]
            budgets.append(budget)
            return future

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds every compile still, for a timing in which the host takes part."""
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)

    def forget(self) -> None:
        """Drops the outcomes of earlier compiles, so that a new job tries those that failed again."""
        with self._lock:
            self._compiles.clear()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().kill()
        self._scratch.cleanup()

    def _pause(self, paused: bool) -> None:
        with self._lock:
            self._is_paused = paused
            for child in self._busy:
                child.pause(paused)

    def _build(self, binary: PackedBinary, timeout: float, budgets: list[Budget]) -> float | Failure:
        def is_cancelled() -> bool:
            with self._lock:
                if is_unwanted := all(budget.is_spent for budget in budgets):
                    self._compiles.pop(binary.key, None)
                return is_unwanted

        if is_cancelled():
            raise Cancelled
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._new_child()
        built = self._ask(child, binary, timeout, is_cancelled)
        if isinstance(built, Failure) and built.cause is Cause.CRASHED:
            # It may have been an earlier compile that damaged the process.
            built = self._ask(self._new_child(), binary, timeout, is_cancelled)
        if not isinstance(built, Failure):
            return built
        if built.cause is Cause.UNCHECKED:
            self._tell_of_fallback(built)
            return 0.0
        cause = {"failed": Cause.COMPILE_ERROR, "timeout": Cause.COMPILE_TIMEOUT}.get(
            built.status, built.cause
        )
        # The child that a compile has ended is the pool's own concern. The runner goes on.
        reason = f"its compile failed: {built.reason}"
        return replace(built, cause=cause, reason=reason, is_certain=True, ends_child=False)

    def _tell_of_fallback(self, failure: Failure) -> None:
        """The launch will compile the binary, which makes a search several times slower. It is said once."""
        with self._lock:
            level, self._has_warned = logging.INFO if self._has_warned else logging.WARNING, True
        why = failure.raised or failure.reason
        log.log(level, "Some configs cannot be compiled in parallel, so tuning is slower: %s", why)

    def _ask(
        self, child: Child["_Builder"], binary: PackedBinary, timeout: float, is_cancelled: Callable[[], bool]
    ) -> float | Failure:
        with self._lock:
            self._busy.add(child)
            if self._is_paused:
                child.pause(True)
        try:
            return child.ask(Request(_Builder.build, binary), timeout=timeout, is_cancelled=is_cancelled)
        finally:
            with self._lock:
                self._busy.discard(child)
                if child.is_alive:
                    if child.is_paused:
                        child.pause(False)
                    self._idle.put(child)
            if not child.is_alive and child.pid is not None:
                child.join()
                compilers.KNOWN[binary.compiler].clean_up(binary.key, child.pid)


class _Builder:
    """The target of a child in the pool."""

    def __init__(self, scratch: str, watcher: Watcher) -> None:
        self._watcher, self._unpack_function = watcher, functools.lru_cache(maxsize=64)(pickling.unpack)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch

    def prepare(self, compiler: str) -> None:
        compilers.KNOWN[compiler].prepare_child()

    def build(self, binary: PackedBinary) -> float:
        """Returns the seconds that the compile took."""
        self.prepare(binary.compiler)
        function, recipe = self._unpack_function(binary.function), pickling.unpack(binary.recipe)
        compiler, began = compilers.KNOWN[binary.compiler], time.perf_counter()
        with compiler.without_gpu(recipe), self._watcher(compiler.extra_compile_s):
            key = compiler.build(function, recipe)
        if key != binary.key:
            raise LookupError("It was cached under another key than the launch will look for.")
        return time.perf_counter() - began


def missing_binaries(
    case: Case, config: Config, used: Iterable[Compiler], gradients: Sequence[str] = ()
) -> list[PackedBinary]:
    """Traces a config in the runner. A binary that this does not find is compiled by the run itself."""
    trace = Trace()
    with contextlib.ExitStack() as tracing:
        for compiler in used:
            tracing.enter_context(compiler.trace(trace))
        try:
            with _WithoutResults(trace):
                case.rehearse(config, gradients)
        except (Exception, TraceEnded) as error:
            log.debug("The trace ended early: %r", error)  # If the error is real, the run will meet it too.
    case.synchronise()
    try:
        return [
            PackedBinary(each.compiler.name, each.key, _pack_function(each.function), _pack(each.recipe))
            for each in {each.key: each for each in trace.missing}.values()
        ]
    except Exception as error:
        log.debug("A JIT function cannot be sent to the compile pool: %r", error)
        return []


# By value, so that the pool's children need not each import the package that a function is from.
_pack = functools.partial(pickling.pack, jit_by_value=True)
_pack_function = functools.lru_cache(maxsize=64)(_pack)


class _WithoutResults(DispatchMode):
    """Makes it harmless that nothing is launched: unfilled indices are 0, and no value is ever waited for."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._trace.launches and torch.Tag.data_dependent_output in func.tags:
            raise TraceEnded
        made = func(*args, **(kwargs or {}))
        if "empty" in func.overloadpacket.__name__ and not made.is_floating_point():
            made.zero_()
        return made
