"""Torch's settings that change what a kernel computes or how fast, carried from a caller to its child."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchSettings:
    threads: int
    default_dtype: torch.dtype
    matmul_precision: str
    is_deterministic: bool
    autocast: dict[str, tuple[bool, torch.dtype]]

    @classmethod
    def current(cls) -> "TorchSettings":
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.are_deterministic_algorithms_enabled(),
            {on: (torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in ("cpu", "cuda")},
        )

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        torch.backends.cuda.matmul.fp32_precision = self.matmul_precision
        if self.is_deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.is_deterministic)  # Only if needed: it imports Inductor.
        for device, (is_enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
