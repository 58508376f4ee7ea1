"""What a job's command prints when it ends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from veritune.storage.values import words
from veritune.storage.wording import counted
from veritune.tuner.cli.output import gain, microseconds, plain, print_table, say
from veritune.tuner.jobs.results import REPRODUCE, Report, Result, quoted
from veritune.tuner.search.evaluator import Trial

_KINDS = ("wrong", "crashed", "timeout", "failed", "skipped")
_O = TypeVar("_O", Result, Report)


def print_workloads(workloads: Sequence[Mapping[str, Any]]) -> None:
    rows = [[each["kernel"], words(each["shape"]), each["dtype"], each["from"] or "-"] for each in workloads]
    print_table(["kernel", "shape", "dtype", "from"], rows)
    say(f"{counted(len(rows), 'workload')}. Nothing was run.")


def print_results(results: Sequence[Result], database: str) -> None:
    for of_kernel in _by_kernel(results):
        for device in dict.fromkeys(result.device for result in of_kernel):
            _print_kernel([result for result in of_kernel if result.device == device])
    _print_log(results)
    if any(result.winner is not None for result in results):
        print(plain(f"Stored in {database}."))


def _by_kernel(outcomes: Sequence[_O]) -> list[list[_O]]:
    kernels = dict.fromkeys(outcome.kernel for outcome in outcomes)
    return [[outcome for outcome in outcomes if outcome.kernel == kernel] for kernel in kernels]


def _dtypes(outcomes: Sequence[Result | Report]) -> list[str]:
    return sorted({outcome.dtype for outcome in outcomes if outcome.dtype})


def _labels(outcomes: Sequence[Result | Report]) -> list[str]:
    """Each one's shape, and its dtype where they differ."""
    is_mixed = len(_dtypes(outcomes)) > 1
    return [words(each.shape) + (f" {each.dtype}" if is_mixed and each.dtype else "") for each in outcomes]


def _print_kernel(results: Sequence[Result]) -> None:
    print(plain(f"\n{results[0].kernel}, {', '.join([*_dtypes(results), results[0].device])}"))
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
    shown = []
    for kind in _KINDS:
        if of_kind := [trial for trial in trials if trial.status == kind]:
            _print_rejection(f"{len(of_kind)} {kind}{', such as' if len(of_kind) > 1 else ':'}", of_kind[0])
            shown.append(of_kind[0])
    _print_notes(results, shown)


def print_reports(reports: Sequence[Report]) -> None:
    for of_kernel in _by_kernel(reports):
        for label, report in zip(_labels(of_kernel), of_kernel, strict=True):
            counts = {kind: sum(trial.status == kind for trial in report.trials) for kind in ("ok", *_KINDS)}
            tally = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
            print(plain(f"{report.kernel} {label}: {tally or 'nothing checked'}"))
            for trial in report.rejected:
                _print_rejection(f"{trial.status}:", trial)
        _print_notes(of_kernel)
    _print_log(reports)


def print_first_error(outcomes: Sequence[Result | Report]) -> None:
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        say(f"The first error:\n{error.rstrip()}")


def record(results: Sequence[Result], path: Path) -> None:
    from veritune.storage.formats.recording import write_recording

    has_kernels, has_dtypes = len(_by_kernel(results)) > 1, len(_dtypes(results)) > 1
    for result in (result for result in results if result.trials):
        sizes = "x".join(map(str, result.shape.values()))
        parts = [path.stem, has_kernels and result.kernel, sizes, has_dtypes and result.dtype]
        name = "_".join(part for part in parts if part).replace("/", "-")
        file = path if len(results) == 1 else path.with_name(f"{name}{path.suffix}")
        write_recording(file, result.trials)
        say(f"Recorded {len(result.trials)} trials in {file}.")


def _print_rejection(lead: str, trial: Trial) -> None:
    evidence, _, command = str(trial.reason).partition(REPRODUCE)
    print(plain(f"{lead} {words(trial.config)}: {evidence}" + (f"\n    {command}" if command else "")))


def _print_notes(outcomes: Sequence[Result | Report], shown: Sequence[Trial] = ()) -> None:
    """Less the rejections that have been `shown`."""
    labelled = list(zip(_labels(outcomes), outcomes, strict=True))
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        concerned = [label for label, outcome in labelled if note in outcome.notes]
        for trial in shown:
            note = note.replace(f" {quoted(trial)}", "")
        print(plain(note if len(concerned) == len(outcomes) else f"{'; '.join(concerned)}: {note}"))


def _print_log(outcomes: Sequence[Result | Report]) -> None:
    for log in dict.fromkeys(Path(outcome.log) for outcome in outcomes if outcome.log):
        if log.exists() and log.stat().st_size:
            print(f"The child processes' output is in {log}.")
