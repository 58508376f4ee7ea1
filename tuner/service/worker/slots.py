"""The devices of this machine that `--gpus` names, found without starting CUDA."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.wording import counted


@dataclass(frozen=True)
class Slot:
    """One device of this machine. Its processes see only their own GPU, so they cannot open another."""

    label: str | None  # As torch numbers it here. None for a GPU if there is one, else the CPU.
    device: str | None  # Its name within its own processes.
    environment: Mapping[str, str] = field(default_factory=dict)


def slots_for(gpus: str | None, device: str | None) -> list[Slot]:
    """The devices that `--gpus` and `--device` name. `gpus` is "all", or numbers and "cpu" with commas."""
    if gpus is None:
        kind, _, index = (device or "").strip().lower().partition(":")
        if device is not None and not (kind in ("cpu", "cuda") and (index or "0").isdecimal()):
            raise InputError(f'There is no device "{device}". Use cpu, cuda or cuda:N.')
        if kind != "cuda":
            return [Slot(kind or None, kind or None)]
        gpus = index or "0"
    elif device not in (None, "cuda"):
        raise InputError(f"--gpus names the devices, so it cannot be given with the device {device}.")
    words = [word.strip().lower().removeprefix("cuda:") for word in gpus.split(",")]
    if words != ["all"] and not all(word == "cpu" or word.isdecimal() for word in words):
        raise InputError(f'--gpus is "all", or the GPUs\' numbers, as in 0,2. It cannot be "{gpus}".')
    if set(words) == {"cpu"}:
        return [Slot("cpu", "cpu") for _ in words]
    variable, value = _visibility()
    seen = _visible(value, installed_gpus())
    within = "" if value is None else f" with {variable}={value}"
    if words == ["all"]:
        if not seen:
            raise InputError(f"There is no GPU here{within}. For the CPU, give --device cpu.")
        words = [str(index) for index in range(len(seen))]
    numbers = [int(word) for word in words if word != "cpu"]
    for number in numbers:
        if number >= len(seen):
            raise InputError(
                f"There is no GPU {number}: this machine has {counted(len(seen), 'GPU')}{within}."
            )
        if numbers.count(number) > 1:
            raise InputError(f"--gpus names GPU {number} twice. One GPU times one config at a time.")
    return [
        Slot("cpu", "cpu") if word == "cpu" else Slot(f"cuda:{word}", "cuda:0", {variable: seen[int(word)]})
        for word in words
    ]


def _visibility() -> tuple[str, str | None]:
    """The variable that hides this machine's GPUs, and its value. NVIDIA's driver ignores AMD's variable."""
    if _nvidia_gpus():
        return settings.visible_gpus()
    import torch

    return settings.visible_gpus(is_amd=torch.version.hip is not None)


def _visible(setting: str | None, installed: int) -> list[str]:
    """The GPUs in a value of CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at the first bad one."""
    if setting is None:
        gpus = _nvidia_gpus()
        if any(gpu.slices is not None for gpu in gpus):  # CUDA has no numbers for MIG slices.
            return [name for gpu in gpus for name in ([gpu.uuid] if gpu.slices is None else gpu.slices)]
        return [str(index) for index in range(installed)]

    def exists(word: str) -> bool:
        return (
            int(word) < installed if word.isdecimal() else installed > 0 and word.startswith(("GPU-", "MIG-"))
        )

    return list(dict.fromkeys(itertools.takewhile(exists, map(str.strip, setting.split(",")))))


def installed_gpus() -> int:
    """The number of GPUs. Without NVML only the visible ones can be counted, and this is an estimate."""
    if gpus := _nvidia_gpus():
        return len(gpus)
    import torch

    count, setting = torch.cuda.device_count(), _visibility()[1] or ""
    named = [int(word) + 1 for word in setting.split(",")[:count] if word.strip().isdecimal()]
    return max([count, *named])


class _Gpu(NamedTuple):
    """An NVIDIA GPU. In MIG mode it runs nothing itself, and `slices` are the UUIDs of the devices in it."""

    uuid: str
    slices: list[str] | None


def _nvidia_gpus() -> list[_Gpu]:
    """There are none without NVIDIA's driver."""
    import pynvml as nvml

    def slices_of(gpu: object) -> list[str] | None:
        found = None
        with contextlib.suppress(nvml.NVMLError):  # Most GPUs have no MIG.
            if nvml.nvmlDeviceGetMigMode(gpu)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                found = []
                for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
                    with contextlib.suppress(nvml.NVMLError):  # No slice has this place.
                        found.append(
                            nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, place))
                        )
        return found

    try:
        nvml.nvmlInit()
        try:
            gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return [_Gpu(nvml.nvmlDeviceGetUUID(gpu), slices_of(gpu)) for gpu in gpus]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return []
