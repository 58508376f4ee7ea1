"""What a job's command prints when it ends."""

from collections.abc import Sequence
from pathlib import Path

from veritune.storage.values import words
from veritune.tuner.cli.output import gain, microseconds, plain, print_table, say
from veritune.tuner.jobs.results import REPRODUCE, Report, Result
from veritune.tuner.search.evaluator import Trial

_KINDS = ("wrong", "crashed", "timeout", "failed", "skipped")


def print_results(results: Sequence[Result], database: str) -> None:
    if not results:
        return
    dtypes = sorted({result.dtype for result in results if result.dtype})
    print(plain(f"\n{results[0].kernel}, {', '.join([*dtypes, results[0].device])}"))
    rows = [
        [
            *(words(result.shape), words(result.winner) if result.winner is not None else "none"),
            *(microseconds(result.time_us), gain(result.default_us, result.time_us)),
            *(gain(result.reference_us, result.time_us), str(len(result.trials))),
        ]
        for result in results
    ]
    print_table(["shape", "winner", "time", "vs default", "vs reference", "trials"], rows)
    trials = [trial for result in results for trial in result.trials]
    for kind in _KINDS:
        if of_kind := [trial for trial in trials if trial.status == kind]:
            _print_rejection(f"{len(of_kind)} {kind}{', such as' if len(of_kind) > 1 else ':'}", of_kind[0])
    _print_notes(results)
    if any(result.winner is not None for result in results):
        print(plain(f"Stored in {database}."))


def print_reports(reports: Sequence[Report]) -> None:
    for report in reports:
        counts = {kind: sum(trial.status == kind for trial in report.trials) for kind in ("ok", *_KINDS)}
        tally = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        print(plain(f"{report.kernel} {words(report.shape)}: {tally or 'nothing checked'}"))
        for trial in report.rejected:
            _print_rejection(f"{trial.status}:", trial)
    _print_notes(reports)


def print_first_error(outcomes: Sequence[Result | Report]) -> None:
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        say(f"The first error:\n{error.rstrip()}")


def record(results: Sequence[Result], path: Path) -> None:
    from veritune.storage.formats.recording_csv import write_recording

    for result in (result for result in results if result.trials):
        sizes = "x".join(str(size).replace("/", "-") for size in result.shape.values())
        file = path if len(results) == 1 else path.with_name(f"{path.stem}_{sizes}{path.suffix}")
        write_recording(file, result.trials)
        say(f"Recorded {len(result.trials)} trials in {file}.")


def _print_rejection(lead: str, trial: Trial) -> None:
    evidence, _, command = str(trial.reason).partition(REPRODUCE)
    print(plain(f"{lead} {words(trial.config)}: {evidence}" + (f"\n    {command}" if command else "")))


def _print_notes(outcomes: Sequence[Result | Report]) -> None:
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        concerned = [words(outcome.shape) for outcome in outcomes if note in outcome.notes]
        print(plain(note if len(concerned) == len(outcomes) else f"{'; '.join(concerned)}: {note}"))
    log = Path(outcomes[0].log) if outcomes and outcomes[0].log else None
    if log and log.exists() and log.stat().st_size:
        print(f"The workers' and compilers' output is in {log}.")
