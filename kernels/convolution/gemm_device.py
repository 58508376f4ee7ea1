"""Device code of conv2d as a matrix product: filters by pixels, over the taps and channels of a filter."""

import triton
import triton.language as tl

from veritune.kernels.products.tiles import along_last, multiple

_SIZES = ["trips", "n", "h", "w", "p", "q", "x_n", "x_group", "x_c", "x_h", "x_w", "w_k", "w_c", "w_tap"]


@triton.jit(do_not_specialize=_SIZES)
def gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    trips: tl.tensor,
    n: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    x_n: tl.tensor,
    x_group: tl.tensor,
    x_c: tl.tensor,
    x_h: tl.tensor,
    x_w: tl.tensor,
    w_k: tl.tensor,
    w_c: tl.tensor,
    w_tap: tl.tensor,
    LAYER: tl.constexpr,
    X_CONTIGUOUS: tl.constexpr,
    X_VECTOR: tl.constexpr,
    W_CONTIGUOUS: tl.constexpr,
    W_VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PLANE_VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One tile of one group's results.

    Pixels are numbered across the batch, and depth across taps and channels, so tiles are full whatever the
    sizes. X_CONTIGUOUS is "channels", "pixels" (for a 1 x 1 filter that meets each in turn) or "neither".
    A vector divides the size of the contiguous axis and the other strides. PLANE_VECTOR divides p * q.
    """
    FILTER_BLOCKS: tl.constexpr = (LAYER.filters + BLOCK_K - 1) // BLOCK_K
    DEPTH: tl.constexpr = LAYER.r * LAYER.s * LAYER.channels
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    program = tl.program_id(0).to(INDEX)
    filters = program % FILTER_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    group = program // FILTER_BLOCKS % LAYER.groups
    at = program // (FILTER_BLOCKS * LAYER.groups) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    plane = multiple(p.to(INDEX) * q, PLANE_VECTOR)
    x_c, x_h, x_w = x_c.to(INDEX), multiple(x_h.to(INDEX), X_VECTOR), multiple(x_w.to(INDEX), X_VECTOR)

    # Past the end, a tile repeats filters and pixels. That costs less than a mask on every load.
    image, within = at // plane % n, at % plane
    top, left = within // q * LAYER.stride_h - LAYER.pad_h, within % q * LAYER.stride_w - LAYER.pad_w
    corners = image * multiple(x_n, X_VECTOR) + group * multiple(x_group, X_VECTOR)
    corners += within if X_CONTIGUOUS == "pixels" else top * x_h + left * x_w
    rows = (group * LAYER.filters + filters % LAYER.filters) * multiple(w_k, W_VECTOR)

    if EARLY:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK_K, BLOCK_PIXELS), tl.float32)
    for trip in range(trips):  # Not a constant, or the loop would be unrolled, and compile slowly.
        start = tl.cast(trip, INDEX) * BLOCK_C
        depths = start + tl.arange(0, BLOCK_C)
        if LAYER.channels % BLOCK_C == 0:  # The tile lies within one tap.
            taps = tl.full((BLOCK_C,), start // LAYER.channels, INDEX)
            channels = start // BLOCK_C % (LAYER.channels // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
        else:
            taps, channels = depths // LAYER.channels, depths % LAYER.channels
        down, across = taps // LAYER.s * LAYER.dilation_h, taps % LAYER.s * LAYER.dilation_w
        steps = channels if X_CONTIGUOUS == "channels" else channels * multiple(x_c, X_VECTOR)
        steps += down * x_h + across * x_w
        columns = depths if W_CONTIGUOUS else taps * w_tap + channels * w_c

        is_depth = (depths < DEPTH) | (DEPTH % BLOCK_C == 0)
        is_inside = is_depth[:, None]
        if LAYER.is_padded:
            row, column = down[:, None] + top[None, :], across[:, None] + left[None, :]
            is_inside &= (row >= 0) & (row < h) & (column >= 0) & (column < w)
        w_offsets = along_last(rows[:, None], columns[None, :], not W_CONTIGUOUS)
        x_offsets = along_last(steps[:, None], corners[None, :], X_CONTIGUOUS != "channels" and X_VECTOR == 1)
        weights = tl.load(weight + w_offsets, is_depth[None, :], other=0.0)
        patches = tl.load(x + x_offsets, is_inside, other=0.0)
        total = tl.dot(weights, patches, total, input_precision=PRECISION)

    outputs, is_filter = group * LAYER.filters + filters, filters < LAYER.filters
    if bias is not None:
        total += tl.load(bias + outputs, is_filter).to(tl.float32)[:, None]
    if CHANNELS_LAST:
        offsets = outputs[:, None] + at[None, :] * (LAYER.groups * LAYER.filters)
    else:
        places = image * (LAYER.groups * LAYER.filters) * plane + within
        offsets = along_last(outputs[:, None] * plane, places[None, :], PLANE_VECTOR == 1)
    tl.store(y + offsets, total.to(y.dtype.element_ty), is_filter[:, None] & (at < n * plane)[None, :])
