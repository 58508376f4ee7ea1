"""Device code of reduce: the kernels, and how programs that share a result merge their states."""

import triton
import triton.language as tl

from veritune.kernels.reduction import atomics, ops, tiles


@triton.jit
def _store(
    out: tl.tensor, exists: tl.tensor, value: tl.tensor, extra: tl.tensor, length: tl.tensor, OP: tl.constexpr
) -> None:
    tl.store(out, ops.finish(value, extra, length, OP).to(out.dtype.element_ty), exists)


@triton.jit
def _merge(
    values: tl.tensor,
    extras: tl.tensor,
    place: tl.tensor,
    exists: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    OP: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Combines columns of the (rows, results) partial states, always in the same order."""
    nothing, no_extra = ops.empty((place.shape[0], ROWS), OP, WIDE)
    value, extra = nothing, no_extra
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[None, :]
        if WIDE:
            row = row.to(tl.int64)
        at, mask = row * results + place[:, None], (row < rows) & exists[:, None]
        other, other_extra = tl.load(values + at, mask, nothing, cache_modifier=".cg"), no_extra
        if extras is not None:
            other_extra = tl.load(extras + at, mask, no_extra, cache_modifier=".cg")
        value, extra = ops.combine(value, extra, other, other_extra, OP)
    return ops.collapse(value, extra, 1, OP)  # type: ignore[no-any-return]


# The JIT would compile for each mix of multiples of 16. VECTOR says once what divides the sizes.
@triton.jit(do_not_specialize=["results", "groups", "steps", "width", "last_width", "inner", "fold", "skew"])
def reduce_kernel(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    extras: tl.tensor,
    arrivals: tl.tensor,
    OP: tl.constexpr,
    STRATEGY: tl.constexpr,
    SIGNAL: tl.constexpr,
    kept: tl.tuple,
    reduced: tl.tuple,
    results: tl.tensor,
    length: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    last_width: tl.tensor,
    inner: tl.tensor,
    fold: tl.tensor,
    skew: tl.tensor,
    VECTOR: tl.constexpr,
    ACROSS: tl.constexpr,
    SHIFTED: tl.constexpr,
    FOLDED: tl.constexpr,
    IN_ORDER: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
) -> None:
    """The grid is (blocks of results, parts of their elements). A strategy passes None for what it lacks."""
    if SIGNAL:  # The next kernel may start, and will wait for this one before it reads.
        tl.extra.cuda.gdc_launch_dependents()
    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        block, part, parts = block.to(tl.int64), part.to(tl.int64), parts.to(tl.int64)
        groups, steps = groups.to(tl.int64), steps.to(tl.int64)
    value, extra = tiles.reduce_part(
        x, block, part, parts, kept, reduced, groups, steps, width, last_width, skew,
        OP, VECTOR, ACROSS, SHIFTED, FOLDED, WIDE, BLOCK_OUT, BLOCK_N, UNROLL, STAGES,
    )  # fmt: skip
    place, phase, exists = tiles.place_results(
        block, kept, groups, width, inner, skew, VECTOR, ACROSS, SHIFTED, FOLDED, IN_ORDER, BLOCK_OUT
    )
    if FOLDED and OP == "argmax":
        extra += phase

    if STRATEGY == "block":
        _store(out + place, exists, value, extra, length, OP)
    elif STRATEGY == "atomic":
        atomics.update(values, place, exists, value, extra, OP)
    else:
        if ACROSS and IN_ORDER:
            results = groups * VECTOR  # The same, but the compiler can see what divides it.
        at = (part * fold + phase if FOLDED else part) * results + place
        tl.store(values + at, value, exists)
        if extras is not None:
            tl.store(extras + at, extra, exists)
        if STRATEGY == "last_block":
            tl.debug_barrier()  # One thread counts the arrival, and so must publish every thread's stores.
            if tl.atomic_add(arrivals + block, 1, sem="acq_rel") == parts - 1:
                tl.store(arrivals + block, 0)
                value, extra = _merge(values, extras, place, exists, parts, results, OP, WIDE, MERGE_ROWS)
                _store(out + place, exists, value, extra, length, OP)


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    out: tl.tensor,
    values: tl.tensor,
    extras: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    length: tl.tensor,
    OP: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The second launch of two_pass. With EARLY it starts while the first still runs."""
    block = tl.program_id(0)
    place = (block.to(tl.int64) if WIDE else block) * BLOCK + tl.arange(0, BLOCK)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    value, extra = _merge(values, extras, place, place < results, rows, results, OP, WIDE, ROWS)
    _store(out + place, place < results, value, extra, length, OP)


@triton.jit(do_not_specialize=["results"])
def unpack_kernel(
    out: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    length: tl.tensor,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns the words that atomics left into results."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value, extra = atomics.unpack(tl.load(words + place, place < results, other=1), OP)
    _store(out + place, place < results, value, extra, length, OP)
