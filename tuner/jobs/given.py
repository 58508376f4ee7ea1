"""Checks the workloads that a caller gives to `tune`, `check` or `submit`: sizes, or real arguments."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats.shapes import DTYPE
from veritune.storage.values import dtype_name
from veritune.tuner.declare.call import Arguments, Call
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.sizes import refuse_arguments, sizes_of
from veritune.tuner.declare.space import plain_value

MAX_WORKLOADS = 10_000


def swept(given: Iterable[Any]) -> list[Any]:
    """The workloads one by one. A dict that holds lists stands for every combination of their values."""
    workloads = [given] if isinstance(given, Mapping | Call) else given
    return [each for one in workloads for each in (_combinations(one) if isinstance(one, Mapping) else [one])]


def sizes_and_dtype(
    declaration: Declaration, workload: Mapping[str, Any], dtype: object
) -> tuple[dict[str, Any], str]:
    """Splits a dict into its checked sizes and the name of its dtype, which is `dtype` if it has none."""
    given = {name: value for name, value in workload.items() if name != DTYPE}
    refuse_arguments(declaration, given)
    sizes_of(declaration).check(given)
    sizes = {name: plain_value(value, f'The size "{name}"') for name, value in given.items()}
    return sizes, dtype_name(workload.get(DTYPE) or dtype or "float32")


def as_call(workload: object) -> Call:
    if not isinstance(workload, tuple | list | Call):
        raise InputError(
            f"A workload is a dict of sizes, a tuple of arguments or a vt.Call, "
            f"not a {type(workload).__name__}. For one argument write [(x,)]."
        )
    return workload if isinstance(workload, Call) else Call(*workload)


def bind(declaration: Declaration, call: Call) -> Arguments:
    try:
        return declaration.signature.bind(call)
    except TypeError as error:
        raise InputError(f"A workload does not fit {error}.") from None


def _combinations(workload: Mapping[str, Any]) -> list[dict[str, Any]]:
    # By exact type: a torch.Size is a tuple, but whoever gives one has not meant a sweep.
    sweep = {name: v if type(v) in (list, tuple, range) else [v] for name, v in workload.items()}
    for name in (name for name, values in sweep.items() if not values):
        raise InputError(f'The size "{name}" is empty. Give a value, or a list of them to sweep.')
    if (count := math.prod(map(len, sweep.values()))) > MAX_WORKLOADS:
        raise InputError(f"A sweep has at most {MAX_WORKLOADS} workloads, and this makes {count}. Split it.")
    distinct = ({repr(value): value for value in values}.values() for values in sweep.values())
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*distinct)]
