"""The process that a job's children are forked from, and that kills them when the job's process is gone.

It has imported torch and Triton, has not touched CUDA, and runs no user code. So a child starts in a
fraction of a second, and no config can keep this process from noticing that its parent has died.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from veritune.tuner import compilers

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _import_everything(parent: int) -> None:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            if os.getppid() != parent:
                os._exit(0)

    threads = [threading.Thread(target=watch)]
    threads[0].start()
    gc.disable()
    try:
        for compiler in compilers.KNOWN.values():
            compiler.preload(lambda work: threads.append(_started(work)))
        importlib.import_module("veritune.tuner.workers.child")
    finally:
        done.set()
        for thread in threads:
            thread.join()  # No thread may be running at a fork.
    gc.freeze()  # Else each child's first collection copies every page that it shares with this process.
    gc.enable()


def _started(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target)
    thread.start()
    return thread


def _become_child(channel: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.set_inheritable(channel, False)
        sys.modules["veritune.tuner.workers.child"].serve(Connection(channel))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


class _Server:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control, self._parent = control, parent
        self._pids: dict[int, int] = {}
        self._exits: dict[int, int] = {}

    def run(self) -> None:
        # The parent's own forks may keep its end of the socket open, so its pid is watched as well.
        while os.getppid() == self._parent:
            self._reap()
            if select.select([self._control], [], [], 0.02)[0]:
                message, channels, _, _ = socket.recv_fds(self._control, 64, 1)
                if not message:
                    return
                order, token = json.loads(message)
                self._obey(order, token, channels)

    def _obey(self, order: str, token: int, channels: list[int]) -> None:
        if order == "spawn":
            if (pid := os.fork()) == 0:
                self._control.close()
                _become_child(channels[0])
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # On both sides, so that the group exists before any signal to it.
            os.close(channels[0])
            self._pids[token] = pid
        elif order == "status":
            self._reap()
            self._control.send(json.dumps(self._exits.get(token)).encode().ljust(64))
        elif token in self._pids:
            _signal_group(self._pids[token], getattr(signal, order))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for token in [token for token, pid in self._pids.items() if pid == ended[0]]:
                    _signal_group(self._pids.pop(token), signal.SIGKILL)
                    self._exits[token] = os.waitstatus_to_exitcode(ended[1])

    def kill_all(self) -> None:
        """Each child's group, then whatever left its group: as a subreaper, this process inherits those."""
        for pid in self._pids.values():
            _signal_group(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                for pid in _children():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                os.wait()


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def main(control: int, parent: int) -> NoReturn:
    _prctl(_SET_CHILD_SUBREAPER, 1)
    _import_everything(parent)
    server = _Server(socket.socket(fileno=control), parent)
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
    finally:
        server.kill_all()
    os._exit(0)
