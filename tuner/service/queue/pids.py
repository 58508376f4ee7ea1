"""Telling whether a process of this machine has died, which needs no lease to run out."""

import contextlib
import os
from pathlib import Path


def _machine() -> str | None:
    """Pids mean the same only within one boot and one namespace. Containers may share a host's name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _stat(pid: int) -> list[str]:
    """From the state on. Empty where the process is gone or hidden."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def this_process() -> str:
    started = "".join(_stat(os.getpid())[19:20])
    return f"{_machine()}/{os.getpid()}/{started}"


def is_known_dead(process: str) -> bool:
    """For what `this_process` gave, anywhere."""
    machine, pid, started, *_ = [*process.split("/"), "", ""]
    if machine != _machine() or not (pid.isascii() and pid.isdigit() and 0 < len(pid) < 9):
        return False
    if stat := _stat(int(pid)):
        return stat[0] == "Z" or stat[19] != started
    try:
        os.kill(int(pid), 0)  # /proc may hide other users' processes.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def is_running(pid: int) -> bool:
    return _stat(pid)[:1] not in ([], ["Z"])


def descendants(pid: int) -> list[int]:
    parents: dict[int, int] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(IndexError):
            parents[int(folder.name)] = int(_stat(int(folder.name))[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]
