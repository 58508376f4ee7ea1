"""From a command line's workloads to orders, for the queue or for this machine's GPUs."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import InputError, located
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.storage.values import dtype_name
from veritune.storage.wording import counted
from veritune.tuner.cli.allowing import addressed_kernels
from veritune.tuner.cli.output import say
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.request import Request
from veritune.tuner.service.queue.models import Order
from veritune.tuner.service.worker.messages import Setup, Tune
from veritune.tuner.service.worker.multi_gpu import Piece, Spread
from veritune.tuner.service.worker.slots import slots_for

if TYPE_CHECKING:
    from veritune.tuner.jobs.plan import Task

Placed = list[tuple[Order, str | None]]  # With where in a file each was given.


def planned_orders(request: Request, tasks: Sequence["Task"]) -> Placed:
    from veritune.tuner.service.orders import without_declined

    found = []
    for task in tasks:
        limits = [limit for limit in (request.seconds, task.options.get("seconds")) if limit]
        options = replace(Options(**task.options), device=request.device, seconds=min(limits, default=None))
        found += _orders(task, options)
    places = {order.work_id: place for order, _, place in found}
    return [(order, places[order.work_id]) for order in without_declined([each[:2] for each in found])]


def missed_orders(address: str | None, database: Database, flags: Mapping[str, Any]) -> Placed:
    """The most frequent miss of each bucket, for the device that missed it. Nothing in one is imported."""
    from veritune.tuner.cli.loading import kernel_of_miss, load_kernel
    from veritune.tuner.jobs.unserved import bucket_key
    from veritune.tuner.service.orders import order_of_miss

    given = {name: value for name, value in flags.items() if value is not None}
    Options(**given)
    device, dtypes = given.pop("device", None), given.pop("dtype", "")
    wanted = [dtype_name(dtype) for dtype in dtypes.split(",") if dtypes]
    named = None if address is None else load_kernel(address)
    orders, left = dict[object, Order](), Counter[str]()
    for missed in summed(
        database, Selection(named.name if named else None, None if device == "any" else device)
    ):
        miss, scope = missed.last, missed.last.scope
        if missed.is_tuned or (wanted and scope.dtype not in wanted):
            continue
        if (kernel := kernel_of_miss(miss, named)) is None:
            note = f"{scope.kernel} is not built in. To queue its {{}}, name it: submit FILE.py:NAME --misses"
            left[note] += 1
        elif miss.call is None:
            left[f"{scope.kernel} has {{}} whose arguments were too many to record."] += 1
        else:
            order = order_of_miss(kernel, miss, given | {"buckets": settings.buckets()})
            orders.setdefault(bucket_key(kernel, miss), order)
    for note, count in left.items():
        say(note.replace("{}", counted(count, "missed shape"), 1))
    if not (orders or left):
        say(f"There are no misses to tune in {database.store.name}.")
    return [(order, None) for order in orders.values()]


@contextlib.contextmanager
def spread_over(gpus: str, request: Request, job: str | None) -> Iterator[Spread]:
    load = functools.partial(addressed_kernels, [part.address for part in request.parts], job)
    setup = Setup(load, request.db, rides_out_outages=False)
    with contextlib.closing(Spread(slots_for(gpus, request.device), setup, request.seconds)) as spread:
        yield spread


def pieces(tasks: Sequence["Task"]) -> list[Piece]:
    found = [(task, *each) for task in tasks for each in _orders(task, Options(**task.options))]
    if all(reason for _, _, reason, _ in found):
        raise InputError(str(found[0][2]))
    return [Piece(Tune(task.address, order), len(task.workloads)) for task, order, _, _ in found]


def _orders(task: "Task", options: Options) -> list[tuple[Order, str | None, str | None]]:
    """Each workload's order, why the kernel declines it, if it does, and its place."""
    from veritune.tuner.service.orders import declined, make_order

    found = []
    for workload in task.workloads:
        with located(workload.place):
            order = make_order(task.kernel, {**workload.sizes, "dtype": workload.dtype}, options)
            found.append((order, declined(task.kernel, order), workload.place))
    return found
