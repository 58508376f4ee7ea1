"""`tuning`: the stretch of a program in which autotuned kernels are tuned on their first launch."""

import contextlib
import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from veritune.storage import settings
from veritune.storage.records import Entry, now
from veritune.tuner.autotune import journal
from veritune.tuner.lookup import serving

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.storage.stores.urls import Location
    from veritune.tuner.jobs.results import Result


@dataclass(frozen=True)
class Outcome:
    """How the tuning of one call ended. With an `obstacle`, no config could even be run in a child.

    With no winner, `shunned` has the keys of the configs that crashed, hung or were wrong.
    """

    result: "Result | None" = None
    obstacle: str | None = None
    shunned: frozenset[str] = frozenset()
    is_idle: bool = False  # It wrote nothing, and another launch with its key may.
    is_renewed: bool = False  # A stale winner was checked, and there was no search.


@dataclass(eq=False)
class Session:
    options: dict[str, Any]
    results: list["Result"] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    began: str = field(default_factory=now)
    idle: Counter[str] = field(default_factory=Counter)  # Launches that wrote nothing.

    def replaces(self, entry: Entry) -> bool:
        return bool(self.options.get("retune")) and entry.origin.created < self.began

    def add(self, identity: str, outcome: Outcome) -> None:
        self.outcomes[identity] = outcome
        self.results += [outcome.result] if outcome.result else []


# For the whole process, not a thread or a context: backward passes run on threads of autograd's own.
_sessions = [Session(options) for options in [journal.tuning_options()] if options is not None]
_locks = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _locks.__setitem__(0, threading.RLock()))


def current() -> Session | None:
    return None if settings.is_child() else next(reversed(_sessions), None)


@contextlib.contextmanager
def tuning(
    *,
    db: "Database | Location | None" = None,
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    cache: str = "cold",
    retune: bool = False,
    exhaustive: bool = False,
) -> Iterator[list["Result"]]:
    """While active, a launch of a `vt.autotune` kernel with no entry, in any thread, first tunes it.

    A winner that is stale, after an upgrade or an edit, is checked and adopted in place of a search.
    It gives a list that gains a `Result` for each tune. The arguments are those of `tune`, for each key.
    Within the block, `db` is also where calls look.
    """
    options = dict(locals())
    del options["db"]
    from veritune.tuner.jobs.options import Options

    Options(**options)
    _sessions.append(session := Session(options))
    serving.refresh()  # Launches that have settled for a miss must ask again.
    try:
        with contextlib.nullcontext() if db is None else serving.using(db):
            yield session.results
    finally:
        _sessions.remove(session)


@contextlib.contextmanager
def turn(identity: str) -> Iterator[None]:
    """One tune at a time in a process, and one of each call on a machine, so that ranks share a winner."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Not with the lock: a collective may wait for a rank that waits for that.
    with _locks[0], contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # With nowhere to meet, each process tunes for itself.
            settings.log_folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((settings.log_folder() / "tuning.lock").open("a"))
            fcntl.lockf(file, fcntl.LOCK_EX, 1, int(identity[:7], 16))
        serving.refresh()  # Whoever had the turn before may have stored this very entry.
        yield
