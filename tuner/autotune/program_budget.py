"""Spends a program's tuning budget where its GPU time is, although its keys are met one after another.

Most of a tune is a fixed cost, compiling and voting, so a key is either tuned or put off. It may use what
is left of the budget, less what is held back for heavier keys that wait, and for keys that are yet to come.
A key that was put off is weighed again each time that its launches have doubled. What is left over at the
end is noted in a file, so that the next run of the same program knows from its start what is coming.
"""

import contextlib
import json
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

from veritune.storage import settings
from veritune.storage.values import canonical, digest
from veritune.tuner.autotune import block, event_log
from veritune.tuner.autotune.kernel import AutotunedCall
from veritune.tuner.autotune.usage import Usage, usage_of
from veritune.tuner.budget import LEAST_SHARE_S

# The part of the budget that is held back for keys yet to come: at a key's first launch, and at later ones.
_HELD_AT_FIRST, _HELD_LATER = 1 / 2, 1 / 4
_FAR_HEAVIER = 3  # At its first launch, a key may use that part only if it outweighs all others this much.
_RETRY_FACTOR = 1.5  # A tune that ran out of time is tried again only with this much more.


@dataclass
class _Candidate:
    """A key that needs tuning, or did.

    Attributes:
        usage: None for a key that the last run left over, until this run meets it.
        earlier_us, earlier_try_s: Its GPU time in that run, and how long a tune that ran out of time had.
        try_s: How long such a tune had in this run.
        next_look: The number of its launches at which it is weighed again.
    """

    usage: Usage | None = None
    earlier_us: float | None = None
    earlier_try_s: float = 0.0
    try_s: float = 0.0
    next_look: float = 0
    is_waiting: bool = True

    @property
    def gpu_us(self) -> float:
        here = (self.usage.time_us or 0.0) * max(self.usage.launches, 1) if self.usage else 0.0
        return max(here, self.earlier_us or 0.0)


