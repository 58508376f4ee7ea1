"""One job at a time on a GPU, across every process and user of a machine. A kill releases it."""

import contextlib
import fcntl
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from veritune.storage.errors import VerituneError
from veritune.tuner.budget import Budget, Cancelled

log = logging.getLogger("veritune")

# Not TMPDIR, which differs by user, and /tmp only as a last resort: systemd may give a service its own.
FOLDERS = [Path("/dev/shm"), Path("/tmp")]
_POLL_S, _TELL_AFTER_S = 0.02, 2.0
_open: set[int] = set()


@contextlib.contextmanager
def holding_gpu(uuid: str | None, budget: Budget, before_waiting: Callable[[], None]) -> Iterator[float]:
    """Holds a GPU's lock, and yields the seconds that it waited. With no UUID there is no GPU to lock."""
    if uuid is None:
        yield 0.0
        return
    began, steps = time.monotonic(), [before_waiting]
    is_told = False

    def wait() -> None:
        nonlocal is_told
        if budget.is_spent:
            raise Cancelled
        if steps:
            steps.pop()()
        if not is_told and time.monotonic() - began > _TELL_AFTER_S:
            is_told = True
            log.warning("Another veritune job is using the GPU %s. This one waits for it to end.", uuid)
        time.sleep(_POLL_S)

    name = f"veritune-gpu-{re.sub(r'[^0-9A-Za-z-]', '_', uuid)}"
    with contextlib.ExitStack() as held:
        # A job holds the gate while it waits, so a busy worker cannot take the GPU again ahead of it.
        with _locked(f"{name}.gate", wait):
            held.enter_context(_locked(f"{name}.lock", wait))
        yield time.monotonic() - began


@contextlib.contextmanager
def _locked(name: str, wait: Callable[[], None]) -> Iterator[None]:
    path = next((folder for folder in FOLDERS if os.access(folder, os.W_OK)), FOLDERS[-1]) / name
    while True:
        _open.add(descriptor := _opened(path))
        try:
            if _try_lock(descriptor, path):
                yield
                return
        finally:
            if descriptor in _open:
                _open.remove(descriptor)
                os.close(descriptor)
        wait()


def _opened(path: Path) -> int:
    """Reading is enough for a lock. In a sticky folder, Linux may refuse O_CREAT on another user's file."""
    try:
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444)
            os.fchmod(descriptor, 0o444)  # Whatever the umask is.
            return descriptor
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise VerituneError(
            f"The GPU's lock {path} cannot be opened: {error.strerror}. Let every user read it, or remove it."
        ) from None


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())  # It may have been cleaned away.
    except (BlockingIOError, FileNotFoundError):
        return False


def _close_inherited() -> None:
    """A fork that outlived its killed parent would keep the lock."""
    while _open:
        os.close(_open.pop())


os.register_at_fork(after_in_child=_close_inherited)
