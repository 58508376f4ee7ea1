"""Which worker can run which job, and what to say when none can."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from veritune.storage.selection import model_name
from veritune.storage.wording import listing
from veritune.tuner.service.queue.models import ANY, Order, Worker


class Lane(NamedTuple):
    """What a job needs of a worker. Each lane is one RQ queue, so a job never waits behind another kind."""

    device: str
    kernel: str
    code: str  # The fingerprint. Empty if any copy of the kernel will do.

    @classmethod
    def of(cls, order: Order) -> "Lane":
        return cls(model_name(order.device), order.kernel, order.code or "")

    @classmethod
    def named(cls, name: str) -> "Lane | None":
        """The lane of an RQ queue, or None if that queue is not one of ours."""
        parts = name.split("/")
        return cls(*map(unquote, parts)) if len(parts) == 3 else None

    @property
    def name(self) -> str:
        return "/".join(quote(part, safe="") for part in self)

    def is_on(self, worker: Worker) -> bool:
        """Whether the worker has the device that these jobs ask for."""
        if worker.state == "starting" or (self.device == ANY and self.kernel in worker.needs_gpu):
            return False
        kind = "cuda" if worker.is_gpu else "cpu"
        return self.device in (ANY, kind, model_name(worker.device), worker.arch.lower())

    def suits(self, worker: Worker) -> bool:
        """Whether the worker has their device, their kernel and their fingerprint."""
        code = worker.codes.get(self.kernel)
        return self.is_on(worker) and code is not None and self.code in ("", code)


def obstacle(order: Order, workers: Sequence[Worker]) -> str | None:
    """Why none of these workers can run an order. None if one can."""
    lane = Lane.of(order)
    if any(map(lane.suits, workers)):
        return None
    if not (near := [worker for worker in workers if lane.is_on(worker)]):
        kinds = _distinct(worker.device for worker in workers if worker.device)
        wanted = {ANY: "has a GPU" if kinds else "is running", "cuda": "has a GPU (cuda)"}.get(
            lane.device, f"has the device {order.device}"
        )
        if kinds:
            return f"No worker {wanted}. The workers have {listing(kinds)}."
        start = ". Start one with `veritune worker`, and --allow for a kernel of your own"
        return f"No worker {wanted}{' yet' if workers else start}."
    on = "" if lane.device == ANY else f" on {order.device}"
    if not (copies := _distinct(worker.codes[lane.kernel] for worker in near if lane.kernel in worker.codes)):
        return (
            f'No worker{on} allows the kernel "{order.kernel}". '
            "Start one with --allow and the module or file that declares it."
        )
    return (
        f"{order.kernel} was submitted with the fingerprint {order.code}, and the worker's copy{on} has "
        f"{listing(copies)}. Give both the same code, and restart the worker."
    )


def _distinct(names: Iterable[str]) -> list[str]:
    return sorted(set(names))
