"""The `tournament` algorithm, for few queries: writes the scores, and each group's maximum beside them.

A group is MEMBERS neighbouring keys. A query's best k scores lie in the k groups with the best maxima, so a
second launch reads only those groups. If there are many maxima, it first folds them into groups too, and
chooses among them in the same way. One program plays all the rounds for a query, so no merge follows.
"""

import math

import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import (
    can_launch_early,
    cdiv,
    ceil_pow2,
    clamp,
    early_launch,
    floor_pow2,
    grid_size,
)
from veritune.kernels.common.ranks import EMPTY, EMPTY_PAIR, index_in, pack, rank_of, store_pairs
from veritune.kernels.qk_topk_impl.scoring import Problem
from veritune.kernels.qk_topk_impl.written import slabs, write_scores
from veritune.kernels.topk_impl.sorting import best_descending, best_run

MAX_WIDTH = 4096  # The most pairs in one sorting network.


def plan(S: int, k: int, members: int) -> tuple[int, int, int]:
    """The entrants of the first round, the maxima folded into each, and the entrants of the widest round."""
    slots = ceil_pow2(k)
    maxima = max(ceil_pow2(cdiv(S, members)), slots)
    groups = maxima if maxima <= slots * members else floor_pow2(math.isqrt(maxima * slots))
    return groups, maxima // groups, slots * max(members, maxima // groups)


def by_tournament(problem: Problem, config: Config) -> None:
    (_, _, S, _, _, k), members = problem.sizes, config["MEMBERS"]
    groups, fold, width = plan(S, k, members)
    if members > config["BLOCK_S"] or width > MAX_WIDTH:
        raise vt.NotApplicable(
            f"A tournament needs MEMBERS of at most BLOCK_S, and rounds of at most {MAX_WIDTH} scores. "
            f"For S={S} and k={k}, MEMBERS={members} gives a round of {width}."
        )
    for slab in slabs(problem):
        maxima = slab.indices.new_empty((slab.values.numel() // k, cdiv(S, members)))
        scores = write_scores(slab, config, maxima)
        tournament_kernel[(grid_size(len(scores)),)](
            scores,
            maxima,
            slab.values,
            slab.indices,
            S,
            scores.stride(0),
            K=k,
            SLOTS=ceil_pow2(k),
            GROUPS=groups,
            FOLD=fold,
            MEMBERS=members,
            num_warps=clamp(width // 32, 1, 16),
            **early_launch(can_launch_early(scores.device)),
        )
        del scores  # Free this slab's scores before the next slab's are allocated.


@triton.jit(do_not_specialize=["S", "pitch"])
def tournament_kernel(
    scores: tl.tensor,
    maxima: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    S: tl.tensor,
    pitch: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    FOLD: tl.constexpr,
    MEMBERS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Selects for one query. `maxima` holds ranks."""
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(S, MEMBERS)
    scores, maxima, at = scores + row * pitch, maxima + row * count, tl.arange(0, GROUPS)[None, :]
    if EARLY:
        tl.extra.cuda.gdc_wait()
    ranks = tl.full(at.shape, EMPTY, tl.int32)
    for fold in range(FOLD):
        ranks = tl.maximum(ranks, tl.load(maxima + fold * GROUPS + at, fold * GROUPS + at < count, EMPTY))
    chosen = best_run(pack(ranks, at), SLOTS)
    if FOLD > 1:
        at = _members(chosen, 1, FOLD, GROUPS)
        chosen = best_run(pack(tl.load(maxima + at, at < count, EMPTY), at), SLOTS)
    at = _members(chosen, MEMBERS, MEMBERS, 1)
    pairs = tl.where(at < S, pack(rank_of(tl.load(scores + at, at < S)), at), EMPTY_PAIR)
    slots = tl.arange(0, SLOTS)[None, :]
    store_pairs(values, indices, row * K + slots, best_descending(pairs, SLOTS), slots < K)


@triton.jit
def _members(chosen: tl.tensor, PITCH: tl.constexpr, MEMBERS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Where the chosen groups' members are, if groups start PITCH apart and their members lie STEP apart."""
    firsts = index_in(chosen).to(tl.int32) * PITCH
    return tl.reshape(firsts + (tl.arange(0, MEMBERS) * STEP)[:, None], (1, MEMBERS * chosen.shape[1]))
