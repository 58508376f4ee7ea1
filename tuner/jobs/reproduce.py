"""Trials as a user is given them: each rejection with the command that shows it again."""

import json
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from veritune.storage import settings
from veritune.storage.values import LITERALS, Config
from veritune.tuner.jobs.options import TIMEOUT_S
from veritune.tuner.jobs.results import REPRODUCE
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.search.evaluator import Trial


def reported(workload: Workload, trials: Iterable[Trial]) -> dict[str, Any]:
    """The fields that a `Result` and a `Report` both have."""
    rig = workload.station.rig
    return {
        "kernel": workload.kernel.name,
        "shape": workload.shape,
        "dtype": workload.scope.dtype,
        "device": rig.device.name,
        "trials": [with_command(trial, workload) for trial in trials],
        "log": str(rig.spawner.log),
    }


def with_command(trial: Trial, workload: Workload) -> Trial:
    """The command is not stored: its paths are this machine's."""
    trial = replace(trial, config=workload.in_order(trial.config))
    if trial.status in ("ok", "skipped"):
        return trial
    return replace(
        trial, reason=f"{str(trial.reason).rstrip('.')}.{REPRODUCE}{_command(workload, trial.config)}"
    )


def _command(workload: Workload, config: Config) -> str:
    problem, rig = workload.station.problem, workload.station.rig
    seed = problem.seed
    if problem.sizes is None:
        return f"vt.check({workload.kernel.name}, [the_same_arguments], {dict(config)!r}, seed={seed})"
    # The tuned sizes, not those that failed: the check walks the same bucket, after the same calls.
    sizes = problem.sizes
    if (address := _address(workload.kernel)) is None:
        options = f"dtype={problem.dtype!r}, device={rig.device_name!r}, seed={seed}"
        return f"vt.check({workload.kernel.name}, [{sizes!r}], {dict(config)!r}, {options})"
    options = f"--dtype {problem.dtype} --device {rig.device_name}" + (f" --seed {seed}" if seed else "")
    options += f" --timeout {workload.station.timeout:g}" if workload.station.timeout != TIMEOUT_S else ""
    words = [address, *(f"{name}={_typed(value)}" for name, value in sizes.items()), *options.split()]
    rule = f"VERITUNE_BUCKETS={shlex.quote(text)} " if (text := settings.buckets()) else ""
    return rule + shlex.join(["veritune", "check", *words, "--config", json.dumps(dict(config))])


def _typed(value: object) -> object:
    """A string is quoted unless a command line would read it as one anyway."""
    is_plain = not isinstance(value, str) or (value.isidentifier() and value.lower() not in LITERALS)
    return value if is_plain else f'"{value}"'


def _address(kernel: Kernel) -> str | None:
    """What the command line calls a kernel; None for a closure or a notebook's."""
    function = kernel.declaration.function
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    name = next((name for name, value in vars(module).items() if value is kernel), None) if file else None
    if module is None or name is None:
        return None
    if module.__name__.startswith("veritune.kernels."):
        return name
    is_in_package = "." in module.__name__ and hasattr(sys.modules.get(module.__package__ or ""), "__file__")
    return f"{module.__name__ if is_in_package else file}:{name}"
