"""What a job says to its caller: its progress, the way to reproduce a rejection, and notes on the outcome."""

import json
import logging
import math
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from veritune.storage.records import Entry
from veritune.storage.values import LITERALS, Config, words
from veritune.storage.wording import duration, suggestion
from veritune.tuner import compilers
from veritune.tuner.declare.space import Space
from veritune.tuner.jobs.options import TIMEOUT_S, Options
from veritune.tuner.jobs.own_jobs import as_kernel
from veritune.tuner.jobs.results import REPRODUCE, Progress, quoted
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import references
from veritune.tuner.search.evaluator import Trial

log = logging.getLogger("veritune")

_TYPICAL_TRIALS = 120  # A search that stops by itself takes about so many.
_MOST_COUNTED = 20_000  # A larger space is not walked to count its configs.


class ProgressReporter:
    """Calls the job's `progress` function, with estimates of what is left."""

    def __init__(self, options: Options, workloads: int) -> None:
        self._options, self._workloads, self._began = options, workloads, time.monotonic()

    def begin(self, workload: Workload, number: int, done: int, total: int | None = None) -> None:
        """Starts on a workload. Earlier runs have `done` some of its trials, out of `total` if known."""
        if self._options.progress is None:
            return
        space = workload.chosen
        size = space.bound if space.bound > _MOST_COUNTED else sum(1 for _ in space)
        self._size = total or size + (workload.default not in space)
        self._is_exact = bool(total or self._options.trials or self._options.exhaustive)
        self._workload, self._number = workload, number
        self._workload_began, self._done_before = time.monotonic(), done

    def tell(self, stage: str, trials: Sequence[Trial], best: Trial | None) -> None:
        if self._options.progress is None:
            return
        done, workload = len(trials), self._workload
        typical = max(_TYPICAL_TRIALS, done * 5 // 4)
        planned = self._options.trials or (self._size if self._is_exact else typical)
        expected = done if stage == "finalists" else max(done, min(planned, self._size))
        where = workload.kernel.name, workload.shape, self._number, self._workloads, stage
        rejected, left_s = sum(trial.is_rejected for trial in trials), self._seconds_left(done, expected)
        self._options.progress(Progress(*where, done, expected, rejected, best, left_s))

    def _seconds_left(self, done: int, expected: int) -> float | None:
        """Configs compile side by side, so the pace shows only once a pool's worth of them have ended."""
        now, processes, new = time.monotonic(), self._workload.processes, done - self._done_before
        spent, on_this = now - self._began, now - self._workload_began
        if new >= (processes.pool.size if processes.compiles else 1) or (new and done == expected):
            for_this = on_this / new * (expected - done)
            for_each = (spent + for_this) / self._number
        elif self._number > 1:
            for_each = (spent - on_this) / (self._number - 1)
            for_this = max(for_each - on_this, 0.0)
        else:
            return None
        left = for_this + for_each * (self._workloads - self._number)
        return max(0.0, min(left, (self._options.seconds or math.inf) - spent))


def common_fields(workload: Workload, trials: Iterable[Trial]) -> dict[str, Any]:
    """The fields that a `Result` and a `Report` both have."""
    return {
        "kernel": workload.kernel.name,
        "shape": workload.shape,
        "dtype": workload.scope.dtype,
        "device": workload.processes.device.name,
        "trials": [with_command(trial, workload) for trial in trials],
        "log": str(workload.processes.server.log),
    }


def with_command(trial: Trial, workload: Workload) -> Trial:
    """Ends a rejection with the command that reproduces it, which is not stored: its paths are local."""
    trial = replace(trial, config=workload.in_order(trial.config))
    if not trial.is_rejected:
        return trial
    # An autotuned function's real launch exists only inside its program, so no command could name it.
    is_a_launch = workload.declaration.is_autotuned and workload.spec.sizes is None
    command = "" if is_a_launch else REPRODUCE + _command(workload, trial.config)
    return replace(trial, reason=f"{str(trial.reason).rstrip('.')}.{command}")


def _command(workload: Workload, config: Config) -> str:
    """It gives the tuned sizes, not those that failed, so that the check makes the same calls in turn."""
    spec, name, device = workload.spec, workload.kernel.name, workload.processes.device_name
    if spec.sizes is None:
        return f"vt.check({name}, [the_same_arguments], {dict(config)!r}, seed={spec.seed})"
    if (address := _address(workload.kernel)) is None:
        keywords = f"dtype={spec.dtype!r}, device={device!r}, seed={spec.seed}"
        return f"vt.check({name}, [{spec.sizes!r}], {dict(config)!r}, {keywords})"
    sizes = [f"{size}={_typed(value)}" for size, value in spec.sizes.items()]
    command = ["veritune", "check", address, *sizes, "--dtype", spec.dtype, "--device", device]
    command += ["--seed", str(spec.seed)] if spec.seed else []
    command += ["--timeout", f"{spec.timeout:g}"] if spec.timeout != TIMEOUT_S else []
    rule = f"VERITUNE_BUCKETS={shlex.quote(workload.options.buckets)} " if workload.options.buckets else ""
    return rule + shlex.join([*command, "--config", json.dumps(dict(config))])


def _typed(value: object) -> object:
    """A string is quoted, unless a command line would read it as a string anyway."""
    is_plain = not isinstance(value, str) or (value.isidentifier() and value.lower() not in LITERALS)
    return value if is_plain else f'"{value}"'


def _address(kernel: Kernel) -> str | None:
    """What the command line calls a kernel. None for a closure, or for a kernel in a notebook."""
    module = sys.modules.get(getattr(kernel.declaration.function, "__module__", ""))
    file = getattr(module, "__file__", None)
    name = (
        next((n for n, value in vars(module).items() if as_kernel(value) is kernel), None) if file else None
    )
    if module is None or name is None:
        return None
    if module.__name__.startswith("veritune.kernels."):
        return name
    is_in_package = "." in module.__name__ and hasattr(sys.modules.get(module.__package__ or ""), "__file__")
    return f"{module.__name__ if is_in_package else file}:{name}"


def none_passed(workload: Workload, trials: Sequence[Trial]) -> str:
    """Quotes the first rejection, because a caller of `tune` may see nothing but this note."""
    if not (rejected := [trial for trial in trials if trial.is_rejected]):
        return "No config passed."
    note = f"No config passed. {quoted(replace(rejected[0], config=workload.in_order(rejected[0].config)))}"
    if len(rejected) > 1 and are_all_wrong(trials) and workload.declaration.reference is not None:
        note += " Every one is wrong, so the fault may be in the reference, or it may need a `compare`."
    return note


def are_all_wrong(trials: Iterable[Trial]) -> bool:
    """Whether some configs gave a result, and none a right one."""
    statuses = {trial.status for trial in trials}
    return "wrong" in statuses and "ok" not in statuses


def hints(workload: Workload, trials: Sequence[Trial], earlier: int) -> Iterator[str]:
    """What to try when there is no winner. `earlier` of the trials were stored by another run."""
    if earlier:
        yield f"An earlier run gave {earlier} of these trials. Pass --retune (retune=True) to run them again."
    if interpreter := compilers.active_interpreter():
        yield from interpreter.hints(workload.scope.dtype, [str(trial.reason) for trial in trials])


def unsteady_times(trials: Sequence[Trial], entry: Entry) -> Iterator[str]:
    """Says why a config that was far faster in the search has lost."""
    times = {words(trial.config): trial.time_us for trial in trials if trial.status == "ok" and trial.time_us}
    fastest = min(times, key=times.__getitem__, default=None)
    if fastest is not None and 3 * times[fastest] <= (entry.time_us or 0):
        yield (
            f"{fastest} took {duration(times[fastest])} in the search, and much longer when it was timed "
            "again. If the machine was busy, pass --retune (retune=True) when it is quiet."
        )


def warn_of_misspelt_keys(kernel: Kernel, spaces: Iterable[Space]) -> None:
    """A launch on a GPU refuses a parameter that it does not know, but an interpreter drops it silently.

    Only keys that are close to a name in the code are reported. Others may be read in ways unseen.
    """
    if not kernel.code.builds_binaries:
        return
    codes = [code for function in kernel.code.functions for code in references.codes(function.__code__)]
    parameters = {name for code in codes for name in code.co_varnames[: code.co_argcount]}
    parameters = parameters.union(*(compiler.launch_options for compiler in kernel.code.compilers))
    names = {name for c in codes for name in (*c.co_names, *c.co_varnames, *_strings(c.co_consts))}
    for key in dict.fromkeys(key for space in spaces for grid in space.grids for key in grid):
        if key not in parameters | names and (hint := suggestion(key, parameters)):
            log.warning('%s\'s space has "%s", which its code never names.%s', kernel.name, key, hint)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant
