"""Looking a config up before there are arguments."""

import json
from inspect import Parameter

import torch

from veritune.storage.errors import InputError
from veritune.storage.records import Scope
from veritune.storage.selection import by_flags, varying_arguments
from veritune.storage.values import Shape, dtype_name, words
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Lookup, Query
from veritune.tuner.lookup.dispatch import Planner
from veritune.tuner.scope import devices
from veritune.tuner.scope.arguments import make_scope
from veritune.tuner.scope.symbols import never_trace


@never_trace
def lookup(planner: Planner, sizes: Shape, dtype: object, device: object) -> Lookup:
    on, plans = devices.serving_device(device), planner.plans
    mode = torch.are_deterministic_algorithms_enabled()
    key = (dtype, on, mode, *((name, type(size), size) for name, size in sizes.items()))
    if (plan := plans.get(key)) is None:
        ask = _by_stored_scope if planner.declaration.inputs is None else _by_inputs
        plan = plans.put(key, planner.plan(ask(planner, sizes, dtype_name(dtype or "float32"), on)))
    return plan.lookup


def _by_inputs(planner: Planner, sizes: Shape, dtype: str, on: torch.device) -> Query:
    declaration = planner.declaration
    taken = declaration.size_parameters()
    if absent := [p.name for p in taken or () if p.default is Parameter.empty and p.name not in sizes]:
        refuse_unknown_sizes(declaration.name, sizes, [parameter.name for parameter in taken or ()])
        raise InputError(f"{declaration.name} needs a value for {listing(absent)}.")

    def ask(device: torch.device) -> Query:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return planner.question(declaration.make_arguments(sizes, getattr(torch, dtype), device), on=on)

    try:
        question = ask(torch.device("meta"))
    except NotApplicable as error:
        raise InputError(f"{declaration.name} declines {words(sizes)}: {str(error).rstrip('.')}.") from None
    except Exception:  # `inputs` needs real values.
        question = ask(on)
    refuse_unknown_sizes(declaration.name, sizes, [*{*question.shape, *(p.name for p in taken or ())}])
    return question


def _by_stored_scope(planner: Planner, sizes: Shape, dtype: str, on: torch.device) -> Query:
    """With no `inputs`, the arguments are those that the kernel was tuned on, if that leaves no doubt."""
    declaration, device = planner.declaration, devices.describe(on)
    indexes = serving.database().evaluate(lambda database: LayeredDatabase(declaration, database).indexes())
    indexes = [index for index in indexes if not index.scope.is_imported]
    flagged, bare_sizes = by_flags(indexes, sizes)
    flags, sizes = (
        {name: json.dumps(sizes[name], default=str) for name in sizes.keys() - bare_sizes.keys()},
        bare_sizes,
    )
    if indexes and not any(index.grain.keys() == sizes.keys() for index in indexes):
        refuse_unknown_sizes(declaration.name, sizes, list(indexes[0].grain))
        raise InputError(f"{declaration.name} needs a value for each of {listing(indexes[0].grain)}.")
    stored = [index.scope for index in flagged or indexes if index.scope.dtype == dtype]
    kinds = {tuple(sorted((scope.arguments | flags).items())) for scope in stored}
    if len(kinds) > 1:
        raise InputError(
            f"{declaration.name} has several layouts or flags: {listing(varying_arguments(stored))}. "
            "Give a flag among the sizes, or give its lookup real arguments."
        )
    bare = make_scope(declaration.name, planner.code, device, {}).model_dump()
    scope = Scope.model_validate(bare | {"dtype": dtype, "arguments": dict(*kinds)})
    return Query(declaration, planner.judge_id, device, scope, declaration.checked_shape(sizes))
