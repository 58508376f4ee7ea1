"""`tune`, `check` and `verify`. Each starts the fork server before its own imports, so the two overlap."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name
from veritune.tuner.declare.buckets import DeclaredRules, override_text
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import CheckFailed, Progress, Report, Result, Verification
from veritune.tuner.processes.forkserver import prestart

if TYPE_CHECKING:
    import optuna

    from veritune.storage.database import Database
    from veritune.storage.values import Config, Shape
    from veritune.tuner.lookup.kernel import Kernel


def tune(
    kernel: "Kernel",
    workloads: Iterable[Any],
    *,
    dtype: object = None,
    device: object = None,
    db: "Database | str | os.PathLike[str] | None" = None,
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    cache: str = "cold",
    retune: bool = False,
    exhaustive: bool = False,
    space: Mapping[str, Any] | None = None,
    buckets: DeclaredRules | None = None,
    sampler: "optuna.samplers.BaseSampler | None" = None,
    progress: Callable[[Progress], None] | None = None,
) -> list[Result]:
    """Finds the fastest correct config for each workload, and stores it in the database.

    Configs compile and run in child processes, with the caller's thread count, default dtype, matmul
    precision, deterministic mode and autocast. Each trial is stored as it ends, so the same call resumes an
    interrupted job. After Ctrl-C it checks and stores the best config so far, and then raises
    KeyboardInterrupt.

    Args:
        kernel: A function declared with `tunable`, or with `autotune` and its `inputs`.
        workloads: The calls to tune. Each is a dict of sizes, which may have its own "dtype", or real
            arguments as a tuple or a `Call`. Real arguments are copied, and never changed. A list, tuple or
            range in a dict gives a workload for each value: `{"rows": 64, "k": [8, 16]}` is two.
        dtype: The dtype of workloads that are given by sizes. The default is float32.
        device: "cpu", "cuda" or "cuda:N". The default is the device of the real arguments, or else a GPU if
            there is one.
        db: A `Database`, a file's path, or the URL of Redis or of `veritune serve`. The default is the
            database that calls read.
        trials: How many configs to try for each workload, counting those of earlier runs. By default the
            search stops when more trials are unlikely to help.
        seconds: A time limit for the whole job, final checks included. It is exceeded only if there would
            otherwise be no winner.
        timeout: The seconds that one compile or one run of a config may take. The default is 60, or a fifth
            of `seconds` if that is less, but at least 2. `inputs` and the reference get at least 600.
        seed: The random seed of the search and of the inputs.
        cache: "cold" flushes the GPU's L2 cache before each timed run, and "warm" does not.
        retune: Ignore the stored trials, and measure again.
        exhaustive: Try every config, and time each in full. It cannot be combined with `trials`.
        space: Try only these values of some parameters, as in `{"num_warps": [4, 8]}`. The default config and
            the stored winner are still timed, and either may win.
        buckets: A bucket rule, or a dict of rules by size, to use instead of the kernel's own. Sizes that the
            kernel declares as exact stay exact.
        sampler: An Optuna sampler to use instead of veritune's own.
        progress: A function that is called with a `Progress` after each trial.

    Returns:
        A `Result` for each workload, also for one that has no winner.
    """
    prestart()
    from veritune.tuner.jobs.given import swept
    from veritune.tuner.jobs.own_jobs import as_kernel
    from veritune.tuner.jobs.tune import run_tuning

    options = Options(
        dtype=dtype, device=device, trials=trials, seconds=seconds, timeout=timeout, seed=seed, cache=cache,
        retune=retune, exhaustive=exhaustive, space=space, buckets=override_text(buckets), sampler=sampler,
        progress=progress,
    )  # fmt: skip
    return run_tuning(as_kernel(kernel), swept(workloads), options, db)


def check(
    kernel: "Kernel",
    workloads: Iterable[Any],
    config: "Config | None" = None,
    *,
    dtype: object = None,
    device: object = None,
    trials: int | None = None,
    timeout: float | None = None,
    seed: int = 0,
    quick: bool = False,
    space: Mapping[str, Any] | None = None,
    buckets: DeclaredRules | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> list[Report]:
    """Checks that a kernel's configs are correct, as thoroughly as `tune` checks a winner.

    It is meant for test suites: it times nothing and stores nothing.

    Args:
        kernel: The kernel, as for `tune`.
        workloads: The calls to check, as for `tune`.
        config: The one config to check. By default it checks the default config and the whole space.
        dtype: The dtype of workloads that are given by sizes. The default is float32.
        device: "cpu", "cuda" or "cuda:N", as for `tune`.
        trials: Check a sample of this many configs. A space of over 100,000 configs needs it.
        timeout: The seconds that one compile or one run of a config may take. The default is 60.
        seed: The random seed of the sample and of the inputs.
        quick: Run each config only twice, and only on the workload's own shape. Otherwise it runs many times,
            and on shapes across the bucket.
        space: Check only these values of some parameters, as in `{"num_warps": [4, 8]}`.
        buckets: A bucket rule, or a dict of rules by size, to use instead of the kernel's own.
        progress: A function that is called with a `Progress` after each config.

    Returns:
        A report for each workload, with `passed`, `trials`, `rejected` and `notes`.

    Raises:
        AssertionError: A config was rejected, or a shape could not be checked. The message has the evidence.
    """
    __tracebackhide__ = True
    prestart()
    from veritune.tuner.jobs.check import run_checks
    from veritune.tuner.jobs.given import swept
    from veritune.tuner.jobs.own_jobs import as_kernel

    options = Options(
        dtype=dtype, device=device, trials=trials, timeout=timeout, seed=seed, space=space,
        buckets=override_text(buckets), progress=progress,
    )  # fmt: skip
    reports = run_checks(as_kernel(kernel), swept(workloads), options, config, quick=quick)
    if not all(report.passed for report in reports):
        raise CheckFailed(reports)
    return reports


def verify(
    kernel: "Kernel",
    *,
    check: bool = False,
    bundled: bool = False,
    revoked: bool = False,
    sizes: "Shape | None" = None,
    calls: Iterable[Any] = (),
    dtype: object = None,
    device: object = None,
    db: "Database | str | os.PathLike[str] | None" = None,
    timeout: float | None = None,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> list[Verification]:
    """Checks a kernel's stored entries on this machine, without searching again.

    Run it after editing a kernel, upgrading its compiler, or importing another tool's configs. Each entry is
    checked across its bucket. A stale or imported entry that passes is adopted, which means that calls use it
    from then on. A wrong one is revoked. Entries that have already been replaced on this machine are skipped.

    Args:
        kernel: The kernel, as for `tune`.
        check: Only report, and write nothing.
        bundled: Check the entries that ship with the kernel instead of your own. The outcome goes to `db`.
        revoked: Check the revoked configs instead, and lift the revocations of those that now pass.
        sizes: Values for sizes that the kernel needs and an entry does not have.
        calls: Real arguments, each a tuple or a `Call`, for entries whose calls `inputs` cannot make.
        dtype: The dtype of imported entries that name none. The default is float32.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        db: The database, as for `tune`.
        timeout: The seconds that one compile or one run of a config may take. The default is 60.
        seed: The random seed of the inputs.
        progress: A function that is called with a `Progress` as the checks advance.

    Returns:
        An outcome for each entry, with `status`, `passed`, `shape`, `config`, `reason`, `time_us`,
            `default_us`, the old `entry`, and the new one that was `stored`. The status is "ok" (in use, and
            still correct), "adopted", "slower" (correct, but a faster config was stored instead), "revoked",
            "failed" (it raised or timed out) or "unchecked". With `check`, "stale" replaces "adopted" and
            "slower", and "wrong" replaces "revoked". With `revoked`, a config that passes is "lifted".
    """
    if bundled and revoked:
        raise InputError(
            "Give bundled or revoked, not both. revoked alone covers the bundled configs that you revoked."
        )
    prestart()
    from veritune.tuner.jobs.lift import run_lifts
    from veritune.tuner.jobs.own_jobs import as_kernel
    from veritune.tuner.jobs.verify import prepare, run_verify

    kernel, sizes, calls = as_kernel(kernel), sizes or {}, list(calls)
    options = Options(
        dtype and dtype_name(dtype), device, timeout=timeout, seed=seed, retune=True, progress=progress
    )
    database = prepare(kernel, db, sizes, is_dry_run=check)
    if revoked:
        found = run_lifts(kernel, options, database, sizes, calls)
        return [replace(each, status="ok") if check and each.passed else each for each in found]
    return run_verify(kernel, options, database, sizes, calls, is_dry_run=check, is_bundled=bundled)
