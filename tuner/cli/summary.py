"""Prints the outcome of `tune`, `check` and `verify`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from veritune.storage.values import words
from veritune.storage.wording import counted
from veritune.tuner.cli.output import gain, microseconds, print_json, print_table, print_text, say
from veritune.tuner.jobs.results import REPRODUCE, Report, Result, Verification, quoted
from veritune.tuner.search.evaluator import Trial

_NOT_OK = ("wrong", "crashed", "timeout", "failed", "skipped")  # A trial's statuses, the worst first.
_Outcome = TypeVar("_Outcome", Result, Report)


def print_results(results: Sequence[Result], database: str, *, as_json: bool = False) -> None:
    """Prints a table of winners for each kernel and device, with an example of each kind of rejection."""
    if as_json:
        print_json([result.to_json() for result in results])
    else:
        for of_kernel in _by_kernel(results):
            for device in dict.fromkeys(result.device for result in of_kernel):
                _print_winners([result for result in of_kernel if result.device == device])
        _print_log_files(results)
        if any(result.winner is not None for result in results):
            print_text(f"Stored in {database}.")
    _print_first_error(results)


def print_reports(reports: Sequence[Report], *, as_json: bool = False) -> None:
    """Prints how many configs of each workload passed `check`, and every rejection."""
    if as_json:
        print_json([report.to_json() for report in reports])
    else:
        for of_kernel in _by_kernel(reports):
            for label, report in zip(_labels(of_kernel), of_kernel, strict=True):
                counts = Counter[str](trial.status for trial in report.trials)
                tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("ok", *_NOT_OK) if counts[kind])
                print_text(f"{report.kernel} {label}: {tally or 'nothing checked'}")
                for trial in report.rejected:
                    _print_rejection(f"{trial.status}:", trial)
            _print_notes(of_kernel)
        _print_log_files(reports)
    _print_first_error([report for report in reports if not report.passed])


def print_verifications(found: Sequence[Verification], *, as_json: bool = False) -> None:
    """Prints a row for each entry that `verify` checked, then the reasons, then what to do next."""
    if as_json:
        print_json([each.to_json() for each in found])
    if as_json or not found:
        return
    rows = [
        [
            *(words(each.shape), (each.stored or each.entry).dtype or "-", words(each.config), each.status),
            *(microseconds(each.time_us), gain(each.default_us, each.time_us)),
        ]
        for each in found
    ]
    print_table(["shape", "dtype", "config", "status", "time", "vs default"], rows)
    for reason in dict.fromkeys(each.reason for each in found if each.reason):
        concerned = [words(each.shape) or "no sizes" for each in found if each.reason == reason]
        lead = "" if len(concerned) == len(found) > 1 else f"{'; '.join(concerned)}: "
        print_text(lead + reason.replace(REPRODUCE, "\n    "))
    counts = Counter(each.status for each in found)
    advice = " To fix that, run verify without --check." if counts["stale"] or counts["wrong"] else ""
    advice += " Tune the shapes that were rejected." if counts["revoked"] or counts["failed"] else ""
    if found[0].entry.kind == "revocation":
        advice = " Tune again, and the configs that are lifted can win." if counts["lifted"] else ""
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + f".{advice}")


def print_workloads(workloads: Sequence[Mapping[str, Any]]) -> None:
    """Prints the table of --dry-run."""
    rows = [[each["kernel"], words(each["shape"]), each["dtype"], each["from"] or "-"] for each in workloads]
    print_table(["kernel", "shape", "dtype", "from"], rows)
    say(f"{counted(len(rows), 'workload')}. Nothing was run.")


def _by_kernel(outcomes: Sequence[_Outcome]) -> list[list[_Outcome]]:
    kernels = dict.fromkeys(outcome.kernel for outcome in outcomes)
    return [[outcome for outcome in outcomes if outcome.kernel == kernel] for kernel in kernels]


def _dtypes(outcomes: Sequence[Result | Report]) -> list[str]:
    return sorted({outcome.dtype for outcome in outcomes if outcome.dtype})


def _labels(outcomes: Sequence[Result | Report]) -> list[str]:
    """Names each workload by its shape, and also by its dtype if there are several dtypes."""
    is_mixed = len(_dtypes(outcomes)) > 1
    return [words(each.shape) + (f" {each.dtype}" if is_mixed and each.dtype else "") for each in outcomes]


def _print_winners(results: Sequence[Result]) -> None:
    print_text(f"\n{results[0].kernel}, {', '.join([*_dtypes(results), results[0].device])}")
    rows = [
        [
            *(label, words(result.winner) if result.winner is not None else "none"),
            *(microseconds(result.time_us), gain(result.default_us, result.time_us)),
            *(gain(result.reference_us, result.time_us), str(len(result.trials))),
        ]
        for label, result in zip(_labels(results), results, strict=True)
    ]
    print_table(["shape", "winner", "time", "vs default", "vs reference", "trials"], rows)
    trials = [trial for result in results for trial in result.trials]
    examples = []
    for kind in _NOT_OK:
        if of_kind := [trial for trial in trials if trial.status == kind]:
            _print_rejection(f"{len(of_kind)} {kind}{', such as' if len(of_kind) > 1 else ':'}", of_kind[0])
            examples.append(of_kind[0])
    _print_notes(results, examples)


def _print_rejection(lead: str, trial: Trial) -> None:
    evidence, _, command = str(trial.reason).partition(REPRODUCE)
    print_text(f"{lead} {words(trial.config)}: {evidence}" + (f"\n    {command}" if command else ""))


def _print_notes(outcomes: Sequence[Result | Report], printed: Sequence[Trial] = ()) -> None:
    """Prints each note once, without the rejections in it that have been `printed` already."""
    labelled = list(zip(_labels(outcomes), outcomes, strict=True))
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        concerned = [label for label, outcome in labelled if note in outcome.notes]
        for trial in printed:
            note = note.replace(f" {quoted(trial)}", "")
        print_text(note if len(concerned) == len(outcomes) else f"{'; '.join(concerned)}: {note}")


def _print_log_files(outcomes: Sequence[Result | Report]) -> None:
    for log in dict.fromkeys(Path(outcome.log) for outcome in outcomes if outcome.log):
        if log.exists() and log.stat().st_size:
            print(f"The child processes' output is in {log}.")


def _print_first_error(outcomes: Sequence[Result | Report]) -> None:
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        say(f"The first error:\n{error.rstrip()}")
