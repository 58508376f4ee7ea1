"""What tuning and checking have in common: a stretch of a program, in which they see each key before it runs.

The command line imports this, so it imports nothing slow.
"""

import abc
import contextlib
import fnmatch
import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.storage.wording import suggestion
from veritune.tuner.autotune import event_log

if TYPE_CHECKING:
    from veritune.tuner.autotune.kernel import AutotunedCall
    from veritune.tuner.autotune.liveness import InputWatch
    from veritune.tuner.search.evaluator import Trial

log = logging.getLogger("veritune")

Globs = str | Sequence[str] | None

BLANK_LAUNCHES = 4  # After this many launches that could show no fault, a key is given up.


@dataclass(frozen=True)
class Directions:
    """How to launch a call: by none of the configs with keys in `avoid`, or, for a reason, by Triton.

    A `watch` is to be started once the call has been launched.
    """

    avoid: frozenset[str] = frozenset()
    left_to_triton: str | None = None
    watch: "InputWatch | None" = None


class Block(abc.ABC):
    """While it is active, an adapter asks it before each launch for which it has nothing cached."""

    counts_launches = False

    @abc.abstractmethod
    def prepare(self, call: "AutotunedCall", grid: Any, *, can_fall_back: bool) -> Directions:
        """Does the block's work on a call. `can_fall_back` says that Triton's own tuner could take it."""

    @abc.abstractmethod
    def next_look(self, call: "AutotunedCall") -> float:
        """After how many launches of the call's key it must be asked again. 0 means at every launch."""

    @abc.abstractmethod
    def close(self) -> None:
        """Reports and stores what was still waiting to see how the program goes on."""


class KernelFilter:
    """Chooses kernels by name: those that match a glob of `only`, if it has any, and none of `skip`."""

    def __init__(self, only: Globs = None, skip: Globs = None) -> None:
        self._only, self._skip = _globs("only", only), _globs("skip", skip)

    def admits(self, name: str) -> bool:
        return (not self._only or _matches(name, self._only)) and not _matches(name, self._skip)

    def misspelt(self, names: Collection[str]) -> Iterator[str]:
        """A sentence for each glob that matches none of the kernels that were launched."""
        for glob in (*self._only, *self._skip):
            if not any(_matches(name, [glob]) for name in names):
                yield f'"{glob}" matches no autotuned kernel that was launched.{suggestion(glob, names)}'


def check_budget(budget: Any) -> None:
    is_number = isinstance(budget, Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and 0 < float(budget) < math.inf):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}.")


def _globs(option: str, given: Any) -> list[str]:
    globs = [] if given is None else [given] if isinstance(given, str) else given
    if not (isinstance(globs, Collection) and all(isinstance(glob, str) and glob for glob in globs)):
        raise InputError(f'{option} takes kernels\' names or globs, such as "chunk_*", not {given!r}.')
    return list(globs)


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def record(call: "AutotunedCall", kind: event_log.Kind, text: str = "", **facts: Any) -> None:
    """Tells `veritune run` of an event at a call's key."""
    event_log.record(call.name, kind, text, call.identity, **facts)


def record_rejections(call: "AutotunedCall", trials: Iterable["Trial"]) -> None:
    for trial in trials:
        facts = {"config": dict(trial.config), "status": trial.status, "reason": trial.reason}
        record(call, "rejected", f"{words(trial.config)} ({trial.status}): {trial.reason}", **facts)


def warn_of_wrong(call: "AutotunedCall", wrong: Sequence["Trial"]) -> None:
    first = f"{words(wrong[0].config)}: {wrong[0].reason}"
    log.warning("%d of %s's configs failed the check. %s", len(wrong), call.name, first)


@contextlib.contextmanager
def working_on(call: "AutotunedCall") -> Iterator[None]:
    """Records the time of a job. Its key is "unfinished" from the start, in case the program is killed."""
    record(call, "unfinished", call.shape_in_words, shape=dict(call.shape))
    began = time.monotonic()
    try:
        yield
    finally:
        record(call, "spent", began=began, ended=time.monotonic())
