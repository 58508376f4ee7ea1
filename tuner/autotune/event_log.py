"""How `veritune run` and its program's processes talk to each other. This imports nothing slow.

The command puts its instructions in an environment variable. Each process appends an event to a shared
file whenever it serves, tunes or skips a kernel, and the command summarises that file at the end.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from veritune.storage import settings

# "single" is a kernel with only one config, and "left" is one that is left to Triton's own tuner.
Kind = Literal["served", "missed", "single", "tuned", "renewed", "unverified", "rejected", "note", "left"]


class Event(NamedTuple):
    """Something that happened to a kernel. `identity` says at which key, if it concerns only one."""

    kernel: str
    kind: Kind
    text: str
    identity: str


def environment(log: Path, tuning: dict[str, Any] | None) -> dict[str, str]:
    """The variable to set for the program. `tuning` has the arguments of `vt.tuning`, or is None to serve."""
    # The program may have another release of veritune installed, so these keys must not change.
    return {"VERITUNE_RUN": json.dumps({"journal": str(log), "tuning": tuning})}


def read(log: Path) -> Iterator[Event]:
    for line in log.read_text().splitlines():
        with contextlib.suppress(ValueError, TypeError):  # A full disk may have cut the line short.
            yield Event(*json.loads(line))


def tuning_options() -> dict[str, Any] | None:
    """The arguments of `vt.tuning` for this whole process, if it runs under `veritune run --tune`."""
    return _instructions().get("tuning")


def is_enabled() -> bool:
    return settings.run_instructions() is not None and not settings.is_child()


def record(kernel: str, kind: Kind, text: str = "", identity: str = "") -> None:
    """Tells `veritune run` of an event. In a process that it did not start, this does nothing."""
    if is_enabled():
        _append(Event(kernel, kind, text, identity))


@functools.lru_cache(maxsize=4096)  # An event that repeats is written only once.
def _append(event: Event) -> None:
    """Makes one unbuffered write, because the process may be killed, and others write at the same time."""
    with contextlib.suppress(OSError):  # A daemon may outlive the command, which deletes the file.
        handle = os.open(_instructions()["journal"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(handle, f"{json.dumps(event)}\n".encode())
        finally:
            os.close(handle)


def _instructions() -> dict[str, Any]:
    return json.loads(settings.run_instructions() or "{}")  # type: ignore[no-any-return]
