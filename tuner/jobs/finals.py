"""Picking the winner: the finalists are timed again, and then checked, fastest first, until one passes."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from veritune.storage.records import Revocation
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.failures import Failure
from veritune.tuner.jobs.qualify import WITHOUT_INPUTS, Qualified, Winner, covers_alone, qualify
from veritune.tuner.jobs.revocations import as_failure, bars, check_again
from veritune.tuner.jobs.trials import TrialLog
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.harness import Harness
from veritune.tuner.timing import beats

# Finalists may go on failing on other shapes for this long. After that, only the rivals are tried there.
_OTHER_SHAPES_LIMIT_S = 90.0
# A race is run again, up to `_RERUNS` times, if a config that it left out was this much faster in the search.
_RERUNS, _CLEARLY_FASTER = 2, 1.25
_DUELS = 4
_BINARIES_IN_A_BUCKET = 8  # Typically three sizes, each of which is a multiple of 16 or is not.


class Finals:
    """Decides among the configs that the search has timed. Configs are known by their keys.

    `rivals` are stored winners. Like the default, they are in every race, so that a new winner is at least
    their equal. With `is_last`, no other workload's search needs the compile pool.
    """

    def __init__(
        self, workload: Workload, trials: TrialLog, rivals: Sequence[Config], budget: Budget, *, is_last: bool
    ) -> None:
        self._workload, self._trials, self._budget, self._is_last = workload, trials, budget, is_last
        self._default = key_of(workload.default)
        self._rivals = {self._default, *map(key_of, rivals)}
        timed = {key_of(trial.config): trial for trial in trials.eligible if trial.time_us is not None}
        self.configs: dict[str, Config] = {key: trial.config for key, trial in timed.items()}
        # The configs that are right on the tuned shape so far, with their times, fastest first.
        self._left = _fastest_first({key: trial.time_us or 0.0 for key, trial in timed.items()})
        self._failed_elsewhere = {key: str(t.reason) for key, t in timed.items() if t.status != "ok"}
        self._hard_shapes: list[Shape] = []  # Other shapes of the bucket on which some finalist has failed.
        self._race, self._reruns = Race(workload, self.configs, budget), _RERUNS
        self._early_compiles = budget.part()
        self._revocations: Sequence[Revocation] = ()
        self.was_hurried = False
        self.seconds: dict[str, float] = {}

    def decide(self, revocations: Sequence[Revocation]) -> Winner | None:
        """The fastest config that holds across the bucket, or failing that, on the tuned shape alone."""
        began, winner = time.monotonic(), None
        self._revocations = revocations
        self._drop_revoked()
        try:
            winner = self._across_the_bucket()
        except Cancelled:
            self.was_hurried = True
        winner = winner or self._for_the_tuned_shape()
        race_s = self._race.seconds
        self.seconds = {"race": race_s, "final_checks": time.monotonic() - began - race_s}
        return winner

    def _across_the_bucket(self) -> Winner | None:
        def may_hold(key: str) -> bool:
            has_time = not self._hard_shapes or time.monotonic() - began < _OTHER_SHAPES_LIMIT_S
            return key not in self._failed_elsewhere and (has_time or key in self._rivals)

        def check(config: Config) -> Qualified | Failure:
            # A config is likeliest to fail where the last ones did, so that is the cheapest place to start.
            if isinstance(failure := workload.sweep(config, self._hard_shapes, self._budget), Failure):
                return failure
            workload.bucket_shapes(config, self._budget)
            self._early_compiles.cancel()  # Only now, so that the compiles which this config shares go on.
            return qualify(config, workload, self._budget)

        workload, began = self._workload, time.monotonic()
        if not workload.has_other_shapes:
            return None
        if self._is_last and workload.processes.compiles:
            # The pool would be idle during the race, which one of the search's fastest usually wins.
            favourites = min(workload.processes.pool.size // _BINARIES_IN_A_BUCKET, 2)
            for key in list(filter(may_hold, self._left))[:favourites]:
                workload.bucket_shapes(self.configs[key], self._early_compiles)
        return self._fastest_that_passes(may_hold, check)

    def _for_the_tuned_shape(self) -> Winner | None:
        workload = self._workload
        winner = self._fastest_that_passes(
            lambda key: True, lambda config: qualify(config, workload, self._budget, across_bucket=False)
        )
        if winner is None:
            return None
        qualified = winner.qualified
        self._trials.reinstate(qualified.config)
        if qualified.bucket == workload.bucket:
            return winner
        if workload.declaration.inputs is None:
            why = WITHOUT_INPUTS
        elif self.was_hurried:
            why = "time ran out before the bucket was checked"
        else:
            evidence = self._failed_elsewhere.get(key_of(qualified.config), "not tried").rstrip(".")
            why = f"no config is correct across the bucket ({words(qualified.config)}: {evidence})"
        notes = [*qualified.notes, covers_alone(workload.shape, why)]
        return replace(winner, qualified=replace(qualified, notes=notes))

    def _fastest_that_passes(
        self, admits: Callable[[str], bool], check: Callable[[Config], Qualified | Failure]
    ) -> Winner | None:
        race = self._race
        while admitted := {key: time_us for key, time_us in self._left.items() if admits(key)}:
            if next(iter(admitted)) not in race:  # At first, and when the last race's leaders are out.
                self._run_race(race.finalists(admitted))
                continue
            fastest = min((key for key in admitted if key in race), key=race.time_us)
            if self._needs_another_race(admitted, fastest):
                continue
            fastest = self._after_ties(fastest, admitted)
            if isinstance(outcome := check(self.configs[fastest]), Qualified):
                outcome = self._clear_of_revocations(outcome)
            if isinstance(outcome, Qualified):
                default_us = race.time_us(self._default) if self._default in self._left else None
                return Winner(outcome, race.time_us(fastest), default_us)
            self._reject(fastest, outcome)
        return None

    def _after_ties(self, fastest: str, admitted: Collection[str]) -> str:
        """The config to check next. A tie goes to the default, and then to a standalone config.

        The fastest of many similar configs owes part of its lead to luck.
        """
        race = self._race

        @functools.cache  # A close result takes more rounds, and the fastest may itself be standalone.
        def beats_default(key: str) -> bool:
            return self._default not in admitted or race.beats(key, self._default)

        if not beats_default(fastest):
            return self._default
        raced = (key for key in map(key_of, self._workload.chosen.standalone) if key in race)
        tied = (key for key in raced if key in admitted and not race.beats(fastest, key))
        return next(filter(beats_default, tied), fastest)

    def _run_race(self, finalists: list[str]) -> None:
        rivals = [key for key in self._left if key in self._rivals and key not in finalists]
        keys, workload = [*finalists, *rivals], self._workload
        for config in (self.configs[key] for key in keys):
            shapes = [shape for shape in self._hard_shapes if workload.declaration.applies(config, shape)]
            with contextlib.suppress(Cancelled):
                workload.start_compiles([config], self._budget, shapes)
        for key, failure in self._race.run(keys).items():
            self._reject(key, failure)

    def _needs_another_race(self, admitted: dict[str, float], fastest: str) -> bool:
        """If a config that the race left out was clearly faster in the search, it is put first for another.

        That happens when the finalists share a weakness, such as threads that stall on a busy CPU.
        """
        race = self._race
        left_out = (time_us for key, time_us in admitted.items() if key not in race)
        if not self._reruns or _CLEARLY_FASTER * min(left_out, default=math.inf) >= race.time_us(fastest):
            return False
        self._reruns -= 1
        self._rivals.add(fastest)
        self._left = _fastest_first({k: race.time_us(k) if k in race else t for k, t in self._left.items()})
        return True

    def _reject(self, key: str, failure: Failure) -> None:
        [trial] = self._trials.record([(self.configs[key], failure)])
        if failure.shape is None or failure.shape == self._workload.shape:
            del self._left[key]
        else:
            self._failed_elsewhere[key] = str(trial.reason)
            if failure.shape not in self._hard_shapes:
                self._hard_shapes.append(failure.shape)

    def _drop_revoked(self) -> None:
        """An entry for a revoked config would never be served, whatever the config does today."""
        workload = self._workload
        for revocation in self._revocations:
            key, shape = key_of(revocation.config), revocation.shape
            is_news = key in self._left and (key not in self._failed_elsewhere or shape == workload.shape)
            if is_news and bars(revocation, workload):
                self._reject(key, as_failure(revocation))

    def _clear_of_revocations(self, qualified: Qualified) -> Qualified | Failure:
        """A config that another check revoked may win, once it has passed this one where it failed."""
        workload, key, lifted = self._workload, key_of(qualified.config), []
        own = [r for r in self._revocations if key_of(r.config) == key and qualified.bucket.holds(r.shape)]
        for shape in {key_of(each.shape): each.shape for each in own}.values():
            binding = [each for each in own if each.shape == shape and workload.is_bound_by(each)]
            if isinstance(passed := check_again(qualified.config, shape, workload, self._budget), Failure):
                return passed
            if binding and not passed:
                return as_failure(binding[0])
            lifted += binding
        if not lifted:
            return qualified
        self._trials.lift(lifted)
        where = words(lifted[0].shape)
        note = f"The winner was revoked at {where} by an earlier check. It passes now, and is allowed again."
        return replace(qualified, notes=[*qualified.notes, note])


def _fastest_first(times: dict[str, float]) -> dict[str, float]:
    return {key: times[key] for key in sorted(times, key=times.__getitem__)}


@dataclass(frozen=True)
class _RaceRules:
    """How many configs are timed again, for how long, and what counts as a win."""

    finalists: int
    margin: float  # How far behind the best a finalist may have been in the search.
    seconds: float
    least_gain: float


_ON_A_GPU, _ON_A_CPU = _RaceRules(8, 1.06, 0.3, 0.01), _RaceRules(6, 1.6, 1.5, 0.03)


class Race:
    """Times configs again in interleaved rounds, because the luckiest of many noisy readings must not win.

    A short `budget` shortens a race. Only the end of the whole job cancels one.
    """

    def __init__(self, workload: Workload, configs: Mapping[str, Config], budget: Budget) -> None:
        self._workload, self._configs, self._budget = workload, configs, budget
        self._rules = _ON_A_GPU if workload.processes.device.is_gpu else _ON_A_CPU
        self._rounds: dict[str, list[float]] = {}
        self.seconds = 0.0

    def __contains__(self, key: str) -> bool:
        """Whether a config has times from the latest race."""
        return key in self._rounds

    def time_us(self, key: str) -> float:
        return statistics.median(self._rounds[key])

    def finalists(self, searched_us: Mapping[str, float]) -> list[str]:
        """The configs whose times in the search, which are given fastest first, leave them a chance."""
        limit = self._rules.margin * min(searched_us.values())
        return [key for key, time_us in searched_us.items() if time_us <= limit][: self._rules.finalists]

    def run(self, keys: Sequence[str]) -> dict[str, Failure]:
        """Replaces the last race's times. Returns the failures of the configs that did not finish."""
        began, limit = time.monotonic(), max(self._budget.seconds_left, 0.0) / 3
        seconds, failures = min(self._rules.seconds, limit), {}
        rounds = self._workload.race([self._configs[key] for key in keys], seconds, limit, self._budget.whole)
        self._rounds = {} if isinstance(rounds, Failure) else dict(zip(keys, rounds, strict=True))
        for key in keys if isinstance(rounds, Failure) else ():  # One broke the race. Alone, it will show.
            config, own_s = self._configs[key], seconds / len(keys)
            request = Request(Harness.race, [config], own_s, 3 * own_s)
            if isinstance(alone := self._workload.run(config, request, self._budget.whole), Failure):
                failures[key] = alone
            else:
                self._rounds[key] = alone[0]
        self.seconds += time.monotonic() - began
        return failures

    def beats(self, key: str, other: str) -> bool:
        """Whether a config is faster by more than the noise. A gain that noise may hide gets more rounds."""
        rules, began = self._rules, time.monotonic()
        times, others = self._rounds[key], self._rounds[other]
        for _ in range(_DUELS):
            looks_real = statistics.median(others) > (1 + 3 * rules.least_gain) * statistics.median(times)
            has_time = self._budget.seconds_left > 3 * rules.seconds
            if beats(times, others, rules.least_gain) or not (looks_real and has_time):
                break
            pair = [self._configs[key], self._configs[other]]
            duel = self._workload.race(pair, rules.seconds, rules.seconds, self._budget.whole)
            if isinstance(duel, Failure):
                break
            times, others = times + duel[0], others + duel[1]
        self.seconds += time.monotonic() - began
        return beats(times, others, rules.least_gain)
