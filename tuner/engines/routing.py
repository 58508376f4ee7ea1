"""Which experts the tokens of a batch go to, and that choice sorted into the blocks that a kernel reads.

The engines sort on every call, with a compiled op whose cost hardly depends on the config. Here it is done
once, for every block size, so that only the Triton kernels are timed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import veritune as vt
from veritune.tuner.engines.layers import CONCENTRATED, EVEN, SKEWED, Layer

BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_ALIGNED = 16  # Triton compiles another binary for a tensor whose address is not a multiple of this.

# How long an engine's list of sorted pairs is, for a layer and a block size.
SlotCount = Callable[[Layer, int], int]


def choose_experts(layer: Layer, device: torch.device) -> torch.Tensor:
    """The `topk` experts of each token, which are all different. Those of other GPUs are -1."""
    experts, k = layer.routed_experts, layer.topk - layer.shared
    if layer.routing in (EVEN, CONCENTRATED):  # The second leaves all but k experts empty.
        ids = torch.arange(layer.M * k, device=device).view(-1, k) % (experts if layer.routing == EVEN else k)
    else:
        if layer.routing == SKEWED:  # Zipf's law.
            popularity = -1.5 * torch.randperm(experts, device=device).add(1).log()
        else:  # A trained router gives its busiest expert two or three times the mean.
            popularity = 0.3 * torch.randn(experts, device=device)
        scores = popularity - torch.empty(layer.M, experts, device=device).exponential_().log()
        if layer.ep > 1:
            scores[0, 0] = torch.inf  # Or a small batch might leave this GPU with nothing to do.
        ids = scores.topk(k).indices
    ids = torch.where(ids < layer.E, ids, -1)
    return torch.cat([ids, ids.new_full((layer.M, layer.shared), layer.E - 1)], 1).int()


@dataclass(frozen=True)
class Routes:
    """A batch's pairs of a token and an expert, known by their positions in `ids`.

    Attributes:
        ids, weights: Each token's experts, and the router's weights for them.
        slots: For each of `BLOCKS`, the pairs sorted by expert. Each expert's are padded to whole blocks,
            with a number that is no pair's.
        owners: The expert of each block of `slots`.
        totals: How many of `slots` count, in the first column.
        lists_foreign: The pairs of other GPUs count too. They have the expert -1, and get zeros.
    """

    ids: torch.Tensor
    weights: torch.Tensor
    slots: torch.Tensor
    owners: torch.Tensor
    totals: torch.Tensor
    lists_foreign: bool

    @classmethod
    def random(
        cls, layer: Layer, slot_count: SlotCount, lists_foreign: bool, device: torch.device
    ) -> "Routes":
        ids, pairs = choose_experts(layer, device), layer.pairs
        experts, order = torch.where(ids < 0, layer.E, ids).flatten().long().sort(stable=True)
        counts = experts.new_zeros(layer.E + 1).index_add_(0, experts, torch.ones_like(experts))
        blocks = torch.tensor(BLOCKS, device=device)[:, None]
        padded = -(-counts // blocks) * blocks
        ends = padded.cumsum(1)
        shifts = (ends - padded) - (counts.cumsum(0) - counts)
        slots = ids.new_full((len(BLOCKS), _rounded_up(slot_count(layer, BLOCKS[-1]))), pairs)
        positions = shifts[:, experts] + torch.arange(pairs, device=device)
        slots.scatter_(1, positions, order.int().expand_as(positions))
        starts = torch.arange(_rounded_up(pairs + layer.routed_experts + 2), device=device) * blocks
        owners = torch.searchsorted(ends, starts, right=True, out_int32=True)
        totals = ends[:, layer.E if lists_foreign else layer.E - 1, None].int().repeat(1, _ALIGNED)
        weights = torch.empty(ids.shape, device=device).uniform_(0.1, 1)
        return cls(ids, weights, slots, owners.masked_fill_(owners >= layer.E, -1), totals, lists_foreign)

    def sorted_for(self, block: int, length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What the engines' `moe_align_block_size` returns."""
        at = block_index(block)
        return self.slots[at, :length], self.owners[at, : -(-length // block)], self.totals[at, :1]


def block_index(block: int, blocks: tuple[int, ...] = BLOCKS) -> int:
    if block not in blocks:
        raise vt.NotApplicable(
            f"BLOCK_SIZE_M is {block}, and not a power of two from {blocks[0]} to {blocks[-1]}"
        )
    return blocks.index(block)


def _rounded_up(size: int) -> int:
    return size + -size % _ALIGNED
