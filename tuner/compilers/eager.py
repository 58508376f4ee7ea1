"""Plain PyTorch: the compiler of a kernel that uses no other. It has nothing to compile."""

import importlib
import sys
from collections.abc import Callable

from veritune.storage.compilers import installed
from veritune.tuner.compilers.protocol import Compiler
from veritune.tuner.failures import Cause


class Eager(Compiler):
    """Kernels that are made of torch's own ops."""

    name, title, packages, builds_binaries = "torch", "torch", ("torch",), False
    startup_variables = ("TORCH", "PYTORCH_", "CUDA_", "HIP_", "ROCR_", "OMP_", "MKL_")

    def version(self, *, on_cpu: bool) -> str:
        # Off the CPU, torch.compile and libraries launch Triton kernels that no fingerprint can see.
        return (None if on_cpu else installed("triton")) or str(installed("torch"))

    def preload(self, in_background: Callable[[Callable[[], None]], None]) -> None:
        importlib.import_module("torch")

    def diagnose(self, error: BaseException) -> Cause | None:
        out_of_memory = MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
        while not isinstance(error, out_of_memory) and error.__cause__ is not None:
            error = error.__cause__
        return Cause.OUT_OF_MEMORY if isinstance(error, out_of_memory) else None
