"""The fork server: the process that a job's children are forked from, and the job's handle on it.

The server has imported torch and the compilers, has not touched CUDA, and runs no user code. So a child
starts in a fraction of a second, and no config can keep the server from killing them all once the job's
process is gone. This module imports nothing slow, because a job starts the server before it imports torch.
"""

import atexit
import contextlib
import ctypes
import enum
import gc
import importlib
import itertools
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from veritune.storage import settings
from veritune.tuner import compilers

_BOOT = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as m; m.main(*sys.argv[2:])"
)
# Importing torch or TileLang sets these, so a change to them is no reason for another server.
_SET_BY_IMPORTS = ("CUDA_MODULE_LOADING", "TORCHINDUCTOR_CACHE_DIR", "PYTHONPATH")
_LOGS_KEPT = 50
_MESSAGE_BYTES = 64
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class _Command(enum.IntEnum):
    """What a job asks of the server."""

    FORK = enum.auto()
    SIGNAL = enum.auto()
    EXIT_CODE = enum.auto()


class ForkServer:
    """Starts a fork server. Whatever its children print, compilers included, goes to the file `log`."""

    def __init__(self) -> None:
        self._environment, self.log = _startup_environment(), _new_log()
        self._lock, self._tokens = threading.Lock(), itertools.count()
        self.last_kill = -math.inf  # When a child was last killed, by `time.monotonic`.
        self._control, theirs = socket.socketpair()
        arguments = map(json.dumps, (search_path(), theirs.fileno(), os.getpid()))
        with theirs, self.log.open("ab") as log:
            # Not multiprocessing: a fork breaks the caller's CUDA, and a spawn needs a __main__ guard.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *arguments],
                env=settings.environment_with(settings.CHILD_ENVIRONMENT),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the job to handle.
            )

    @property
    def is_usable(self) -> bool:
        """Whether it is alive, and nothing that its imports read from the environment has changed."""
        return self._process.poll() is None and self._environment == _startup_environment()

    def fork(self) -> tuple[int, Connection]:
        """Returns a new child's token and channel, without waiting for the child to start."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            token = next(self._tokens)
            self._send(_Command.FORK, token, channels=[theirs.fileno()])
        ours.setblocking(True)
        return token, Connection(ours.detach())

    def signal(self, token: int, number: signal.Signals) -> None:
        """Sends a signal to a child and to every process that it started."""
        with self._lock:
            self._send(_Command.SIGNAL, token, number)
            if number == signal.SIGKILL:
                self.last_kill = time.monotonic()

    def exit_code(self, token: int) -> int | None:
        """Waits for a child that is ending, and returns its exit code, which is negative for a signal."""
        for _ in range(400):
            with self._lock, contextlib.suppress(OSError, ValueError):
                self._send(_Command.EXIT_CODE, token)
                if (code := json.loads(self._control.recv(_MESSAGE_BYTES, socket.MSG_WAITALL))) is not None:
                    return int(code)
            if self._process.poll() is not None:
                break
            time.sleep(0.005)
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        if next(self._tokens) == 0:
            self._process.kill()  # It may still be importing, and has no children to clean up.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        with contextlib.suppress(OSError):
            if self.log.stat().st_size == 0:
                self.log.unlink()

    def _send(self, command: _Command, token: int, number: int = 0, channels: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # A dead server shows as children that close their channels.
            socket.send_fds(self._control, [_message([command, token, number])], channels)


# One server serves all the jobs of a process.
_running: list[ForkServer] = []
_starting = threading.Lock()
os.register_at_fork(after_in_child=_running.clear)


def current() -> ForkServer:
    """This process's fork server. One is started if there is none that can be used."""
    with _starting:
        if _running and not _running[0].is_usable:
            _running.pop().close()
        if not _running:
            _running.append(ForkServer())
        return _running[0]


def prestart() -> None:
    """Starts the process that configs will run in, and returns at once while that imports torch and Triton.

    Call it at the top of a script that will tune, before importing torch: the two imports then overlap.
    """
    current()


@atexit.register
def _close_running() -> None:
    while _running:
        _running.pop().close()


def search_path() -> list[str]:
    """`sys.path` for another process, which may have another working directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _startup_environment() -> dict[str, str]:
    prefixes = ("LD_", "PYTHON", *(p for each in compilers.KNOWN.values() for p in each.startup_variables))
    return {k: v for k, v in os.environ.items() if k.startswith(prefixes) and k not in _SET_BY_IMPORTS}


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


def _message(value: object) -> bytes:
    return json.dumps(value).encode().ljust(_MESSAGE_BYTES)


# The rest of this module runs in the server.


def main(control: str, parent: str) -> NoReturn:
    """Serves the job whose process is `parent`, on the socket whose descriptor is `control`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _preload(int(parent))
    server = _ServerLoop(socket.socket(fileno=int(control)), int(parent))
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
    finally:
        server.kill_all()
    os._exit(0)


def _preload(parent: int) -> None:
    done, threads = threading.Event(), []

    def in_background(work: Callable[[], None]) -> None:
        threads.append(threading.Thread(target=work))
        threads[-1].start()

    def exit_with_the_parent() -> None:
        while not done.wait(0.05):
            if os.getppid() != parent:
                os._exit(0)

    in_background(exit_with_the_parent)
    gc.disable()
    try:
        for compiler in compilers.KNOWN.values():
            compiler.preload(in_background)
        for module in ("psutil", f"{__package__}.harness"):
            importlib.import_module(module)
    finally:
        done.set()
        for thread in threads:
            thread.join()  # No thread may be running at a fork.
    gc.freeze()  # Otherwise each child's first collection copies every page that it shares with the server.
    gc.enable()


class _ServerLoop:
    """Forks, signals and reaps children, which the job knows by their tokens."""

    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control, self._parent = control, parent
        self._pids: dict[int, int] = {}
        self._exit_codes: dict[int, int] = {}

    def run(self) -> None:
        # The parent's own forks may keep its end of the socket open, so its pid is watched as well.
        while os.getppid() == self._parent:
            self._reap()
            if not select.select([self._control], [], [], 0.02)[0]:
                continue
            message, channels, _, _ = socket.recv_fds(self._control, _MESSAGE_BYTES, 1)
            if not message:
                return
            command, token, number = json.loads(message)
            if command == _Command.FORK:
                self._pids[token] = self._fork(channels[0])
            elif command == _Command.EXIT_CODE:
                self._reap()
                self._control.send(_message(self._exit_codes.get(token)))
            elif token in self._pids:
                _signal_group(self._pids[token], number)

    def kill_all(self) -> None:
        """Kills each child's group, and then whatever left its group: a subreaper inherits those."""
        import psutil

        for pid in self._pids.values():
            _signal_group(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                for child in psutil.Process().children():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                os.wait()

    def _fork(self, channel: int) -> int:
        if (pid := os.fork()) == 0:
            try:
                self._control.close()
                os.setpgid(0, 0)
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.set_inheritable(channel, False)
                sys.modules[f"{__package__}.child"].serve(Connection(channel))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # On both sides, so that the group exists before any signal to it.
        os.close(channel)
        return pid

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for token in [token for token, pid in self._pids.items() if pid == ended[0]]:
                    _signal_group(self._pids.pop(token), signal.SIGKILL)
                    self._exit_codes[token] = os.waitstatus_to_exitcode(ended[1])


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
