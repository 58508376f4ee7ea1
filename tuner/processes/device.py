"""All the child processes that serve one device. On a GPU they are kept from one job to the next."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import torch

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.tuner.budget import Budget
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes import forkserver, pickling
from veritune.tuner.processes.child import Surroundings
from veritune.tuner.processes.compile_pool import CompilePool
from veritune.tuner.processes.gpu_lock import holding_gpu
from veritune.tuner.processes.runner import Runner
from veritune.tuner.scope import devices

_LETTING_GO_S = 1.0  # A child that was killed may have the GPU open for this long.


class DeviceProcesses:
    """A runner that has opened a device, and a compile pool. With no `device`, it is a GPU if there is one.

    Attributes:
        device_name, device, uuid, memory: The device that the runner opened.
        compiles: Whether the loaded kernel has binaries for the pool to build.
        waited_s: How long the present job waited for another to leave the GPU.
        has_told_of_sharing: Whether the user has been warned that another process is on the GPU.
    """

    def __init__(self, device: str | None, budget: Budget) -> None:
        self.server, surroundings = forkserver.current(), Surroundings()
        self._made_for = self.server, surroundings, device
        self._module_specs: dict[str, object] = {}
        self.runner = Runner(self.server, surroundings, device)
        self.pool = CompilePool(self.server, surroundings, devices.usable_cores())
        self.device_name, self.device, uuid, self.memory = self.runner.open(budget)
        # The slices of one GPU have their own cores and memory, so their jobs need not take turns.
        self.uuid = uuid and (devices.mig_slice(torch.device(self.device_name)) or uuid)
        self.compiles, self.waited_s, self.has_told_of_sharing = False, 0.0, False

    def can_serve(self, kernel: Kernel, device: str | None) -> bool:
        """Whether the children are as new ones would be."""
        # A module that was reloaded has a new spec, and the runner would still have the old module.
        is_current = all(
            self._module_specs.get(name, module.__spec__) is module.__spec__
            for name, module in pickling.own_modules(kernel).items()
        )
        return is_current and self._made_for == (forkserver.current(), Surroundings(), device)

    def load(self, kernel: Kernel, budget: Budget) -> None:
        self._module_specs |= {name: module.__spec__ for name, module in pickling.own_modules(kernel).items()}
        used = kernel.code.compilers
        self.compiles = any(c.compiles_for_cpu or (c.builds_binaries and self.device.is_gpu) for c in used)
        if self.compiles:
            self.pool.start()
            self.pool.prepare(used)
        self.pool.forget()
        self.runner.load(kernel, budget)

    def is_gpu_shared(self) -> bool:
        """Whether a process other than this one and its runner has the GPU open."""
        ours = 1 + torch.cuda.is_initialized()
        while self.uuid and (devices.processes_on(self.uuid) or 0) > ours:
            if time.monotonic() > self.server.last_kill + _LETTING_GO_S:
                return True
            time.sleep(0.05)
        return False

    def close(self) -> None:
        self.runner.close()
        self.pool.close()


_kept: list[DeviceProcesses] = []
_one_job_at_a_time = threading.Lock()
os.register_at_fork(after_in_child=_kept.clear)


@contextlib.contextmanager
def processes_for(kernel: Kernel, device: str | None, budget: Budget) -> Iterator[DeviceProcesses]:
    """Lends a job the device, with children that have its kernel. Jobs take turns, so that times are true."""
    if settings.is_child():
        raise InputError(
            "vt.tune was called while a config ran or its module loaded. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    with _one_job_at_a_time:
        if _kept and not _kept[0].can_serve(kernel, device):
            _kept.pop().close()
        processes = _kept.pop() if _kept else DeviceProcesses(device, budget)
        try:
            # The runner is ended during a wait, which leaves the GPU's memory to the job that has the GPU.
            with holding_gpu(processes.uuid, budget, processes.runner.close) as processes.waited_s:
                processes.load(kernel, budget)
                yield processes
        except BaseException:
            budget.cancel()
            processes.close()
            raise
        finally:
            processes.runner.end_job()
        if processes.device.is_gpu:
            _kept.append(processes)
        else:
            processes.close()  # On a CPU, new ones cost only a fork.


def close_kept() -> None:
    """Frees the GPU's memory. The next job starts its processes anew."""
    with _one_job_at_a_time:
        while _kept:
            _kept.pop().close()
