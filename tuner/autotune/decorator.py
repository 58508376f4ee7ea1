"""`autotune`: Triton's decorator, served from the database and tuned with checks."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.resources.abc import Traversable
from typing import Any

from veritune.storage.wording import listing, suggestion
from veritune.tuner.autotune import triton_autotuner
from veritune.tuner.autotune.adapter import Adapter
from veritune.tuner.autotune.declaring import Extras
from veritune.tuner.declare.buckets import Buckets
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import DeclarationError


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
    """In place of `triton.autotune`, whose arguments come first. docs/autotune.md has the details.

    A launch runs the stored winner, else the first config that works. It tunes only inside `tuning`.
    `warmup`, `rep`, `use_cuda_graph`, `do_bench` and `cache_results` have no effect.

    Args:
        reference: Takes any of the kernel's arguments by name, and writes or returns the right outputs.
        buckets: Which other values of the key a winner covers: one rule, or rules by name.
        inputs: Makes a launch from the key, as `vt.Call(..., grid=grid)`, for checks across a bucket.
        scratch: Arguments that are workspace, and are not compared.
        compare: `(got, expected, args)`, raising AssertionError, in place of the built-in comparison.
        precision: "tf32" loosens the built-in comparison. So does a `tl.dot` in the kernel.
        name: The name in the database.
        version: A value to change when code that the fingerprint cannot see changes.
        bundled: An exported database that ships with the kernel, and serves beneath the user's own.
    """
    workspace = (scratch,) if isinstance(scratch, str) else tuple(scratch or ())
    extras = Extras(reference, buckets, inputs, workspace, compare, precision, name, version, bundled)

    def decorate(fn: Any) -> Any:
        if why := triton_autotuner.obstacle(fn):
            raise DeclarationError(f"vt.autotune cannot be used here: {why}. Put it above @triton.jit.")
        _check(name or triton_autotuner.below(fn)[0].fn.__name__, fn.arg_names, configs, key, extras)
        return triton_autotuner.Autotuned(
            functools.partial(Adapter, extras=extras),
            fn,
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
        )

    return decorate


def _check(kernel: str, arguments: list[str], configs: Any, key: Sequence[str], extras: Extras) -> None:
    for config in configs or ():
        if not hasattr(config, "all_kwargs"):
            raise DeclarationError(f"{kernel}'s configs hold {config!r}. Each must be a triton.Config.")
    for argument in ("reference", "inputs", "compare"):
        if not ((value := getattr(extras, argument)) is None or callable(value)):
            raise DeclarationError(f"{kernel}'s {argument} must be a function, not {value!r}.")
    if extras.precision not in (None, "tf32"):
        raise DeclarationError(f'{kernel}\'s precision is {extras.precision!r}. Use "tf32", or leave it out.')
    for name in extras.scratch:
        if name not in arguments:
            raise DeclarationError(
                f'{kernel}\'s scratch names "{name}", which is not among {listing(arguments)}.'
                f"{suggestion(name, arguments)}"
            )
    Buckets.parse(extras.buckets, kernel).check_names(key, kernel)
