"""`tune --misses`. A database is shared, so nothing in it decides what is imported."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from veritune.storage.errors import InputError
from veritune.storage.wording import counted
from veritune.tuner.cli.misses import print_misses
from veritune.tuner.cli.output import print_json, say, stdout_to_stderr
from veritune.tuner.lookup import cures

if TYPE_CHECKING:
    from veritune.storage.misses import Missed
    from veritune.tuner.jobs.missed import MissTuner
    from veritune.tuner.lookup.kernel import Kernel


def tune_misses(address: str | None, db: str | None, dry_run: bool, as_json: bool, **flags: Any) -> int:
    """Gives the exit status."""
    from veritune.storage.database import Database
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.workers.spawner import prestart

    flags = {name: value for name, value in flags.items() if value is not None}
    if "," in flags.get("dtype", ""):
        raise InputError("With --misses, --dtype chooses one dtype's. Leave it out for all.")
    Options(**flags)
    database = Database(db)
    database.store.read([])
    if not dry_run:
        prestart()
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.progress import progress_line
    from veritune.tuner.jobs.results import Interrupted

    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.jobs.missed import MissTuner

        tuner, status = MissTuner(database, Options(**flags, progress=progress)), 0
        chosen, notes = _choose(address, tuner)
        try:
            for kernel, missed in () if dry_run else chosen:
                tuner.tune(kernel, missed)
        except KeyboardInterrupt as interrupt:
            status, tuner.results = (
                130,
                interrupt.results if isinstance(interrupt, Interrupted) else tuner.results,
            )
    listed = [each for _, missed in chosen for each in missed]
    if as_json:
        print_json([each.to_json() for each in (listed if dry_run else tuner.results)])
    elif dry_run and listed:
        print_misses(listed)
    elif tuner.results:
        summary.print_results(tuner.results, database.store.name)
    summary.print_first_error(tuner.results)
    lines = [*tuner.left, *notes]
    if not (lines or tuner.results or status or (dry_run and listed)):
        lines = [f"There are no misses to tune in {database.store.name}."]
    for line in lines:
        say(line)
    return status or int(bool(tuner.left) or any(result.winner is None for result in tuner.results))


def _choose(
    address: str | None, tuner: "MissTuner"
) -> tuple[list[tuple["Kernel", list["Missed"]]], list[str]]:
    """The misses to tune here, by kernel, and what to say of the rest."""
    from veritune.tuner.cli.loading import kernel_of_miss, load_kernel

    named = None if address is None else load_kernel(address)
    chosen, notes = defaultdict(list), Counter[str]()
    for missed in tuner.waiting(named.name if named else None):
        miss = missed.last
        kernel = kernel_of_miss(miss, named)
        if not tuner.is_for_this_device(missed):
            notes[f"{miss.scope.kernel} has {{}} on {miss.scope.device}. Run this there."] += 1
        elif kernel is not None:
            chosen[kernel].append(missed)
        else:
            notes[_advice(missed)] += 1
    return list(chosen.items()), [
        note.replace("{}", counted(n, "missed shape"), 1) for note, n in notes.items()
    ]


def _advice(missed: "Missed") -> str:
    name = missed.last.scope.kernel
    if cures.is_autotuned(missed.last):
        return f"{name} has {{}}. Run its program under `veritune run --tune`, or within vt.tuning()."
    return f"{name} has {{}}, and is not built in. If you trust its code, run: {cures.for_miss(missed.last)}"
