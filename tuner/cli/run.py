"""`veritune run`: runs a program with its `triton.autotune` kernels served or tuned by veritune.

A `sitecustomize` on PYTHONPATH installs veritune in each of the program's Python processes. They append
what happens to an event log, which is summarised here when the program ends.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import summed
from veritune.storage.records import now
from veritune.storage.selection import Selection
from veritune.storage.wording import counted, listing
from veritune.tuner.autotune import event_log
from veritune.tuner.cli.arguments import Db, given_flags
from veritune.tuner.cli.output import say

# Options after the program's name are the program's own, with or without a `--` before it.
CONTEXT = {"allow_interspersed_args": False}
_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SET_PARENT_DEATH_SIGNAL = 1
_HEADINGS = {
    "tuned": "tuned",
    "renewed": "renewed",
    "rejected": "rejected",
    "unverified": "could not verify",
    "missed": "no entry for",
    "left": "left to Triton",
}
_VARIANTS = "sets of dtypes, layouts or flags"
_SHOWN_MISSES = 3  # for each kernel


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="The program and its arguments.")],
    tune: Annotated[bool, Option("--tune", help="Tune keys with no entry, and renew stale ones.")] = False,
    retune: Annotated[bool, Option("--retune", help="Tune those that have one too.")] = False,
    trials: Annotated[int | None, Option(help="Configs for each key.")] = None,
    seconds: Annotated[float | None, Option(help="A limit for each key.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds for one compile or one run.")] = None,
    db: Db = None,
) -> None:
    """Run a program with its triton.autotune kernels served, or tuned, by veritune."""
    options: dict[str, Any] = {"trials": trials, "seconds": seconds, "timeout": timeout}
    if is_tuning := tune or retune:
        given_flags(options)
        Database(db).add([])  # Fail now if the database cannot be written.
    elif given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"--{given[0]} is for tuning. Add --tune, or leave it out.")
    settings.on_miss()  # Report a bad VERITUNE_ON_MISS once, here, and not in each process.
    boot = Path(event_log.__file__).with_name("boot")
    with tempfile.NamedTemporaryFile(prefix="veritune-run-") as file:
        environment = os.environ | {
            **event_log.environment(Path(file.name), options | {"retune": retune} if is_tuning else None),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(boot), os.environ.get("PYTHONPATH")])),
        }
        if named := db or settings.database():  # Pass an absolute path: the program may change its folder.
            store = Database(named).store
            environment["VERITUNE_DB"] = named if hasattr(store, "server") else store.name
        began = now()
        status = _wait_for(command, environment)
        with contextlib.suppress(OSError):  # After a hangup there is nowhere to print.
            for line in summary(list(event_log.read(Path(file.name)))):
                say(line)
            if is_tuning:
                _advise_on_declared_misses(db, began)
    _end_as(status)


def _advise_on_declared_misses(db: str | None, began: str) -> None:
    """Names the `vt.tunable` kernels that missed during the run, because --tune does not tune those."""
    with contextlib.suppress(DatabaseError):
        missed = [each.last for each in summed(Database(db), Selection()) if not each.is_tuned]
        if names := sorted({miss.scope.kernel for miss in missed if miss.created >= began and miss.address}):
            say(f"  not tuned, as declared with vt.tunable: {listing(names)}. Run `veritune tune --misses`.")


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Runs the program, passes signals on to it, and returns its status. It dies if this process does."""
    import ctypes

    def in_child() -> None:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    awaited = _FORWARDED | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)
    except OSError as error:
        raise InputError(f'The command "{command[0]}" cannot be run: {error.strerror}.') from None
    while child.poll() is None:
        received = signal.sigtimedwait(awaited, 1.0)
        # A signal from the terminal, such as Ctrl-C, has no sender, and has already reached the program.
        if received and received.si_signo != signal.SIGCHLD and received.si_pid:
            child.send_signal(received.si_signo)
    return child.returncode


def _end_as(status: int) -> NoReturn:
    """Ends this process as the program ended: with its exit status, or by the same signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def summary(events: list[event_log.Event]) -> list[str]:
    """Returns a line of totals, then what happened to each kernel's keys, then the notes."""
    events = list(dict.fromkeys(events))
    if not events:
        return ["veritune: no triton.autotune kernel was launched."]

    def keys(kind: str) -> set[str]:
        return {event.identity for event in events if event.kind == kind}

    unverified = keys("unverified")
    events = [e for e in events if e.kind != "missed" or e.identity not in unverified]
    totals = {
        "tuned": keys("tuned"),
        "renewed": keys("renewed"),
        "served": keys("served") - keys("tuned") - keys("renewed"),
        "without an entry": keys("missed") | unverified,
        "left to Triton": {event.kernel for event in events if event.kind == "left"},
    }
    counts = [f"{len(found)} {label}" for label, found in totals.items() if found or label != "renewed"]
    kernels = counted(len({event.kernel for event in events}), "autotuned kernel")
    lines = [f"veritune: {kernels}; keys: {', '.join(counts)}."]
    for kind, heading in _HEADINGS.items():
        texts = defaultdict(list)
        for event in (event for event in events if event.kind == kind):
            texts[event.kernel].append(event.text)
        for kernel, each in texts.items():
            said = [text if n == 1 else f"{text} (with {n} {_VARIANTS})" for text, n in Counter(each).items()]
            shown = said[:_SHOWN_MISSES] if kind == "missed" else said
            lines += [f"  {heading} {kernel}: {text or 'its one key'}" for text in shown]
            if len(said) > len(shown):
                lines.append(f"  {heading} {kernel}: {len(said) - len(shown)} more keys")
    notes = defaultdict(list)
    for event in (event for event in events if event.kind == "note"):
        notes[event.text].append(event.kernel)
    lines += [f"  note on {', '.join(names)}: {text}" for text, names in notes.items()]
    if keys("missed"):
        lines.append("  Run the same command with --tune to tune what has no entry.")
    return lines
