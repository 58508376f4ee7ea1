"""Works out from a run's event log what became of each key, and writes that for `--results`."""

import json
import os
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.tuner.autotune import event_log
from veritune.tuner.autotune.event_log import Event, KeyStatus

_STATUSES: tuple[KeyStatus, ...] = typing.get_args(KeyStatus)
_STARTS_RESULTS = re.compile(r'\s*\[\s*(\]\s*$|\{\s*"kernel":[^{]*"shape":\s*\{[^{}]*\},\s*"status":)')


@dataclass
class KeyResult:
    """What became of one key, over all the processes of a run.

    Attributes:
        config, binary: The config that ran last, and the kernel's name in a profile.
        texts: What was said with each status that the key had.
        gpu_us: Its launches, each at the time of one. None if no time is known.
        seconds: The time that went into tuning or checking it.
    """

    kernel: str
    shape: dict[str, Any] = field(default_factory=dict)
    texts: dict[KeyStatus, list[str]] = field(default_factory=dict)
    winner: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    rejected: list[Event] = field(default_factory=list)
    binary: str | None = None
    launches: int = 0
    gpu_us: float | None = None
    seconds: float = 0.0

    @property
    def status(self) -> KeyStatus:
        return next((status for status in _STATUSES if status in self.texts), "unfinished")

    def to_json(self) -> dict[str, Any]:
        explained: set[KeyStatus] = {self.status, "unchecked"} & {
            "wrong",
            "unchecked",
            "unverified",
            "skipped",
            "left",
        }
        return {
            "kernel": self.kernel,
            "shape": self.shape,
            "status": self.status,
            "winner": self.winner,
            "rejected": [dict(event.facts) for event in self.rejected],
            "config": self.config,
            "notes": [text for status, texts in self.texts.items() if status in explained for text in texts],
            "launches": self.launches,
            "gpu_us": self.gpu_us,
            "seconds": round(self.seconds, 3),
        }


def key_results(events: Iterable[Event], mode: event_log.Mode) -> list[KeyResult]:
    """One result for each key, in the order in which the program met them."""
    keys: dict[tuple[str, str], KeyResult] = {}
    tallies: dict[tuple[str, str], dict[Any, float | None]] = {}  # The latest time for each process's tally.
    for event in (event for event in events if event.kind not in ("note", "jit", "profiled")):
        facts, place = event.facts, (event.kernel, event.identity)
        key = keys.setdefault(place, KeyResult(event.kernel))
        key.shape = facts.get("shape", key.shape)
        if event.kind == "launched":
            key.config, key.binary = facts["config"], facts["binary"]
            tallies.setdefault(place, {})[facts["tally"] and tuple(facts["tally"])] = facts["time_us"]
        elif event.kind == "spent":
            key.seconds += facts["ended"] - facts["began"]
        elif event.kind == "rejected":
            key.rejected.append(event)
        elif mode == "check" and event.kind in ("served", "missed", "single"):
            continue  # What a lookup found says nothing of the check.
        elif event.kind in _STATUSES:
            key.texts.setdefault(event.kind, []).append(event.text)
            key.winner = facts.get("winner", key.winner)
    for place, times in tallies.items():
        key = keys[place]
        for tally, time_us in times.items():
            key.launches += (launches := event_log.read_tally(tally)[0])
            if time_us is not None:
                key.gpu_us = (key.gpu_us or 0.0) + launches * time_us
    for key in keys.values():
        if not key.texts:
            key.texts["unchecked" if mode == "check" else "unfinished"] = ["its launch did no work"]
    return list(keys.values())


def refuse_foreign_file(path: Path, database: str, *, force: bool) -> None:
    """Raises before the program runs if the results could not be written, or would replace something else."""
    from veritune.storage.sharing.exporting import refuse_own_file

    with files.reported("write"):
        refuse_own_file(path, database)
        if not force:
            files.refuse_other_kind(path, "a file of results", lambda text: bool(_STARTS_RESULTS.match(text)))
        files.expect_replaceable(path)
        if not os.access(folder := path.resolve().parent, os.W_OK):
            raise InputError(f"Cannot write {path}: {folder} is not a folder that can be written to.")


def write(path: Path, keys: Iterable[KeyResult]) -> None:
    with files.replacing(path) as file:
        file.write(f"{json.dumps([key.to_json() for key in keys], indent=2)}\n".encode())