class ProgramBudget:
    """The seconds that a block may spend on all its tunes. If `is_shared`, the run's processes share them."""

    def __init__(self, seconds: float, *, is_shared: bool) -> None:
        self._seconds, self._is_shared = seconds, is_shared
        self._spans: set[tuple[float, float]] = set()  # When each job began and ended.
        self._begun: set[str] = set()  # The keys that some process of the run has begun to tune.
        self._tune_s: list[float] = []
        self._last_met = time.monotonic()
        self._file = settings.budgets_folder() / digest(canonical([os.getcwd(), *sys.orig_argv]))
        self._candidates: dict[str, _Candidate] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):  # Without the file, this is a first run.
            for identity, gpu_us, try_s in json.loads(self._file.read_text()):
                self._candidates[identity] = _Candidate(None, float(gpu_us), float(try_s))

    def next_look(self, call: AutotunedCall) -> float:
        """The adapter asks this after a launch, whose time is then known, and worth saving."""
        self.save()
        return self._candidate(call).next_look

    def is_due(self, call: AutotunedCall) -> bool:
        """Whether the call's key is new, or has been launched enough to be weighed again."""
        return usage_of(call.name, call).launches >= self._candidate(call).next_look

    def is_begun(self, call: AutotunedCall) -> bool:
        """Whether another process may have a winner for the key, as of the last `allowance`."""
        return call.identity in self._begun and not self._candidate(call).try_s

    def allowance(self, call: AutotunedCall, grid: Any) -> float:
        """The seconds that the call's key may have now, or 0.

        A launch is timed only if the answer depends on that, because it runs a config that nothing checked.
        """
        candidate, usage = self._candidate(call), usage_of(call.name, call)
        if self._is_shared and self._left() >= LEAST_SHARE_S:
            events = event_log.so_far()
            self._spans |= {(e.facts["began"], e.facts["ended"]) for e in events if e.kind == "spent"}
            self._begun = {event.identity for event in events if event.kind == "unfinished"}
        if usage.time_us is None and not self._spare(candidate) and self._left() >= self._least(candidate):
            usage.rehearse(call, grid)
        return self._spare(candidate)

    def charge(self, began: float) -> float:
        """Takes the time of a job that has just ended from the budget, and returns it."""
        self._spans.add((began, ended := time.monotonic()))
        return ended - began

    def finish(self, call: AutotunedCall, tune_s: float | None = None) -> None:
        """The call's key needs no more time. `tune_s` is what it took, if this process tuned it."""
        self._tune_s += [tune_s] if tune_s else []
        if (candidate := self._candidates.get(call.identity)) and candidate.is_waiting:
            candidate.is_waiting = False
            self.save()

    def put_off(self, call: AutotunedCall, try_s: float = 0.0) -> None:
        """The call's key runs untuned for now, or for good if the budget is spent."""
        candidate, launches = self._candidate(call), usage_of(call.name, call).launches
        candidate.next_look = math.inf if self._left() < LEAST_SHARE_S else max(1, 2 * launches)
        candidate.try_s = try_s or candidate.try_s
        block.record(call, "deferred", call.shape_in_words)

    def save(self) -> None:
        """Notes the keys of this run that still wait. A file that is torn or lost only costs that hint."""
        waiting = {identity: c for identity, c in self._candidates.items() if c.usage and c.is_waiting}
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps([(key, c.gpu_us, c.try_s) for key, c in waiting.items()]))
            if not waiting:
                self._file.unlink()

    def _candidate(self, call: AutotunedCall) -> _Candidate:
        candidate = self._candidates.setdefault(call.identity, _Candidate())
        if candidate.usage is None:
            candidate.usage, self._last_met = usage_of(call.name, call), time.monotonic()
        return candidate

    def _left(self) -> float:
        """Jobs that overlap, as those of several ranks do, are charged once."""
        left, covered = self._seconds, -math.inf
        for began, ended in sorted(self._spans):
            left, covered = left - max(0.0, ended - max(began, covered)), max(covered, ended)
        return left

    def _spare(self, candidate: _Candidate) -> float:
        """What is left after all that is held back from this key, or 0 if that is too little for a tune."""
        left = self._left()
        heavier = [
            other
            for other in self._candidates.values()
            if other.is_waiting and other.gpu_us > candidate.gpu_us and self._least(other) <= left
        ]
        # A heavier key may take far longer than those so far, so most of what is left waits for it.
        for_heavier = max(0.75 * left, sum(2 * self._least(other) for other in heavier)) if heavier else 0.0
        held = max(for_heavier, for_unmet := self._held_for_unmet(candidate))
        # A tune that runs out of time is mostly wasted. Only the key whose turn it is may risk that.
        may_risk = not heavier and for_unmet < _HELD_AT_FIRST * self._seconds
        needed = max(self._least(candidate), 0.0 if may_risk else self._typical())
        return left - held if left - held >= needed else 0.0

    def _held_for_unmet(self, candidate: _Candidate) -> float:
        """The larger a key's share of the GPU time so far, the less likely it is that heavier ones follow."""
        is_settled = time.monotonic() - self._last_met > self._seconds
        if is_settled or candidate.earlier_us is not None:
            return 0.0
        others_us = sum(other.gpu_us for other in self._candidates.values() if other is not candidate)
        if others_us and candidate.usage and candidate.usage.launches:
            return _HELD_LATER * self._seconds * others_us / (others_us + candidate.gpu_us)
        return 0.0 if 0 < _FAR_HEAVIER * others_us < candidate.gpu_us else _HELD_AT_FIRST * self._seconds

    def _typical(self) -> float:
        """What a tune takes. Until one has ended, that is more than any has been given."""
        longest_try_s = max(candidate.try_s for candidate in self._candidates.values())
        return statistics.median_low(self._tune_s or [_RETRY_FACTOR * longest_try_s])

    def _least(self, candidate: _Candidate) -> float:
        """The least time in which a tune of the key may end."""
        retry_s = _RETRY_FACTOR * max(candidate.try_s, candidate.earlier_try_s)
        return max(LEAST_SHARE_S, min(self._tune_s, default=0.0) / 2, retry_s)
