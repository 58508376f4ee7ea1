"""The page's filters: the kernels and devices to choose from, and the jobs that a choice leaves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from veritune.storage.records import Scope
from veritune.storage.selection import Selection, model_name
from veritune.storage.wording import listing
from veritune.tuner.service.queue.models import ANY, Job, Worker

_KINDS = (ANY, "cuda", "cpu")  # What a job may ask for in place of a model.


class PageFilter(Selection):
    """The kernel and the device that a reader chose. They are stored names, so even a URL is accepted."""

    def __post_init__(self) -> None:
        pass


class Choices(NamedTuple):
    """The kernels and the devices that have records or jobs. Each device has one spelling."""

    kernels: list[str]
    devices: list[str]

    @classmethod
    def of(cls, scopes: Iterable[Scope], jobs: Sequence[Job] = ()) -> "Choices":
        scopes = sorted(scopes, key=lambda scope: not scope.is_imported)  # The last spelling is kept.
        spellings = [*(job.device for job in jobs if job.device not in _KINDS), *(s.device for s in scopes)]
        devices = {model_name(name): name for name in spellings if name}
        kernels = {*(scope.kernel for scope in scopes), *(job.kernel for job in jobs)}
        return cls(sorted(kernels - {""}), sorted(devices.values()))

    def __str__(self) -> str:
        if not self.kernels:
            return "The database is empty."
        devices = f" Its devices are {_some(self.devices)}." if self.devices else ""
        return f"The database's kernels are {_some(self.kernels)}.{devices}"


def _some(names: Sequence[str], most: int = 30) -> str:
    return listing([*names[:most], f"{len(names) - most:,} more"] if names[most:] else names)


class ShownJob(NamedTuple):
    """A job, with the `model_name` of each device under which it is shown. ANY stands for all."""

    job: Job
    devices: frozenset[str]

    @classmethod
    def of(cls, job: Job, workers: Sequence[Worker]) -> "ShownJob":
        """A job that has a worker or a result is on that device, whichever it asked for."""
        worker = next((each for each in workers if each.name == job.worker and job.status != "queued"), None)
        actual = (job.result and job.result.device) or (worker and worker.device)
        names = {job.device, actual} - {ANY} if actual else {job.device}
        names |= {worker.arch, "cuda" if worker.is_gpu else "cpu"} if worker else set()
        return cls(job, frozenset(model_name(name) for name in names if name))

    def is_in(self, selection: Selection) -> bool:
        if selection.kernel not in (None, self.job.kernel):
            return False
        word = model_name(selection.device or ANY)
        may_take_it = self.devices == {ANY} or (self.devices == {"cuda"} and word != "cpu")
        return word == ANY or word in self.devices or may_take_it
