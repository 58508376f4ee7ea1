"""Device code of reduce: a program sums one part of the axis for a block of results."""

import triton
import triton.language as tl


@triton.jit
def _multiple(size: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """`size` unchanged, but now the compiler can see what divides it."""
    return size // OF * OF


# The JIT knows only multiples of 16, and would compile for each mix of them. VECTOR says what matters once.
@triton.jit(do_not_specialize=["count", "n", "inner", "stride_outer", "stride_n", "stride_inner"])
def sum_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_n: tl.tensor,
    stride_inner: tl.tensor,
    HAS_OUTER: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    ATOMIC: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sums x, as (outer, n, inner), into row `part` of `sums`, or with ATOMIC adds to its only row.

    The grid is (blocks of results, parts). The `count` results are numbered across outer and inner, so that a
    block is full whatever inner is. CONTIGUOUS names the axis of stride 1, if any. VECTOR divides that axis's
    size and the other strides.
    """
    stride_outer = _multiple(stride_outer, VECTOR)
    if CONTIGUOUS == "n":
        n, stride_inner = _multiple(n, VECTOR), _multiple(stride_inner, VECTOR)
    elif CONTIGUOUS == "inner":
        count, inner, stride_n = (
            _multiple(count, VECTOR),
            _multiple(inner, VECTOR),
            _multiple(stride_n, VECTOR),
        )

    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        block, part, parts, n = block.to(tl.int64), part.to(tl.int64), parts.to(tl.int64), n.to(tl.int64)
    results = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    is_result = results < count
    across = results % inner if HAS_OUTER else results
    offsets = across if CONTIGUOUS == "inner" else across * stride_inner
    if HAS_OUTER:
        offsets += results // inner * stride_outer

    # Parts take turns along the axis, so programs that run together read neighbouring memory.
    totals = tl.zeros((BLOCK_OUT, BLOCK_N), tl.float32)
    for start in tl.range(part * BLOCK_N, n, parts * BLOCK_N, num_stages=STAGES):
        along = start + tl.arange(0, BLOCK_N)
        if WIDE:
            along = along.to(tl.int64)  # The interpreter gives a loop's counter the narrowest type.
        steps = along if CONTIGUOUS == "n" else along * stride_n
        mask = is_result[:, None] & (along < n)[None, :]
        totals += tl.load(x + (offsets[:, None] + steps[None, :]), mask, other=0.0).to(tl.float32)
    total = tl.sum(totals, 1)

    if ATOMIC:
        tl.atomic_add(sums + results, total, is_result, sem="relaxed")
    else:
        tl.store(sums + part * count + results, total.to(sums.dtype.element_ty), is_result)
