"""Starting the fork server, and asking it for children. Imports nothing slow: it runs before torch loads."""

import atexit
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from veritune.storage import settings

# Variables that are read as torch and Triton load. A change to any of them needs another fork server.
_READ_AT_IMPORT = ("TRITON_", "CUDA_", "HIP_", "ROCR_", "TORCH", "PYTORCH_", "OMP_", "MKL_", "LD_", "PYTHON")
_SET_BY_IMPORTS = ("CUDA_MODULE_LOADING", "TORCHINDUCTOR_CACHE_DIR")
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from veritune.tuner.workers.forkserver import main; main(*map(int, sys.argv[2:]))"
)
_LOGS_KEPT = 50


def _startup_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_IMPORT) and k not in _SET_BY_IMPORTS}


def _new_log() -> Path:
    prefix = time.strftime("children-%Y%m%d-%H%M%S-")
    try:
        folder = settings.log_folder()
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("children-*.log"))[:-_LOGS_KEPT]:
            old.unlink(missing_ok=True)
        handle, name = tempfile.mkstemp(".log", prefix, folder)
    except OSError:
        handle, name = tempfile.mkstemp(".log", f"veritune-{prefix}")
    os.close(handle)
    return Path(name)


class Spawner:
    """One fork server. Whatever its children print, compilers included, goes to `log`."""

    def __init__(self) -> None:
        self.environment, self.log = _startup_environment(), _new_log()
        self._lock, self._tokens = threading.Lock(), itertools.count()
        self._control, theirs = socket.socketpair()
        with theirs, self.log.open("ab") as log:
            # Not multiprocessing: a fork breaks the caller's CUDA, and a spawn needs a __main__ guard.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOT,
                    json.dumps(search_path()),
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def spawn(self) -> tuple[int, Connection]:
        """A new child's token and channel. This does not wait for it."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            token = next(self._tokens)
            self._send("spawn", token, [theirs.fileno()])
        ours.setblocking(True)
        return token, Connection(ours.detach())

    def signal(self, token: int, name: str) -> None:
        """Sends a signal to a child and to every process that it started."""
        with self._lock:
            self._send(name, token)

    def exit_code(self, token: int) -> int | None:
        """How a child that has closed its channel ended; negative for a signal."""
        for _ in range(400):
            with self._lock, contextlib.suppress(OSError, ValueError):
                self._send("status", token)
                if (code := json.loads(self._control.recv(64, socket.MSG_WAITALL))) is not None:
                    return int(code)
            if not self.is_alive:
                break
            time.sleep(0.005)
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        if next(self._tokens) == 0:
            self._process.kill()  # It may still be importing, and has nothing to clean up.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        with contextlib.suppress(OSError):
            if self.log.stat().st_size == 0:
                self.log.unlink()

    def _send(self, order: str, token: int, channels: list[int] | None = None) -> None:
        with contextlib.suppress(OSError):  # A dead server shows as children that close their channels.
            socket.send_fds(self._control, [json.dumps([order, token]).encode().ljust(64)], channels or [])


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


_current: list[Spawner] = []
_starting = threading.Lock()


def current() -> Spawner:
    with _starting:
        if _current and not (_current[0].is_alive and _current[0].environment == _startup_environment()):
            _current.pop().close()
        if not _current:
            _current.append(Spawner())
        return _current[0]


def prestart() -> None:
    """Starts the process that configs will run in, and returns at once while that imports torch and Triton.

    Call it at the top of a script that will tune, before importing torch: the two imports then overlap.
    """
    current()


@atexit.register
def _close() -> None:
    while _current:
        _current.pop().close()


os.register_at_fork(after_in_child=_current.clear)
