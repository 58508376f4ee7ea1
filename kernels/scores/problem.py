"""What every algorithm of qk_topk is given."""

from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from veritune.kernels.arguments import Config
from veritune.kernels.gpus import gpu_of
from veritune.kernels.scores.tiles import padded_depth
from veritune.kernels.sizes import cdiv


class Problem(NamedTuple):
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    indices: torch.Tensor

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, L, S, H, D and k."""
        (B, L, H, D), S = self.queries.shape, self.keys.shape[1]
        return B, L, S, H, D, self.values.shape[3]

    @property
    def operands(self) -> tuple[Any, ...]:
        """The first arguments of each kernel that makes scores."""
        _, L, S, H, _, _ = self.sizes
        return self.queries, self.keys, L, S, H, self.queries.stride(), self.keys.stride()

    def blocks(self, block_l: int) -> int:
        B, L, _, H, _, _ = self.sizes
        return B * H * cdiv(L, block_l)

    def key_tiles(self, block_s: int) -> TensorDescriptor | None:
        """The keys as (B, H, S, D) for the GPU's copy engine, if it has one and can read them."""
        keys = self.keys
        (B, S, H, D), (stride_b, stride_s, stride_h, stride_d) = keys.shape, keys.stride()
        strides = [
            stride if size > 1 else 8 for size, stride in ((B, stride_b), (H, stride_h), (S, stride_s))
        ]
        if gpu_of(keys.device).capability < 90 or keys.element_size() != 2 or stride_d != 1 or D == 0:
            return None
        if keys.data_ptr() % 16 or any(stride % 8 or not 0 < stride < 2**39 for stride in strides):
            return None
        return TensorDescriptor(keys, [B, H, S, D], [*strides, 1], [1, 1, block_s, padded_depth(D)])

    def fitted(self, config: Config) -> dict[str, Any]:
        """With fewer stages, and then smaller blocks, where this GPU's shared memory does not hold it."""
        D, room = self.queries.shape[3], gpu_of(self.keys.device).shared_memory
        fit = {"num_stages": 1, **config}
        while shared_memory(fit["BLOCK_L"], fit["BLOCK_S"], D, fit["num_stages"]) > room:
            if fit["num_stages"] > 1:
                fit["num_stages"] -= 1
            else:
                fit["BLOCK_S" if fit["BLOCK_S"] > 64 else "BLOCK_L"] //= 2
        return fit


def shared_memory(block_l: int, block_s: int, D: int, stages: int) -> int:
    """For 16-bit inputs. float32 goes through in slices of D, which need less."""
    return 2 * padded_depth(D) * (block_l + stages * block_s) + 2048
