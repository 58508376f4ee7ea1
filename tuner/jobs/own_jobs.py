"""The interface of a kernel whose checks are known only once it has been launched: an autotuned one."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from veritune.storage.database import Database
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape
from veritune.tuner import compilers
from veritune.tuner.declare.call import Call
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Report, Result, Verification
from veritune.tuner.lookup.kernel import Kernel

Stored = TypeVar("Stored", Entry, Revocation)


class KernelWithOwnJobs(Kernel, abc.ABC):
    """A job hands its work to this kernel, which runs an ordinary job for each call."""

    @abc.abstractmethod
    def tune(self, given: Iterable[Any], options: Options, database: Database) -> list[Result]:
        """As `run_tuning`."""

    @abc.abstractmethod
    def check(
        self, given: Iterable[Any], options: Options, config: Config | None, quick: bool
    ) -> list[Report]:
        """As `run_checks`."""

    @abc.abstractmethod
    def verify(
        self,
        stored: list[Stored],
        options: Options,
        sizes: Shape,
        calls: Sequence[Any],
        job: Callable[[Kernel, list[Stored], Call], list[Verification]],
    ) -> list[Verification]:
        """Gives `job` the records of each call in turn, with a kernel and arguments to check them on."""

    @abc.abstractmethod
    def call_in(self, scope: Scope, shape: Shape, device: torch.device) -> Call | None:
        """Arguments with which to call this kernel. None if `inputs` makes none of the scope's kind."""


def as_kernel(value: Any) -> Any:
    """The kernel of an autotuned function that declares `inputs`. Any other value is returned as it is."""
    inner = value
    while (found := compilers.recognise(inner)) is not None and found.is_autotuned:
        if hasattr(inner, "veritune_kernel"):
            return inner.veritune_kernel(value) or value
        inner = found.source
    return value
