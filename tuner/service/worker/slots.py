"""The devices of this machine that `--gpus` names, found without starting CUDA."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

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
    variable, value = settings.visible_gpus()
    seen = [] if set(words) == {"cpu"} else _visible(value, installed_gpus())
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


def _visible(setting: str | None, installed: int) -> list[str]:
    """The GPUs in a value of CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at the first bad one."""
    if setting is None:
        return [str(index) for index in range(installed)]

    def exists(word: str) -> bool:
        return (
            int(word) < installed if word.isdecimal() else installed > 0 and word.startswith(("GPU-", "MIG-"))
        )

    return list(dict.fromkeys(itertools.takewhile(exists, map(str.strip, setting.split(",")))))


def installed_gpus() -> int:
    """The number of GPUs. Without NVML only the visible ones can be counted, and this is an estimate."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except Exception:  # No NVIDIA driver.
        import torch

        count, setting = torch.cuda.device_count(), settings.visible_gpus()[1] or ""
        named = [int(word) + 1 for word in setting.split(",")[:count] if word.strip().isdecimal()]
        return max([count, *named])
