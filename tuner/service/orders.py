"""From a kernel and its workloads to orders, with every check that needs no GPU."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch

from veritune.storage.errors import InputError
from veritune.storage.records import Miss
from veritune.tuner import compilers
from veritune.tuner.checking.copies import is_float
from veritune.tuner.declare.buckets import override_rule, override_text
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.declare.sizes import sizes_of
from veritune.tuner.declare.space import Space
from veritune.tuner.jobs.given import as_call, bind, sizes_and_dtype
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.rebuild import sketches_in
from veritune.tuner.jobs.rehearsal import rehearse
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope.arguments import call_spec
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.service.queue.models import ANY, Order

log = logging.getLogger("veritune")


def make_order(kernel: Kernel, workload: object, options: Options) -> Order:
    """The order for a workload, which is a dict of sizes or real arguments."""
    if isinstance(workload, Mapping):
        fields, device = _by_sizes(kernel, workload, options), ANY
    else:
        fields, device = _by_arguments(kernel, workload)
    if kernel.code.builds_binaries and compilers.active_interpreter() is None:
        device = "cuda"
    rule = override_rule(options.buckets)
    return Order.of(
        kernel=kernel.name,
        code=kernel.code.digest,
        declared=declaration_digest(kernel),
        device=device if options.device is None else str(options.device),
        trials=options.trials and int(options.trials),
        seconds=options.seconds and float(options.seconds),
        timeout=options.timeout and float(options.timeout),
        seed=int(options.seed),
        cache=options.cache,
        retune=bool(options.retune),
        exhaustive=bool(options.exhaustive),
        buckets=rule and override_text(rule),
        space=options.space,
        **fields,
    )


def order_of_miss(kernel: Kernel, miss: Miss, options: Mapping[str, Any]) -> Order:
    """The order for a miss: for the model of device that missed, and for this copy of the kernel."""
    return Order.of(
        kernel=kernel.name,
        code=kernel.code.digest,
        shape=miss.shape,
        dtype=miss.scope.dtype or "float32",
        device=miss.scope.device,
        call=miss.call,
        arguments=miss.scope.arguments,
        **options,
    )


def declaration_digest(kernel: Kernel) -> str:
    """A digest of the space, default, buckets and checks, which the kernel's fingerprint leaves out."""
    return _declaration_digest(kernel, kernel.judge)


@functools.lru_cache(maxsize=8)
def _declaration_digest(kernel: Kernel, judge: Fingerprint) -> str:
    d = kernel.declaration
    space = d.space.grids if isinstance(d.space, Space) else d.space
    roots = (space, d.where, d.default, d.buckets.named, d.buckets.rest, judge.digest)
    return Fingerprint(
        *roots, package=getattr(d.function, "__module__", None) or "", snapshot=kernel.snapshot
    ).digest


def declined(kernel: Kernel, order: Order) -> str | None:
    """Why the kernel declines an order's sizes, if it does. Sizes that make no call are an error."""
    return rehearse(kernel, order.shape, order.dtype, order.space) if order.call is None else None


def without_declined(orders: list[tuple[Order, str | None]]) -> list[Order]:
    """Drops the declined orders of a sweep, with a warning. It is an error if none is left."""
    reasons = [reason for _, reason in orders if reason]
    if len(reasons) == len(orders):
        raise InputError(reasons[0] if reasons else "There are no workloads. Give sizes, or real arguments.")
    for reason in reasons:
        log.warning("%s It is not queued.", reason)
    return [order for order, reason in orders if not reason]


def _by_sizes(kernel: Kernel, workload: Mapping[str, Any], options: Options) -> dict[str, Any]:
    given, dtype = sizes_and_dtype(kernel.declaration, workload, options.dtype)
    sizes = sizes_of(kernel.declaration)
    # The defaults are filled in, so that giving one explicitly makes the same job.
    usual = {n: v for n, v in sizes.defaults.items() if v is None or type(v) in (bool, int, float, str)}
    shape = usual | given
    in_order = {name: shape[name] for name in (*(sizes.names or ()), *shape) if name in shape}
    return {"shape": in_order, "dtype": dtype}


def _by_arguments(kernel: Kernel, workload: object) -> tuple[dict[str, Any], str]:
    """An order's fields for real arguments, and the kind of device that their tensors are on."""
    declaration = kernel.declaration
    if declaration.is_autotuned:
        raise InputError(
            f"{kernel.name} is autotuned, and a queued job cannot hold its grid. Submit sizes, or use tune."
        )
    arguments = bind(declaration, call := as_call(workload))
    way_out = "A queued job cannot hold objects or a tensor's contents. Submit sizes, or use tune."
    if (spec := call_spec(arguments)) is None:
        raise InputError(f"{kernel.name}'s arguments are too many to describe. {way_out}")
    defaults = {p.name: p.default for p in declaration.signature.parameters}
    for name, value in arguments.items() if declaration.inputs is None else ():
        kinds = {part["is"] for part in sketches_in(spec[name])}
        is_like_default = type(value) is type(defaults.get(name)) and (
            "enum" in kinds or value is defaults[name]
        )
        has_integers = any(not (is_float(t) or t.dtype is torch.bool) for t in tensors_in(value))
        if has_integers or (kinds & {"object", "enum"} and not is_like_default):
            raise InputError(
                f'{kernel.name} declares no `inputs` from which a worker could make "{name}". {way_out}'
            )
    tensors = [part for part in sketches_in(*spec.values()) if part["is"] == "tensor"]
    places = {tensor["device"] for tensor in tensors}
    for tensor in tensors:  # A CPU tensor stays on the CPU only if others are on a GPU.
        if tensor["device"] != "cpu" or places == {"cpu"}:
            tensor["device"] = "cuda"
    query = kernel.query(call)
    fields = {"shape": dict(query.shape), "call": spec, "arguments": query.scope.arguments}
    kind = "cuda" if "cuda" in places else "cpu" if places == {"cpu"} else ANY
    return fields | {"dtype": query.scope.dtype or "float32"}, kind
