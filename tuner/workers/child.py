"""A child's main loop: take a request, answer with a verdict."""

import faulthandler
import functools
import gc
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from veritune.storage.errors import InputError
from veritune.tuner import compilers
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import devices
from veritune.tuner.timing import Clock, GpuClock, WallClock
from veritune.tuner.workers import shipping
from veritune.tuner.workers.bench import Bench
from veritune.tuner.workers.blame import verdict_on
from veritune.tuner.workers.cases import Cases
from veritune.tuner.workers.messages import Order, Problem, Verdict
from veritune.tuner.workers.torch_settings import TorchSettings
from veritune.tuner.workers.watcher import Watcher

_unpack_function = functools.lru_cache(maxsize=64)(shipping.unpack)


class _Requests:
    """A request names a method here; or one of `Bench`, with a problem's key as its first argument."""

    def __init__(self, channel: Connection) -> None:
        self._watch = Watcher(channel)
        self._benches: dict[str, Bench] = {}
        self._clock: Clock = WallClock()

    def answer(self, request: str, arguments: tuple[Any, ...]) -> Verdict:
        self._watch.in_config, self._watch.shape = False, None
        try:
            if hasattr(self, request):
                return Verdict(value=getattr(self, request)(*arguments))
            key, *rest = arguments
            return Verdict(value=getattr(self._benches[key], request)(*rest))
        except BaseException as error:  # A config may call sys.exit().
            return verdict_on(error, self._watch)
        finally:
            sys.stdout.flush()

    def adopt(self, environment: dict[str, str], folder: str, path: list[str], niceness: int) -> None:
        """Takes on the surroundings of the job, which may have changed since the fork server started."""
        os.environ.clear()
        # A kernel may call another, on shapes that only the checks ask for. Those are no real misses.
        os.environ.update(environment, VERITUNE_CHILD="1", VERITUNE_RECORD_MISSES="0")
        os.chdir(folder)
        sys.path[:] = path
        os.nice(niceness)

    def compile(self, order: Order) -> tuple[str, float]:
        """Gives the key under which Triton cached the binary, and the seconds that it took."""
        function, recipe = _unpack_function(order.function), shipping.unpack(order.recipe)
        began = time.perf_counter()
        with self._watch():
            key = compilers.KNOWN["triton"].build(function, recipe)
        return key, time.perf_counter() - began

    def open(self, name: str | None) -> tuple[str, devices.Device, str | None]:
        """Takes a device: the one named, else a GPU if there is one. Gives its name, kind and UUID."""
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        uuid = None
        if device.type == "cuda":
            count, index = torch.cuda.device_count(), device.index or 0
            if index >= count:
                raise InputError(
                    f'There is no device "{name}": torch sees {count or "no"} GPU{"s" * (count != 1)}.'
                )
            torch.cuda.set_device(device := torch.device("cuda", index))
            uuid = str(torch.cuda.get_device_properties(device).uuid)
        self._device, kind = device, devices.describe(device)
        if kind.is_gpu and not isinstance(self._clock, GpuClock):
            self._clock = GpuClock(cold=True)
        return str(device), kind, uuid

    def load(self, packed: bytes, settings: TorchSettings) -> tuple[str, str]:
        """Takes a kernel, and torch's settings in the calling process. Gives its fingerprints here."""
        self.release(None)
        settings.apply()
        self._kernel: Kernel = shipping.unpack(packed)
        return self._kernel.code.digest, self._kernel.judge.digest

    def admit(self, problem: Problem, standard: CheckPolicy) -> None:
        if problem.key not in self._benches:
            cases = Cases(self._kernel.declaration, problem, self._device, self._watch)
            self._benches[problem.key] = Bench(cases, self._watch, self._clock)
        self._benches[problem.key].cases.hold_to(standard)

    def holds_state(self, key: str) -> bool:
        return self._kernel.code.holds_state()

    def release(self, key: str | None) -> None:
        """Frees a workload's memory, or that of them all, which the calling process may want next."""
        self._benches = {each: bench for each, bench in self._benches.items() if key not in (None, each)}
        if key is None and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def serve(channel: Connection) -> None:
    faulthandler.enable()  # A segfault leaves its Python stack in the log,
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # and no core file of gigabytes.
    requests, pid = _Requests(channel), os.getpid()
    while True:
        try:
            request, arguments = channel.recv()
        except (EOFError, OSError):
            os._exit(0)
        verdict = requests.answer(request, arguments)
        if os.getpid() != pid:
            os._exit(0)  # A config forked, and its child came back here.
        channel.send(verdict)
