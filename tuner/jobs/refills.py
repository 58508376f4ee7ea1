"""Chooses random values for a workload's blank arguments, so that its checks can tell configs apart.

Values are kept only if the kernel takes them: the reference runs on them and some config agrees with it, or
most configs agree with each other. A constant that the kernel relies on is thus left alone.
"""

from collections.abc import Callable, Iterable, Sequence

from veritune.storage.values import Config
from veritune.tuner.budget import Budget
from veritune.tuner.checking.blanks import Choices, Fill, Fills, names_of
from veritune.tuner.failures import Failure
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.harness import Harness, Outlook

_MOST_CRASHES = 2  # Values on which so many configs hang or crash are given up.


class BlindInputs(Exception):
    """No values were found on which a wrong config would fail. The message says why, as a clause."""


def choose_fills(
    workload: Workload, voters: Sequence[Config], witnesses: Callable[[], Iterable[Config]], budget: Budget
) -> Fills | None:
    """What to refill in fresh inputs. None if the workload's own arguments show as much as those would.

    `voters` are for a kernel with no reference. `witnesses` yields configs that pass on its own arguments.
    """
    survey = workload.ask(Request(Harness.survey), budget, voters)
    if isinstance(survey, Failure):
        raise BlindInputs(f"on other values, {survey.clause}")
    if survey is None:
        return None
    chooser = _Chooser(workload, voters, witnesses, budget, survey.is_flat)
    blanks, *further = survey.stages
    chooser.add(blanks)
    for stage in further:
        if chooser.is_flat:
            kept = chooser.fills
            chooser.add(stage)
            chooser.fills = kept if chooser.is_flat else chooser.fills
    why = workload.ask(Request(Harness.why_blind, chooser.fills), budget, voters)
    if chooser.is_flat and (why := chooser.all_wrong or why):
        raise BlindInputs(why.clause if isinstance(why, Failure) else why)
    if isinstance(why, str):  # A failure says only that the kernel does not take what it was probed with.
        raise BlindInputs(why)
    if left := [path for path in blanks if path and path not in chooser.fills]:
        workload.remark(
            "It was checked on inputs of one value throughout, or on indices in order, which show few "
            f"faults: no config is right with other values in {names_of(left)}. Tune it on real data."
        )
    return chooser.fills if chooser.fills or survey.is_tuned_flat else None


class _Chooser:
    """Adds to `fills` what the kernel takes. `is_flat` describes the output on those values."""

    def __init__(
        self,
        workload: Workload,
        voters: Sequence[Config],
        witnesses: Callable[[], Iterable[Config]],
        budget: Budget,
        is_flat: bool,
    ) -> None:
        self._workload, self._voters, self._witnesses, self._budget = workload, voters, witnesses, budget
        self._refused: list[Fills] = []
        self.fills: Fills = {}
        self.is_flat = is_flat
        self.all_wrong: str | None = None  # The evidence, if the reference took values that no config did.

    def add(self, choices: Choices) -> None:
        """Tries all the arguments at once, which nearly always works, and then each by itself."""
        if not choices or self._take({path: kinds[0] for path, kinds in choices.items()}):
            return
        for path, kinds in choices.items():
            any(self._take({path: kind}) for kind in kinds)

    def _take(self, more: Fills) -> bool:
        if (fills := {**self.fills, **more}) in self._refused:
            return False
        outlook = self._workload.ask(Request(Harness.outlook, fills), self._budget, self._voters)
        # If the configs disagree on shuffled indices, the kernel most likely needs them in order.
        if outlook is Outlook.SPLIT and Fill.SHUFFLED not in more.values():
            raise BlindInputs(
                f"there is no reference, and with random values in {names_of(fills)} the configs disagree"
            )
        if outlook not in (Outlook.FLAT, Outlook.VARIED) or not (self._voters or self._has_witness(fills)):
            self._refused.append(fills)
            return False
        self.fills, self.is_flat = fills, outlook is Outlook.FLAT
        return True

    def _has_witness(self, fills: Fills) -> bool:
        failures: list[Failure] = []
        for config in self._witnesses():
            outcome = self._workload.ask(
                Request(Harness.check_refilled, config, fills), self._budget, [config]
            )
            if not isinstance(outcome, Failure):
                return True
            failures.append(outcome)
            if sum(failure.ends_child for failure in failures) == _MOST_CRASHES:
                break
        if failures:
            self.all_wrong = self.all_wrong or f"no config passes on other values ({failures[0].clause})"
        return not failures  # With no witness at all, the search will say why configs fail.
