"""The processes that serve one device. They are kept from one job of a process to the next."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import torch

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import devices
from veritune.tuner.workers import shipping, spawner
from veritune.tuner.workers.compilers import Compilers
from veritune.tuner.workers.gpu_lock import holding_gpu
from veritune.tuner.workers.process import Stop, Surroundings
from veritune.tuner.workers.runner import Runner


class Rig:
    def __init__(self, device: str | None, stop: Stop) -> None:
        self.spawner, self._surroundings, self._wanted = spawner.current(), Surroundings(), device
        self._modules: dict[str, object] = {}
        self.runner = Runner(self.spawner, self._surroundings, device)
        self.compilers = Compilers(self.spawner, self._surroundings, devices.usable_cores())
        self.device_name, self.device, self.uuid = self.runner.open(stop)
        self.waited_s = 0.0  # For another job to leave the GPU.

    def suits(self, kernel: Kernel, device: str | None) -> bool:
        """Whether nothing that the children took over has changed."""
        modules = shipping.own_modules(kernel)
        return (self.spawner, self._surroundings, self._wanted) == (
            spawner.current(),
            Surroundings(),
            device,
        ) and all(
            self._modules.get(name, module.__spec__) is module.__spec__ for name, module in modules.items()
        )

    def load(self, kernel: Kernel, stop: Stop) -> None:
        # A reloaded module has a new spec, and the child would still have the old module.
        self._modules |= {name: module.__spec__ for name, module in shipping.own_modules(kernel).items()}
        self.compiles = self.device.is_gpu and kernel.code.builds_binaries
        if self.compiles:
            self.compilers.start()
        self.compilers.forget()
        self.runner.load(kernel, stop)

    def is_shared(self) -> bool:
        """Whether a process other than this one and its child has the GPU open."""
        for _ in range(10):  # A child that was just killed takes a moment to let go.
            count = devices.processes_on(self.uuid) if self.uuid else None
            if (count or 0) <= 1 + torch.cuda.is_initialized():
                return False
            time.sleep(0.05)
        return True

    def close(self) -> None:
        self.runner.close()
        self.compilers.close()


_kept: list[Rig] = []
_one_job_at_a_time = threading.Lock()
os.register_at_fork(after_in_child=_kept.clear)


def close_kept() -> None:
    """Frees the GPU's memory. The next job starts its processes anew."""
    with _one_job_at_a_time:
        while _kept:
            _kept.pop().close()


@contextlib.contextmanager
def rig_for(kernel: Kernel, device: str | None, stop: Stop) -> Iterator[Rig]:
    """Children that have the kernel loaded. Jobs from several threads take turns, for true times."""
    if settings.is_child():
        raise InputError(
            "vt.tune was called while a config ran or its module loaded. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    with _one_job_at_a_time:
        if _kept and not _kept[0].suits(kernel, device):
            _kept.pop().close()
        rig = _kept.pop() if _kept else Rig(device, stop)
        try:
            # The runner ends while it waits, which leaves the GPU and its memory to the job that has it.
            with holding_gpu(rig.uuid, stop, rig.runner.close) as rig.waited_s:
                rig.load(kernel, stop)
                yield rig
        except BaseException:
            stop.request()
            rig.close()
            raise
        if rig.device.is_gpu:
            rig.runner.release(None)
            _kept.append(rig)
        else:
            rig.close()  # A new one costs only a fork.
