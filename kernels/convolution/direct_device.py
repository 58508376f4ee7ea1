"""Device code of conv2d without tensor cores: each thread multiplies and adds down a strip of one column."""

import triton
import triton.language as tl

from veritune.kernels.products.tiles import along_last, multiple


@triton.jit(do_not_specialize=["strips", "h", "w", "p", "q", "x_n", "x_c", "x_h", "x_w"])
def direct_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    strips: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    x_n: tl.tensor,
    x_c: tl.tensor,
    x_h: tl.tensor,
    x_w: tl.tensor,
    W_K: tl.constexpr,
    W_C: tl.constexpr,
    W_R: tl.constexpr,
    W_S: tl.constexpr,
    LAYER: tl.constexpr,
    X_CONTIGUOUS: tl.constexpr,
    X_VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A block of filters by a block of strips.

    A strip is ROWS results of one column. They read the same rows of x, which the compiler loads only once
    for each TAP_ROWS rows of the filter. X_CONTIGUOUS is "channels", "columns" or "neither".
    """
    K: tl.constexpr = LAYER.groups * LAYER.filters
    FILTER_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    # Whether neighbouring filters read neighbouring elements.
    IS_RUN: tl.constexpr = (
        X_CONTIGUOUS == "channels" and LAYER.filters * LAYER.channels == 1 and LAYER.groups > 1
    )
    program = tl.program_id(0).to(INDEX)
    filters = program % FILTER_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    at = program // FILTER_BLOCKS * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)
    # Neighbouring threads go along the last axis, which must be the contiguous one.
    if CHANNELS_LAST:
        filters, at = filters[None, :], at[:, None]
    else:
        filters, at = filters[:, None], at[None, :]
    is_result = (filters < K) & (at < strips)
    # Past the end, a block repeats filters and strips. That costs less than a mask on every load.
    filters, at = filters % K, tl.minimum(at, strips - 1)
    band, column = at // q, at % q
    image, first_row = band // tl.cdiv(p, ROWS), band % tl.cdiv(p, ROWS) * ROWS
    top, left = first_row * LAYER.stride_h - LAYER.pad_h, column * LAYER.stride_w - LAYER.pad_w

    x_c = 1 if X_CONTIGUOUS == "channels" else x_c.to(INDEX)
    x_w = 1 if X_CONTIGUOUS == "columns" else multiple(x_w.to(INDEX), X_VECTOR)
    x_h = multiple(x_h.to(INDEX), X_VECTOR)
    corners = image * multiple(x_n, X_VECTOR) + left * x_w
    if LAYER.groups > 1:
        corners += filters // LAYER.filters * LAYER.channels * x_c

    start = tl.zeros(is_result.shape, tl.float32)
    if bias is not None:
        start += tl.load(bias + filters).to(tl.float32)
    totals = (start,) * ROWS
    for trip in tl.range(LAYER.channels * (LAYER.r // TAP_ROWS) * LAYER.s, loop_unroll_factor=UNROLL):
        step = tl.cast(trip, INDEX)
        channel = step // (LAYER.r // TAP_ROWS * LAYER.s)
        r, s = step // LAYER.s % (LAYER.r // TAP_ROWS) * TAP_ROWS, step % LAYER.s
        taps = weight + (filters * W_K + channel * W_C + r * W_R + s * W_S)
        shift = channel * x_c + s * LAYER.dilation_w * x_w
        is_column = (left + s * LAYER.dilation_w >= 0) & (left + s * LAYER.dilation_w < w)
        for i in tl.static_range(TAP_ROWS):
            factor = tl.load(taps + i * W_R).to(tl.float32)
            updated = ()
            for j in tl.static_range(ROWS):
                row = top + r * LAYER.dilation_h + (j * LAYER.stride_h + i * LAYER.dilation_h)
                # With no padding, only the rows of results that are not stored can lie outside.
                source = x + along_last(
                    corners, (row if LAYER.is_padded else tl.minimum(row, h - 1)) * x_h, not IS_RUN
                )
                source += shift
                value = (
                    tl.load(source, is_column & (row >= 0) & (row < h), 0.0)
                    if LAYER.is_padded
                    else tl.load(source)
                )
                updated += (totals[j] + factor * value.to(tl.float32),)  # type: ignore[assignment]
            totals = updated

    if CHANNELS_LAST:
        y += ((image * p + first_row) * q + column) * K + filters
    else:
        y += along_last(((image * K + filters) * p + first_row) * q, column)
    y_row = q.to(INDEX) * (K if CHANNELS_LAST else 1)
    for j in tl.static_range(ROWS):
        tl.store(y + j * y_row, totals[j].to(y.dtype.element_ty), is_result & (first_row + j < p))
