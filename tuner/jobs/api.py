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
    """Finds the fastest right config for each workload, stores it, and returns a result for each.

    After Ctrl-C it stores the best checked config so far, and then raises KeyboardInterrupt.

    Args:
        kernel: A function declared with `tunable`, or with `autotune` and its `inputs`.
        workloads: Each a dict of sizes, or real arguments as a tuple or a `Call`. These are never changed.
            Lists in a dict sweep: {"rows": 64, "k": [8, 16]} is two workloads.
        dtype: For workloads given by sizes; float32 unless told.
        device: "cpu", "cuda" or "cuda:N". Left out: that of the real arguments, else a GPU if there is one.
        db: A database, its path or its URL. Left out: the one that lookups use.
        trials: Configs per workload, those of earlier runs included. Left out, the search stops by itself.
        seconds: A limit for the whole job, finalists included.
        timeout: Seconds that one compile or one run of a config may take; 60 unless `seconds` is short.
        seed: For the search and the inputs.
        cache: "cold" flushes the GPU's L2 cache before each timed run; "warm" does not.
        retune: Measure afresh, in place of going on from stored trials.
        exhaustive: Try every config.
        space: Try only these values of some parameters, as in {"num_warps": [4, 8]}. The default and the
            stored winner are still timed, and are kept unless they are beaten.
        buckets: One bucket rule, or rules by name, in place of the declared ones. Exact sizes stay exact.
        sampler: An Optuna sampler in place of veritune's own.
        progress: Called with a `Progress` after each trial.
    """
    prestart()
    from veritune.tuner.jobs.given import swept
    from veritune.tuner.jobs.own_jobs import as_kernel
    from veritune.tuner.jobs.tune import run_tuning

    rules = override_text(buckets)
    options = Options(
        dtype, device, trials, seconds, timeout, seed, cache, retune, exhaustive, sampler, progress, rules
    )
    return run_tuning(as_kernel(kernel), swept(workloads), replace(options, space=space), db)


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
    """Checks one config, or the default and the whole space, as a finalist is checked. For a test suite.

    It times nothing and stores nothing. Unless all passed it raises AssertionError, with the evidence.

    Args:
        config: The one config to check.
        trials: Check a sample of this many configs.
        quick: Two runs on each workload's own shape, in place of many runs and the whole bucket.

    The other arguments are those of `tune`.
    """
    __tracebackhide__ = True
    prestart()
    from veritune.tuner.jobs.check import run_checks
    from veritune.tuner.jobs.given import swept
    from veritune.tuner.jobs.own_jobs import as_kernel

    rules = override_text(buckets)
    options = Options(dtype, device, trials, timeout=timeout, seed=seed, progress=progress, buckets=rules)
    reports = run_checks(
        as_kernel(kernel), swept(workloads), replace(options, space=space), config, quick=quick
    )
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
    """Checks a kernel's stored entries on this machine, each across its bucket, and searches nothing.

    It adopts those that are stale, after a change of code or compiler, and those from other tools. It
    revokes those that are wrong. Entries that have a successor here are left out.

    Args:
        check: Write nothing, and only say what was found.
        bundled: Check the kernel's bundled entries in place of the database's. What is found goes to `db`.
        revoked: Check the revoked configs instead, and lift the revocations of those that pass.
        sizes: Values for sizes that the kernel needs and an entry lacks.
        calls: Real arguments, each a tuple or a `Call`, for entries that `inputs` cannot make a call for.
        dtype: For imported entries that name none; float32 unless told.

    The other arguments are those of `tune`.
    """
    if bundled and revoked:
        raise InputError(
            "Give bundled or revoked, not both. Your revocations of bundled configs need only revoked."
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
