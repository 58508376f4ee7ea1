"""Holding a job against its kernels: every size name, value and dtype. It runs nothing, and needs no GPU."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage.errors import InputError, located
from veritune.storage.formats.shapes import DTYPE, DeclaredSizes, ShapesFile
from veritune.storage.values import Value, dtype_name
from veritune.storage.wording import refuse_unknown_sizes
from veritune.tuner.declare.sizes import refuse_arguments, sizes_of
from veritune.tuner.jobs.request import Part, Request, Sweep
from veritune.tuner.lookup.kernel import Kernel

log = logging.getLogger("veritune")

MAX_WORKLOADS = 10_000
_Values = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class Planned:
    """One workload. `dtype` is None where nobody named one; `place` says where in a file it was given."""

    sizes: dict[str, Value]
    dtype: str | None
    place: str | None


@dataclass(frozen=True)
class Task:
    """One kernel with its workloads. All but `kernel` is plain data; `options` are arguments of `vt.tune`."""

    address: str
    kernel: Kernel
    workloads: list[Planned]
    options: Mapping[str, Any]


def plan(request: Request, load: Callable[[str], Kernel]) -> list[Task]:
    """`load` finds a kernel by its address."""
    kernels: dict[str, Kernel] = {}
    tasks: list[Task] = []
    for part in request.parts:
        with located(part.place):
            if part.address not in kernels:
                kernels[part.address] = load(part.address)
            sizes = sizes_of(declaration := kernels[part.address].declaration)
        for sweep in (part.sizes, *(each for each in part.shapes if isinstance(each, Sweep))):
            with located(sweep.place):
                refuse_arguments(declaration, sweep.values)
        room = MAX_WORKLOADS - sum(len(task.workloads) for task in tasks)
        tasks.append(Task(part.address, kernels[part.address], _workloads(part, sizes, room), part.options))
    return tasks


def _workloads(part: Part, sizes: DeclaredSizes, room: int) -> list[Planned]:
    filling = {DTYPE: part.dtypes} if part.dtypes else {}
    filling |= _checked(part.sizes, sizes)
    unused = set(filling)
    found: dict[str, Planned] = {}
    for place, own in _shapes(part, sizes, filling):
        values, unused = own | {n: v for n, v in filling.items() if n not in own}, unused & own.keys()
        with located(place):
            dtypes = values.pop(DTYPE, [None])
            sizes.check(values)
            is_too_many = len(dtypes) * math.prod(map(len, values.values())) > MAX_WORKLOADS
            for dtype, *chosen in () if is_too_many else itertools.product(dtypes, *values.values()):
                given = dict(zip(values, chosen, strict=True))
                key = repr((dtype or "float32", sorted({**sizes.defaults, **given}.items())))
                in_order = {name: given[name] for name in (*(sizes.names or ()), *given) if name in given}
                found.setdefault(key, Planned(in_order, dtype, place))
            if is_too_many or len(found) > room:
                raise InputError(
                    f"A job has at most {MAX_WORKLOADS} workloads, and this makes more. Split it."
                )
    if part.sizes.place is None and (names := sorted(unused - {DTYPE})):
        raise InputError(
            f"{names[0]} is given on the command line, and every row has its own. Leave one of the two out."
        )
    if DTYPE in unused:
        log.warning("Every shape of %s names its own dtype, so no other is used.", sizes.kernel)
    return list(found.values())


def _shapes(part: Part, sizes: DeclaredSizes, filling: _Values) -> Iterator[tuple[str | None, _Values]]:
    if not part.shapes:
        yield part.sizes.place, {}
    for source in part.shapes:
        if isinstance(source, ShapesFile):
            for row in source.rows(sizes, filling):
                values = row.sizes | ({DTYPE: row.dtype} if row.dtype else {})
                yield row.place, {name: [value] for name, value in values.items()}
        else:
            yield source.place, _checked(source, sizes)


def _checked(sweep: Sweep, sizes: DeclaredSizes) -> _Values:
    """Its values by the kernel's own names. A command line's are taken as they are, as `get` takes them."""
    checked: _Values = {}
    for title, values in sweep.values.items():
        with located(sweep.place and f"{sweep.place}.{title}"):
            name = (sweep.place and sizes.meaning(title)) or title
            if name != DTYPE and sizes.names is not None and sizes.is_closed:
                refuse_unknown_sizes(sizes.kernel, [name], sizes.names)
            if name in checked:
                raise InputError(f'The size "{name}" is given twice.')
            if not values:
                raise InputError("it is empty. Give a value, or a list of them to sweep.")
            if name == DTYPE:
                checked[name] = [dtype_name(value) for value in values]
            else:
                checked[name] = [sizes.value(name, value) for value in values] if sweep.place else values
    return checked
