"""Compiling stored winners before the first request. It starts no process, and imports no search."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry
from veritune.storage.values import Shape, dtype_name, key_of
from veritune.tuner import compilers
from veritune.tuner.checking.inputs import shapes_towards
from veritune.tuner.compilers.protocol import Binary
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs, as_kernel
from veritune.tuner.jobs.rebuild import as_described
from veritune.tuner.lookup import assumptions, serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.kernel import Kernel, expect_kernel
from veritune.tuner.scope import devices
from veritune.tuner.scope.arguments import make_scope
from veritune.tuner.scope.devices import serving_device

log = logging.getLogger("veritune")

_MOST_SHAPES, _TRIES, _MOST_GUESSES = 256, 12, 1024
_ROUNDS = 8  # Each round compiles one more launch of every call. Any after these compile one by one.


def warmup(*kernels: Kernel | Sequence[Kernel], dtype: object = None, device: object = None) -> int:
    """Runs the stored winners of these kernels on made-up arguments, so that no later call compiles them.

    Triton builds one binary for a size of 1, one for a multiple of 16 and one for any other, so each winner
    runs on each such mix of sizes in its bucket. Returns the number of entries that ran.

    Args:
        kernels: Kernels, or lists of them.
        dtype: Only the entries for this one.
        device: "cpu", "cuda" or "cuda:N". Left out: the current GPU if there is one.
    """
    named = [each for given in kernels for each in (given if isinstance(given, list | tuple) else [given])]
    if not named:
        raise InputError("Name the kernels to warm up, as in vt.warmup(row_sum, matmul).")
    checked = [expect_kernel(as_kernel(each)) for each in named]
    on, wanted = serving_device(device), None if dtype is None else dtype_name(dtype)
    is_gpu, count = on.type == "cuda", 0
    with torch.random.fork_rng([on] * is_gpu), torch.cuda.device(on) if is_gpu else contextlib.nullcontext():
        for kernel in checked:
            entries = [entry for entry in _winners(kernel, on) if wanted in (None, entry.dtype)]
            warmed = _warm(kernel, entries, on)
            if warmed < len(entries):
                message = "%d of %s's entries stay cold: it has no `inputs` that make calls of their shapes."
                log.warning(message, len(entries) - warmed, kernel.name)
            count += warmed
    return count


class _Stopped(BaseException):
    """Ends a call at a binary that it lacks. It is not an Exception, which a kernel might catch."""


class _CompileBatch:
    """Compiles the binaries of many calls side by side, in threads of the process that will launch them.

    A call is stopped at the first binary that it lacks, and made again later. If only that launch were left
    out, as in a job, the rest of the call would read garbage, which a serving process cannot risk.
    """

    def __init__(self, on: torch.device) -> None:
        self._gpu = on.index if on.type == "cuda" else -1
        self._wanted: dict[str, Binary] = {}
        self._tried: set[str] = set()

    def completes(self, call: Callable[[], object]) -> bool:
        """Makes a call. Returns False if it was stopped, to be made again after `compile`."""
        with contextlib.ExitStack() as hooks, contextlib.suppress(_Stopped):
            for compiler in compilers.KNOWN.values():
                hooks.enter_context(compiler.before_compiles(self._put_off))
            call()
            return True
        return False

    def compile(self) -> None:
        """A binary that fails here is left to its call, which then raises the error."""
        wanted, self._wanted = self._wanted, {}
        self._tried |= wanted.keys()
        # A new thread begins on GPU 0, and a kernel may ask which GPU it is compiled for. -1 sets none.
        pool = ThreadPoolExecutor(
            devices.usable_cores(), "veritune-compile", torch.cuda.set_device, (self._gpu,)
        )
        try:
            for built in [pool.submit(b.compiler.build, b.function, b.recipe) for b in wanted.values()]:
                built.exception()
        finally:
            pool.shutdown(cancel_futures=True)

    def _put_off(self, binary: Binary) -> None:
        if binary.key not in self._tried:
            self._wanted[binary.key] = binary
            raise _Stopped


def _winners(kernel: Kernel, on: torch.device) -> list[Entry]:
    found = kernel.readings.of_process()
    here = make_scope(kernel.name, kernel.code, devices.describe(on), {}, found)
    free = {"dtype", "arguments"}

    def read(database: Database) -> list[Entry]:
        layers = LayeredDatabase(kernel.declaration, database)
        ours = (s for s in layers.scopes() if s.model_dump(exclude=free) == here.model_dump(exclude=free))
        return [entry for scope in ours for entry in layers.in_scope(scope, kernel.judge_id)]

    served = filter(resolve.served, serving.database().evaluate(read))
    return resolve.winners(
        e for e in served if not assumptions.changed_value(e, kernel.readings, found.implied)
    )


def _warm(kernel: Kernel, entries: list[Entry], on: torch.device) -> int:
    """Calls go through the lookup, which warms that up too. Returns the number of entries that ran."""

    def run_again(entry: Entry, sizes: Shape) -> None:  # Keeping every call's tensors would fill the GPU.
        if (call := _call(kernel, entry, sizes, on)) is not None:
            kernel(*call.args, **call.kwargs)

    batch, warmed, stopped = _CompileBatch(on), set(), []
    for entry in entries:
        for sizes, call in _served_calls(kernel, entry, on):
            warmed.add(entry.id)
            if not batch.completes(functools.partial(kernel, *call.args, **call.kwargs)):
                stopped.append(functools.partial(run_again, entry, sizes))
    for _ in range(_ROUNDS):
        batch.compile()
        stopped = [again for again in stopped if not batch.completes(again)]
    for again in stopped:
        again()
    return len(warmed)


def _served_calls(kernel: Kernel, entry: Entry, on: torch.device) -> Iterator[tuple[Shape, Call]]:
    """For each shape to warm up, the nearest sizes that `inputs` takes, and its call unless that misses."""
    if kernel.declaration.inputs is None or (names := _names_in_shape(kernel.declaration, entry)) is None:
        return
    seen: set[str] = set()
    for wanted in _shapes(entry):
        nearby = itertools.chain(shapes_towards(wanted, entry.shape), [entry.shape])
        for shape in itertools.islice(nearby, _TRIES):
            sizes = {size: shape[name] for size, name in names.items()} or shape
            if key_of(sizes) in seen:
                break
            if (call := _call(kernel, entry, sizes, on)) is not None:
                seen.add(key_of(sizes))
                if kernel.lookup(*call.args, **call.kwargs).source == "exact":
                    yield sizes, call
                break


def _names_in_shape(declaration: Declaration, entry: Entry) -> dict[str, str] | None:
    """The name in an entry's shape of each size of `inputs`. Empty if they are the same, None if unknown.

    With no `shape`, `inputs(n)` gives entries for `x_0`. So it is tried on each way of pairing the names.
    """
    taken, shape = declaration.size_parameters() or [], entry.shape
    if all(p.name in shape or (declaration.shape and p.default is not p.empty) for p in taken):
        return {}
    choices = [[p.name] if p.name in shape else [*shape, *[""] * (p.default is not p.empty)] for p in taken]
    # Where sizes are equal, the pairing with the most distinct names moves the most of them.
    pairings = sorted(itertools.islice(itertools.product(*choices), _MOST_GUESSES), key=lambda p: -len({*p}))
    for pairing in pairings:
        names = {parameter.name: name for parameter, name in zip(taken, pairing, strict=True) if name}
        with contextlib.suppress(Exception):  # A wrong guess may raise anything.
            sizes = {size: shape[name] for size, name in names.items()}
            made = declaration.make_arguments(sizes, _dtype_of(entry), torch.device("meta"))
            if declaration.shape_of(made) == shape:
                return names
    return None


def _dtype_of(entry: Entry) -> torch.dtype:
    return getattr(torch, dtype_name(entry.dtype or "float32"))  # type: ignore[no-any-return]


def _call(kernel: Kernel, entry: Entry, sizes: Shape, on: torch.device) -> Call | None:
    if isinstance(kernel, KernelWithOwnJobs):
        return kernel.call_in(entry.scope, sizes, on)
    declaration = kernel.declaration
    try:
        made = declaration.make_arguments(sizes, _dtype_of(entry), on)
        return declaration.signature.unbind(as_described(made, entry.scope.arguments))
    except (NotApplicable, torch.OutOfMemoryError):
        return None


def _shapes(entry: Entry) -> list[dict[str, Any]]:
    """Every mix of the sizes that compile differently. If those are too many, only the main ones mix."""
    tuned: Shape = entry.shape
    kinds = {
        name: _sizes(part[0], max(2 * tuned[name], part[0] + 32) if part[1] is None else part[1])
        for name, part in entry.bucket.spans.items()
    }
    every = {name: [*main, *rest] for name, (main, rest) in kinds.items()}
    is_few = math.prod(map(len, every.values())) <= _MOST_SHAPES
    mixed = itertools.product(*(every[name] if is_few else main for name, (main, _) in kinds.items()))
    moves = [dict(zip(kinds, mix, strict=True)) for mix in itertools.islice(mixed, 4 * _MOST_SHAPES)]
    moves += [{name: size} for name, sizes in every.items() for size in sizes]
    return [entry.shape | move for move in [{}, *moves]]


def _sizes(low: int, high: int) -> tuple[list[int], list[int]]:
    """The main sizes are 1, an odd one and a multiple of 16. The others are the edges and some even sizes."""

    def first(remainder: int, step: int) -> int:
        start = max(low, 2)
        return start + (remainder - start) % step

    main = [size for size in (1, first(1, 2), high // 16 * 16) if max(low, 1) <= size <= high]
    rest = [low, high, first(2, 4), first(4, 8), first(8, 16), first(16, 32)]
    return main or [low], [size for size in dict.fromkeys(rest) if low <= size <= high and size not in main]
