"""`veritune run`: runs a program with its `triton.autotune` kernels served, tuned or checked by veritune.

A `sitecustomize` on PYTHONPATH installs veritune in each of the program's Python processes. They append
what happens to an event log, which is summarised when the program ends, however it ends.
"""

import contextlib
import glob
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import summed
from veritune.storage.records import now
from veritune.storage.selection import Selection
from veritune.storage.wording import listing
from veritune.tuner.autotune import event_log
from veritune.tuner.autotune.block import KernelFilter, check_budget
from veritune.tuner.cli import run_profile, run_results, run_summary
from veritune.tuner.cli.arguments import Db, Force, Timeout, given_flags
from veritune.tuner.cli.output import say

# Options after the program's name are the program's own, with or without a `--` before it.
CONTEXT = {"allow_interspersed_args": False}
_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SET_PARENT_DEATH_SIGNAL = 1
# The modes in which each option has a meaning.
_MODES = {name: ["tune"] for name in ("budget", "trials", "seconds")}
_MODES |= {name: ["tune", "check"] for name in ("only", "skip", "timeout")}


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="The program and its arguments.")],
    tune: Annotated[
        bool, Option("--tune", help="Tune the keys that have no entry, and check stale entries again.")
    ] = False,
    retune: Annotated[
        bool, Option("--retune", help="Like --tune, but also tune the keys that have an entry.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Check every config, store nothing, and exit with 1 if one is wrong.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="List all of the program's kernels by their GPU time.")
    ] = False,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="With --tune: a time limit for all the tuning.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Tune or check only the kernels whose names match. May be repeated."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Do not tune or check the kernels whose names match. May be repeated."),
    ] = None,
    trials: Annotated[int | None, Option(help="With --tune: how many configs to try for each key.")] = None,
    seconds: Annotated[
        float | None, Option(help="With --tune: a time limit for each key, in seconds.")
    ] = None,
    timeout: Timeout = None,
    results: Annotated[
        Path | None, Option(metavar="FILE", help="Write the outcome for each key to a JSON file.")
    ] = None,
    force: Force = False,
    db: Db = None,
) -> None:
    """Run a program, and serve or tune its triton.autotune kernels.

    The program needs no changes. With no options, its kernels run their stored winners and nothing is tuned.
    A key is one set of values of a kernel's `key` arguments. The exit status is the program's own.

    Example: `veritune run --tune -- python train.py`
    """
    limits = {"trials": trials, "seconds": seconds, "timeout": timeout}
    given = limits | {"budget": budget, "only": only or None, "skip": skip or None}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    mode = _mode({"tune": tune or retune, "check": check, "profile": profile}, options)
    kernels = KernelFilter(only, skip)
    check_budget(budget)
    given_flags(limits)
    settings.on_miss()  # Report a bad VERITUNE_ON_MISS once, here, and not in each process.
    if results is not None:
        run_results.refuse_foreign_file(results, Database(db).store.name, force=force)
    if mode == "tune":
        options["retune"] = retune
        Database(db).add([])  # Fail now if the database cannot be written.

    with tempfile.TemporaryDirectory(prefix="veritune-run-", ignore_cleanup_errors=True) as name:
        folder, began = Path(name), now()
        instructions = event_log.environment(folder, mode, options, began)
        status = _wait_for(command, _environment(mode, db) | instructions)
        events = list(event_log.read(folder))
        keys = run_results.key_results(events, mode)
        wrong = [*dict.fromkeys(key.kernel for key in keys if key.status == "wrong")]
        with contextlib.suppress(OSError):  # After a hangup there is nowhere to print.
            if mode == "profile":
                run_profile.print_profile(keys, events)
            else:
                run_summary.print_summary(keys, events, mode)
            for sentence in kernels.misspelt({key.kernel for key in keys}):
                say(f"warning: {sentence}")
            if mode == "tune":
                _advise_on_declared_misses(db, began)
            if wrong:
                say(f"Reproduce with: {_command_to_reproduce(wrong, timeout, command)}")
    status = status or int(bool(wrong))
    if results is not None:
        try:  # The program may have made a file of that name.
            run_results.refuse_foreign_file(results, Database(db).store.name, force=force)
            run_results.write(results, keys)
        except InputError as error:
            say(f"error: {error}")
            status = status or 2
    _end_as(status)


def _mode(flags: dict[event_log.Mode, bool], options: dict[str, Any]) -> event_log.Mode:
    """The one mode that the flags ask for. It must have a use for each of the options."""
    modes = [mode for mode, is_given in flags.items() if is_given] or ["serve"]
    if len(modes) > 1:
        raise InputError(f"{listing(f'--{mode}' for mode in modes)} do not go together. Run one at a time.")
    for name in (name for name in options if modes[0] not in _MODES[name]):
        needed = " or ".join(f"--{mode}" for mode in _MODES[name])
        way_out = f"Add {needed}, or leave it out" if modes == ["serve"] else f"Leave it out of --{modes[0]}"
        raise InputError(f"--{name} is for {needed}. {way_out}.")
    return modes[0]


def _environment(mode: event_log.Mode, db: str | None) -> dict[str, str]:
    boot = Path(event_log.__file__).with_name("boot")
    path = os.pathsep.join(filter(None, [str(boot), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    if named := db or settings.database():  # Pass an absolute path: the program may change its folder.
        store = Database(named).store
        environment["VERITUNE_DB"] = named if hasattr(store, "server") else store.name
    if mode in ("check", "profile"):  # These store nothing, and a miss is no news to them.
        environment = {"VERITUNE_ON_MISS": "default"} | environment | {"VERITUNE_RECORD_MISSES": "0"}
    if mode == "profile":  # Otherwise torch's profiler prints two lines for each of its windows.
        environment.setdefault("KINETO_LOG_LEVEL", "6")
    return environment


def _command_to_reproduce(kernels: list[str], timeout: float | None, command: list[str]) -> str:
    """One command for all the kernels: one that is not checked might crash the program before the next."""
    options = [word for kernel in kernels for word in ("--only", glob.escape(kernel))]
    options += [] if timeout is None else ["--timeout", f"{timeout:g}"]
    return shlex.join(["veritune", "run", "--check", *options, "--", *command])


def _advise_on_declared_misses(db: str | None, began: str) -> None:
    """Names the `vt.tunable` kernels that missed during the run, because --tune does not tune those."""
    with contextlib.suppress(DatabaseError):
        missed = [each.last for each in summed(Database(db), Selection()) if not each.is_tuned]
        if names := sorted({miss.scope.kernel for miss in missed if miss.created >= began and miss.address}):
            say(f"Not tuned, as declared with vt.tunable: {listing(names)}. Run `veritune tune --misses`.")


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
