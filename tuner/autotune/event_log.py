"""How `veritune run` and its program's processes talk to each other. This imports nothing slow.

The command puts its instructions in an environment variable. Each process appends an event to a shared
file whenever it serves, tunes or skips a kernel, and the command summarises that file at the end. What
changes on every launch is counted in a tally: memory that is mapped from a file, so that a count costs no
system call, and outlives a process that is killed.
"""

import contextlib
import functools
import json
import mmap
import os
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from veritune.storage import settings

Mode = Literal["serve", "tune", "check", "profile"]
# What became of a key. Of several, the first in this order holds. docs/autotune-rules.md lists them.
KeyStatus = Literal[
    "wrong", "passed", "unchecked", "tuned", "renewed", "unverified", "deferred", "served", "skipped", "left",
    "missed", "single", "unfinished",
]  # fmt: skip
Kind = (
    KeyStatus
    | Literal[
        "launched",  # A key was launched. Its facts are the shape, the config, a launch's time and a tally.
        "spent",  # Time went into tuning or checking a key.
        "rejected",
        "note",
        "profiled",  # The profiler has seen a kernel of any kind, and has a tally for it.
        "jit",  # Triton has loaded a kernel. The facts say whether a declared kernel launched it.
    ]
)

_LOG = "events"
_TALLY = struct.Struct("2q")
_TALLIES_IN_A_FILE = 1024


class Event(NamedTuple):
    """Something that happened to a kernel. `identity` says at which key, if it concerns only one."""

    kernel: str
    kind: Kind
    text: str
    identity: str
    facts: Mapping[str, Any] = {}


class Tally(NamedTuple):
    """`counts` are launches, then nanoseconds. `place` is where `read_tally` finds them, if it can."""

    counts: memoryview
    place: tuple[str, int] | None = None


def environment(folder: Path, mode: Mode, options: dict[str, Any], began: str) -> dict[str, str]:
    """Starts a log in `folder`, and returns the variable to set. `options` are arguments of `vt.tuning`."""
    (log := folder / _LOG).touch()
    # The program may have another release of veritune installed, so "journal" and "tuning" must not change.
    instructions = {"journal": str(log), "tuning": options if mode == "tune" else None}
    added = {"mode": mode, "options": options, "in": str(folder), "began": began}
    return {"VERITUNE_RUN": json.dumps(instructions | added)}


def read(folder: Path) -> Iterator[Event]:
    """Each event once, however many processes wrote it."""
    for line in dict.fromkeys((folder / _LOG).read_text().splitlines()):
        with contextlib.suppress(ValueError, TypeError):  # A full disk may have cut the line short.
            yield Event(*json.loads(line))


def read_tally(place: tuple[str, int] | None) -> tuple[int, int]:
    if place is None:
        return 0, 0
    with open(place[0], "rb") as file:
        return _TALLY.unpack(os.pread(file.fileno(), _TALLY.size, place[1]))


def is_enabled() -> bool:
    return settings.run_instructions() is not None and not settings.is_child()


def mode() -> Mode | None:
    """What `veritune run` asks of this process, or None if it is not part of such a run."""
    return _instructions().get("mode", "tune" if options() else "serve") if is_enabled() else None


def options() -> dict[str, Any]:
    """The arguments of `vt.tuning` for this whole process, under --tune or --check."""
    return _instructions().get("options") or _instructions().get("tuning") or {}


def began() -> str | None:
    """When `veritune run` started its program, as a record's `created` would have it."""
    return _instructions().get("began")


def record(kernel: str, kind: Kind, text: str = "", identity: str = "", **facts: Any) -> None:
    """Tells `veritune run` of an event. In a process that it did not start, this does nothing."""
    if is_enabled():
        _append(json.dumps([kernel, kind, text, identity, *([facts] if facts else [])]))


def so_far() -> list[Event]:
    """What all the processes of this run have recorded."""
    with contextlib.suppress(OSError):
        return list(read(Path(_instructions()["in"])))
    return []


def new_tally() -> Tally:
    """Counts that `veritune run` can read at any time. Outside a run, they are the process's own."""
    if not _spare_tallies and is_enabled() and (folder := _instructions().get("in")):
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            # Real zeros, not a hole: on a full disk, the first count into a hole would be a SIGBUS.
            file.write(bytes(_TALLY.size * _TALLIES_IN_A_FILE))
            file.flush()
            memory = memoryview(mmap.mmap(file.fileno(), 0))
            for at in range(0, len(memory), _TALLY.size):
                _spare_tallies.append(Tally(memory[at : at + _TALLY.size].cast("q"), (file.name, at)))
    try:
        return _spare_tallies.pop()
    except IndexError:
        return Tally(memoryview(bytearray(_TALLY.size)).cast("q"))


_spare_tallies: list[Tally] = []
os.register_at_fork(after_in_child=_spare_tallies.clear)  # The parent will hand those out.


@functools.lru_cache(maxsize=4096)  # An event that repeats is written only once.
def _append(line: str) -> None:
    """Makes one unbuffered write, because the process may be killed, and others write at the same time."""
    with contextlib.suppress(OSError):  # A daemon may outlive the command, which deletes the file.
        handle = os.open(_instructions()["journal"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(handle, f"{line}\n".encode())
        finally:
            os.close(handle)


def _instructions() -> dict[str, Any]:
    return json.loads(settings.run_instructions() or "{}")  # type: ignore[no-any-return]
