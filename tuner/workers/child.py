"""A worker's main loop: take a request, answer with a verdict."""

import faulthandler
import functools
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.tuner.checking.evidence import Mismatch
from veritune.tuner.checking.oracle import NoMajority
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.platform import triton_compile
from veritune.tuner.workers import shipping
from veritune.tuner.workers.bench import Bench
from veritune.tuner.workers.cases import Unchecked
from veritune.tuner.workers.messages import Order, Verdict, one_line, trace_of
from veritune.tuner.workers.watcher import Watcher

_unpack_function = functools.lru_cache(maxsize=64)(shipping.unpack)


class _Child:
    def __init__(self, channel: Connection) -> None:
        self._watch = Watcher(channel)
        self._bench = Bench(self._watch)

    def answer(self, request: str, arguments: tuple[Any, ...]) -> Verdict:
        self._watch.in_config, self._bench.at = False, None
        try:
            handler = getattr(self, request, None) or getattr(self._bench, request)
            return Verdict(value=handler(*arguments))
        except BaseException as error:  # A config may call sys.exit().
            return self._verdict(error)
        finally:
            sys.stdout.flush()

    def adopt(self, environment: dict[str, str], folder: str, path: list[str], niceness: int) -> None:
        """Takes on the surroundings of the job, which may have changed since the fork server started."""
        os.environ.clear()
        # A kernel may call another, on shapes that only the checks ever asked for.
        os.environ.update(environment, VERITUNE_WORKER="1", VERITUNE_RECORD_MISSES="0")
        os.chdir(folder)
        sys.path[:] = path
        os.nice(niceness)

    def compile(self, order: Order) -> tuple[str, float]:
        function, recipe = _unpack_function(order.function), shipping.unpack(order.recipe)
        began = time.perf_counter()
        with self._watch():
            key = triton_compile.build(function, recipe)
        return key, time.perf_counter() - began

    def _verdict(self, error: BaseException) -> Verdict:
        at, line, trace = self._bench.at, one_line(error), trace_of(error)
        is_dead = _cuda_is_dead()
        if isinstance(error, Mismatch):
            cause = trace_of(error.__cause__) if error.__cause__ else None
            return Verdict("wrong", error.at(words(at or {})), trace=cause, shape=at, ends_worker=is_dead)
        if isinstance(error, NotApplicable):
            return Verdict("skipped", str(error) or "it declined", shape=at, is_certain=True)
        if isinstance(error, Unchecked | NoMajority):
            return Verdict("unchecked", str(error), shape=at, is_certain=True, ends_worker=is_dead)
        print(trace, file=sys.stderr, flush=True)
        if not self._watch.in_config:
            if isinstance(error, InputError):
                return Verdict("unchecked", str(error), value=error, shape=at, is_certain=True)
            return Verdict(
                "unchecked",
                f"the inputs or the reference raised {line}",
                None,
                trace,
                at,
                ends_worker=is_dead,
            )
        if is_dead:
            return Verdict("crashed", line, trace=trace, shape=at, ends_worker=True)
        return Verdict("failed", line, trace=trace, shape=at, is_certain=triton_compile.is_own_fault(error))


def _cuda_is_dead() -> bool:
    """After an illegal access or a device-side assert, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve(channel: Connection) -> None:
    faulthandler.enable()  # A segfault leaves its Python stack in the log,
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # and no core file of gigabytes.
    child, pid = _Child(channel), os.getpid()
    while True:
        try:
            request, arguments = channel.recv()
        except (EOFError, OSError):
            os._exit(0)
        verdict = child.answer(request, arguments)
        if os.getpid() != pid:
            os._exit(0)  # A config forked, and its child came back here.
        channel.send(verdict)
