"""What `veritune run` asks of the processes of its command, and what they tell it. Imports nothing slow."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from veritune.storage import settings

VARIABLE = "VERITUNE_RUN"
Kind = Literal["served", "missed", "single", "tuned", "renewed", "unverified", "rejected", "note", "left"]
_REMEMBERED = 4096


class Event(NamedTuple):
    kernel: str
    kind: Kind
    text: str
    identity: str


_written: set[Event] = set()


def orders(journal: Path, tuning: dict[str, Any] | None) -> str:
    """The value of the variable. `tuning` holds the arguments of `vt.tuning`, or is None to serve."""
    return json.dumps({"journal": str(journal), "tuning": tuning})


def _orders() -> dict[str, Any]:
    return json.loads(os.environ.get(VARIABLE) or "{}")  # type: ignore[no-any-return]


def tuning_options() -> dict[str, Any] | None:
    return _orders().get("tuning")


def is_kept() -> bool:
    return bool(os.environ.get(VARIABLE)) and not settings.is_child()


def note(kernel: str, kind: Kind, text: str = "", identity: str = "") -> None:
    """Written at once, in one piece: a process may be killed, and several write side by side."""
    event = Event(kernel, kind, text, identity)
    if not is_kept() or event in _written:
        return
    if len(_written) >= _REMEMBERED:
        _written.clear()
    _written.add(event)
    with contextlib.suppress(OSError):  # A daemon may outlive the command, and the file with it.
        handle = os.open(_orders()["journal"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(handle, f"{json.dumps(event)}\n".encode())
        finally:
            os.close(handle)


def read(journal: Path) -> Iterator[Event]:
    for line in journal.read_text().splitlines():
        with contextlib.suppress(ValueError, TypeError):  # A line that a full disk cut short.
            yield Event(*json.loads(line))
