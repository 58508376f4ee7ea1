"""Stands in for the modules of vLLM and SGLang that scripts/fetch_engines.py leaves in their wheels.

The kernels, their launchers, the loaders and the tables are real. What is here is the device's facts.
"""

import importlib.machinery
import importlib.util
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

_HAS_GPU = torch.cuda.is_available()
# A test may change these, to see what an engine does on another device.
device = SimpleNamespace(
    name=torch.cuda.get_device_name() if _HAS_GPU else "Triton interpreter",
    capability=int("{}{}".format(*torch.cuda.get_device_capability())) if _HAS_GPU else 0,
)


def _no(*_, **__):
    return False


class _Platform:
    is_rocm = is_xpu = is_integrated_gpu = is_fp8_fnuz = staticmethod(_no)
    is_sm90 = property(lambda self: device.capability == 90)

    def is_cuda(self):
        return True

    def get_device_name(self, index=0):
        return device.name

    def is_device_capability(self, capability):
        return device.capability == capability

    def is_device_capability_family(self, capability):
        return device.capability // 10 == capability // 10

    def has_device_capability(self, capability):
        return device.capability >= capability

    def fp8_dtype(self):
        return torch.float8_e4m3fn


platform = _Platform()
_settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
_NAMES = {
    "vllm.platforms": {"current_platform": platform},
    "vllm.triton_utils": {"triton": triton, "tl": tl},
    "vllm.model_executor.layers.fused_moe.get_config": {"return_value": None},
    "vllm.model_executor.layers.fused_moe.utils": {
        "enable_swap_ab": lambda rows, columns: platform.is_sm90 and rows < 64 <= columns,
        "resolve_moe_use_td": _no,
    },
    "sglang.kernels.jit.utils": {
        "is_arch_support_pdl": lambda: device.capability >= 90 and not triton.knobs.runtime.interpret
    },
    "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": _no},
    "sglang.srt.layers.moe.utils": {"get_moe_padding_size": lambda _: 0},
    "sglang.srt.runtime_context": {"get_platform": lambda: platform, "get_exec": lambda: _settings},
    "sglang.srt.utils": {
        **dict.fromkeys(("is_hip", "is_xpu", "is_musa", "is_gfx95_supported", "is_gfx1250_supported"), _no),
        "is_cuda": platform.is_cuda,
        "is_sm90_supported": lambda: platform.is_sm90,
        "get_device_name": platform.get_device_name,
    },
}


class _Finder:
    """The last to be asked for a module of its package."""

    def __init__(self, package):
        self._package = package

    def find_spec(self, name, path, target=None):
        if name == "regex":  # vLLM uses it where `re` would do.
            return importlib.util.find_spec("re")
        is_ours = name.startswith(f"{self._package}.")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return MagicMock(**_NAMES.get(spec.name, {}))

    def exec_module(self, module):
        pass


def stand_in_for(package):
    sys.meta_path.append(_Finder(package))
