"""Two passes over the keys, neither of which does more than a few operations for a score.

The first deals a query's scores into groups, and keeps each group's maximum. The k-th largest of those is a
lower bound on its k-th score, and few more than k reach it. The second pass makes the scores again and
collects those: k in the results, and the rest in a spare buffer. Another launch sorts them. A query with too
many, as where many scores tie, is done again by insertion.
"""

import veritune as vt
from veritune.kernels.arguments import Config
from veritune.kernels.gpus import gpu_of
from veritune.kernels.scores.fused import in_one_pass
from veritune.kernels.scores.problem import Problem
from veritune.kernels.scores.threshold_device import collect_kernel, sort_kernel
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

MAX_K = 64
MAX_H = 2**16  # Offsets among a block's results are int32.
_REDO = {"algorithm": "insertion", "BLOCK_L": 16, "BLOCK_S": 64, "num_warps": 4, "num_stages": 1}


def by_threshold(problem: Problem, config: Config) -> None:
    B, L, _, H, D, k = problem.sizes
    block_l, block_s = config["BLOCK_L"], config["BLOCK_S"]
    if k > MAX_K or H > MAX_H or block_s not in (64, 128) or block_l > 256:
        raise vt.NotApplicable(
            f"A threshold takes k up to {MAX_K}, H up to {MAX_H}, BLOCK_L up to 256, and BLOCK_S 64 or 128."
        )
    if problem.keys.element_size() == 4:
        block_s = 64  # Products of float32 need more registers.
    rows, room = B * L * H, max(ceil_pow2(k), 8) * 2
    spare = min(room - k, max(k, 8))
    spare_values = problem.values.new_empty(rows, spare)
    spare_indices = problem.indices.new_empty(rows, spare)
    counts = problem.indices.new_empty(rows)
    buffers = problem.values, problem.indices, spare_values, spare_indices, counts
    collect_kernel[(grid_size(problem.blocks(block_l)),)](
        *problem.operands,
        problem.key_tiles(block_s) if config.get("descriptors") else None,
        *buffers,
        D=D,
        K=k,
        SPARE=spare,
        GROUPS=64 if k <= 16 else 128,  # So that under one query in a million has too many by chance.
        BLOCK_L=block_l,
        BLOCK_S=block_s,
        WARPS=config["num_warps"],
        num_warps=config["num_warps"],
        num_stages=config["num_stages"],
        **_register_limit(problem, config),
    )
    sort_kernel[(grid_size(cdiv(rows, 1024 // room)),)](*buffers, rows, k, spare, room, 1024 // room)
    in_one_pass(problem, _REDO, redo=counts)


def _register_limit(problem: Problem, config: Config) -> dict[str, int]:
    """Two programs on a multiprocessor take turns at its tensor cores, if they fit its registers."""
    is_tight = config["BLOCK_L"] == 16 * config["num_warps"] == 128 and problem.keys.element_size() == 2
    return {"maxnreg": 128} if is_tight and gpu_of(problem.keys.device).capability >= 90 else {}
