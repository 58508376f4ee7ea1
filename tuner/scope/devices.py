"""What kind of device a call runs on, and how many cores and how much memory there are to use."""

import functools
import logging
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.tuner import compilers
from veritune.tuner.compilers.protocol import Interpreter

log = logging.getLogger("veritune")

# More than any GPU has, so that a space that filters by it keeps its configs on a CPU.
_NO_SHARED_MEMORY_LIMIT = 1 << 20


@dataclass(frozen=True)
class Device:
    """A kind of device. On a CPU, `sm_count` is the number of cores."""

    name: str
    arch: str
    sm_count: int
    shared_memory: int
    is_gpu: bool
    is_interpreter: bool = False

    @property
    def is_cpu(self) -> bool:
        """Whether it is a plain CPU, on which only torch's own ops can run."""
        return not (self.is_gpu or self.is_interpreter)

    @property
    def hardware(self) -> tuple[str, str, int]:
        """The same as `Scope.hardware`. CPUs that differ only in their number of cores count as one kind."""
        return self.name, self.arch, self.sm_count if self.is_gpu else 0


def describe(device: torch.device) -> Device:
    """The kind of a device. While an interpreter is on, every device is that interpreter."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _describe(device, compilers.active_interpreter())


@functools.cache
def _describe(device: torch.device, interpreter: Interpreter | None) -> Device:
    if device.type == "cuda" and interpreter is None:
        gpu = torch.cuda.get_device_properties(device)
        arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        shared = getattr(gpu, "shared_memory_per_block_optin", 0) or gpu.shared_memory_per_block
        return Device(gpu.name, arch, gpu.multi_processor_count, shared, is_gpu=True)
    cores = os.cpu_count() or 1
    if interpreter is not None:
        return Device(
            interpreter.name, "interpreter", cores, _NO_SHARED_MEMORY_LIMIT, is_gpu=False, is_interpreter=True
        )
    name = _cpu_model() if device.type == "cpu" else device.type
    return Device(name, platform.machine(), cores, _NO_SHARED_MEMORY_LIMIT, is_gpu=False)


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    pairs = (line.partition(":") for line in reversed(lines))
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in fields and "CPU part" in fields:
        return f"Arm {fields.get('CPU implementer')} {fields['CPU part']}"
    return fields.get("model name") or platform.processor() or platform.machine()


def parse_device(device: object) -> torch.device:
    """A CPU or a GPU, by its name. It does not check that the GPU exists, since that starts CUDA."""
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InputError(f'There is no device "{device}". Use cpu, cuda or cuda:N.')
    return torch.device("cpu") if parsed.type == "cpu" else parsed


def serving_device(device: object) -> torch.device:
    """Like `parse_device`, for a device that must exist. None is the current GPU, or else the CPU."""
    on = parse_device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if on.type == "cuda" and (on.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {on}: torch sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", torch.cuda.current_device()) if on == torch.device("cuda") else on


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    return min(cores, -(-quota[0] // quota[1])) if len(quota) == 2 else cores


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated. On the CPU, a process that takes more is killed."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    free = psutil.virtual_memory().available
    # psutil does not know of a container's limit.
    limit = _cgroup("memory.max") or _cgroup("memory/memory.limit_in_bytes")
    return min(free, limit[0] - psutil.Process().memory_info().rss) if limit else free


def _cgroup(file: str) -> list[int]:
    """The numbers in a file of this process's cgroup. There are none if it sets no limit."""
    try:
        text = Path("/sys/fs/cgroup", file).read_text()
    except OSError:
        return []
    return [int(word) for word in text.split() if word.isdigit()]


def mig_slice(device: torch.device) -> str | None:
    """The UUID of the MIG slice that a GPU of torch's is, if this process was given it by that."""
    visible = [word.strip() for word in (settings.visible_gpus()[1] or "").split(",")]
    return next((word for word in visible[device.index or 0 :][:1] if word.startswith("MIG-")), None)


def processes_on(uuid: str) -> int | None:
    """How many processes have an NVIDIA GPU or a MIG slice open; None where the driver will not say."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("MIG-") else f"GPU-{uuid}")
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        finally:
            pynvml.nvmlShutdown()
    except Exception as error:
        log.debug("Cannot list the GPU's processes: %s", error)
        return None
