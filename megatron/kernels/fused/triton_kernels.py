"""The fused kernels in Triton. They compute in fp32, index in 64 bits, and use no atomics.

A `View` is an input with all its strides, and a `Pointer` is a contiguous tensor. Sizes that belong to the model are
constants. Those that change from call to call are listed in `do_not_specialize`, or Triton would compile again whenever
one is 1 or a multiple of 16.
"""

from typing import TypeAlias

import triton
import triton.language as tl

View: TypeAlias = tl.tuple
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor

_NO_PROBABILITY = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-3.0e38)  # finite, so that subtracting it from -inf gives no NaN


@triton.jit
def _span(block: Number, SIZE: tl.constexpr) -> tl.tensor:
    """The indices in one of the blocks of this size."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _load(matrix: View, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(matrix[0] + row * matrix[1] + column * matrix[2], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _load_parameter(vector: View, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(vector[0] + column * vector[1], mask=column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _swiglu_tile(rows: Number, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = _span(tl.program_id(0) // across, ROWS)[:, None]
    column = _span(tl.program_id(0) % across, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward(
    features: View, output: Pointer, rows: Number, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column, inside = _swiglu_tile(rows, WIDTH, ROWS, COLUMNS)
    gate = _load(features, row, column, inside)
    up = _load(features, row, column + WIDTH, inside)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward(
    features: View,
    grad_output: View,
    grad_features: Pointer,
    rows: Number,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _swiglu_tile(rows, WIDTH, ROWS, COLUMNS)
    gate = _load(features, row, column, inside)
    up = _load(features, row, column + WIDTH, inside)
    grad = _load(grad_output, row, column, inside)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid * (1.0 + gate * (1.0 - sigmoid))
    grad_gate = grad_features + row * (2 * WIDTH) + column
    tl.store(grad_gate, grad * up * slope, mask=inside)
    tl.store(grad_gate + WIDTH, grad * gate * sigmoid, mask=inside)


@triton.jit
def _token(view: View, token: Number, batch: Number) -> Pointer:
    """Where a token of a [s, b, heads, d] tensor begins."""
    return view[0] + (token // batch).to(tl.int64) * view[1] + (token % batch).to(tl.int64) * view[2]


@triton.jit
def _turn_heads(
    heads: View,
    output: Pointer,
    cos: tl.tensor,
    sin: tl.tensor,
    batch: Number,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    channel = tl.arange(0, CHANNELS).to(tl.int64)[None, :]
    for first_head in range(0, HEADS, STEP):
        head = first_head + tl.arange(0, STEP).to(tl.int64)[:, None]
        source = _token(heads, token, batch) + head * heads[3]
        target = output + (token.to(tl.int64) * HEADS + head) * SIZE
        inside = (head < HEADS) & (channel < HALF)
        first = tl.load(source + channel * heads[4], mask=inside, other=0.0).to(tl.float32)
        second = tl.load(source + (channel + HALF) * heads[4], mask=inside, other=0.0).to(tl.float32)
        tl.store(target + channel, first * cos - second * sin, mask=inside)
        tl.store(target + channel + HALF, second * cos + first * sin, mask=inside)
        for start in range(2 * HALF, SIZE, CHANNELS):
            still = start + channel
            is_still = (head < HEADS) & (still < SIZE)
            tl.store(target + still, tl.load(source + still * heads[4], mask=is_still), mask=is_still)


@triton.jit(do_not_specialize=["batch"])
def rotary(
    query: View,
    key: View,
    cos_table: View,
    sin_table: View,
    turned_query: Pointer,
    turned_key: Pointer,
    batch: Number,
    sign: Number,
    QUERY_HEADS: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_STEP: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program turns all heads of one token. A `sign` of -1 turns them back, which is the derivative."""
    token = tl.program_id(0)
    channel = tl.arange(0, CHANNELS).to(tl.int64)[None, :]
    cos = tl.load(_token(cos_table, token, batch) + channel * cos_table[4], mask=channel < HALF, other=0.0)
    sin = tl.load(_token(sin_table, token, batch) + channel * sin_table[4], mask=channel < HALF, other=0.0)
    cos, sin = cos.to(tl.float32), sin.to(tl.float32) * sign
    _turn_heads(query, turned_query, cos, sin, batch, QUERY_HEADS, QUERY_STEP, SIZE, HALF, CHANNELS)
    _turn_heads(key, turned_key, cos, sin, batch, KEY_HEADS, KEY_STEP, SIZE, HALF, CHANNELS)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    hidden: View,
    update: View,
    weight: View,
    bias: View,
    normed: Pointer,
    statistics: Pointer,
    stream: Pointer,
    rows: Number,
    epsilon: Number,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`update` and `stream` may both be None. Without a `bias` this is RMSNorm."""
    row = _span(tl.program_id(0), ROWS)[:, None]
    column = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = _load(hidden, row, column, inside)
    if update is not None:
        # The norm is that of the rounded sum, which is what backward and the next layer see.
        rounded = (values + _load(update, row, column, inside)).to(stream.dtype.element_ty)
        tl.store(stream + row * WIDTH + column, rounded, mask=inside)
        values = rounded.to(tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1)[:, None] / WIDTH
        tl.store(statistics + 2 * row, mean, mask=row < rows)
        values = tl.where(inside, values - mean, 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    tl.store(statistics + 2 * row + 1, factor, mask=row < rows)
    result = values * factor * _load_parameter(weight, column, WIDTH)
    if bias is not None:
        result += _load_parameter(bias, column, WIDTH)
    tl.store(normed + row * WIDTH + column, result, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    stream: View,
    weight: View,
    grad_normed: View,
    grad_stream: View,
    statistics: Pointer,
    whole_grad: Pointer,
    partial_sums: Pointer,
    rows: Number,
    HAS_BIAS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The programs take the blocks of rows in turn. `grad_stream`, which bypassed the norm, may be None."""
    column = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    gain = _load_parameter(weight, column, WIDTH)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        inside = (row < rows) & (column < WIDTH)
        values = _load(stream, row, column, inside)
        grad = _load(grad_normed, row, column, inside)
        if grad_stream is not None:
            bypass = _load(grad_stream, row, column, inside)
        factor = tl.load(statistics + 2 * row + 1, mask=row < rows, other=0.0)
        if HAS_BIAS:
            values -= tl.load(statistics + 2 * row, mask=row < rows, other=0.0)
            grad_bias += grad
        unit = values * factor
        grad_weight += grad * unit
        grad_unit = grad * gain
        result = grad_unit - unit * (tl.sum(grad_unit * unit, 1)[:, None] / WIDTH)
        if HAS_BIAS:
            result -= tl.sum(grad_unit, 1)[:, None] / WIDTH
        result *= factor
        if grad_stream is not None:
            result += bypass
        tl.store(whole_grad + row * WIDTH + column, result, mask=inside)

    own = partial_sums + tl.program_id(0).to(tl.int64) * (2 * WIDTH if HAS_BIAS else WIDTH) + column
    tl.store(own, tl.sum(grad_weight, 0)[None, :], mask=column < WIDTH)
    if HAS_BIAS:
        tl.store(own + WIDTH, tl.sum(grad_bias, 0)[None, :], mask=column < WIDTH)


@triton.jit
def _sum_shares(
    first_share: Pointer,
    total: Pointer,
    shares: Number,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = _span(tl.program_id(0), COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, shares, ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        inside = (row < shares) & (column[None, :] < WIDTH)
        sums += tl.load(first_share + row * STRIDE + column[None, :], mask=inside, other=0.0)
    tl.store(total + column, tl.sum(sums, 0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["shares"])
def norm_parameter_gradients(
    partial_sums: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    shares: Number,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if grad_bias is None:
        _sum_shares(partial_sums, grad_weight, shares, WIDTH, WIDTH, ROWS, COLUMNS)
    else:
        _sum_shares(partial_sums, grad_weight, shares, 2 * WIDTH, WIDTH, ROWS, COLUMNS)
        _sum_shares(partial_sums + WIDTH, grad_bias, shares, 2 * WIDTH, WIDTH, ROWS, COLUMNS)


@triton.jit
def _of_token(vector: View, token: Number) -> Number:
    return tl.load(vector[0] + token * vector[1])


@triton.jit(do_not_specialize=["first_word", "words"])
def logsumexp_and_target(
    logits: View,
    labels: View,
    lse: Pointer,
    target: Pointer,
    first_word: Number,
    words: Number,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program reads one token's logits. Each lane keeps its own peak and sum, so threads meet only at the end."""
    token = tl.program_id(0).to(tl.int64)
    own = logits[0] + token * logits[1]
    offsets = (tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]).to(tl.int64)
    peaks = tl.full((LANES,), _LOWEST, tl.float32)
    sums = tl.zeros((LANES,), tl.float32)
    for start in range(0, WIDTH, LANES * RUN):
        column = start + offsets
        # Padding is loaded and then dropped: a mask at an odd number of words would break up the wide loads.
        values = tl.load(own + column * logits[2], mask=column < WIDTH, other=0.0).to(tl.float32)
        values = tl.where(column < words, values, _NO_PROBABILITY)
        new_peaks = tl.maximum(peaks, tl.max(values, 1))
        sums = sums * tl.exp(peaks - new_peaks) + tl.sum(tl.exp(values - new_peaks[:, None]), 1)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    tl.store(lse + token, peak + tl.log(tl.sum(sums * tl.exp(peaks - peak), 0)))

    label = _of_token(labels, token) - first_word
    is_here = (label >= 0) & (label < words)
    tl.store(target + token, tl.load(own + label * logits[2], mask=is_here, other=0.0).to(tl.float32))


@triton.jit(do_not_specialize=["first_word", "words"])
def logits_to_gradient(
    logits: View,
    labels: View,
    lse: View,
    factors: View,
    first_word: Number,
    words: Number,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = _span(tl.program_id(0) % across, COLUMNS)
    places = logits[0] + token * logits[1] + column * logits[2]
    values = tl.load(places, mask=column < WIDTH, other=0.0).to(tl.float32)
    probabilities = tl.exp(values - _of_token(lse, token))
    is_label = column == _of_token(labels, token) - first_word
    grad = tl.where(is_label, probabilities - 1.0, probabilities) * _of_token(factors, token)
    tl.store(places, tl.where(column < words, grad, 0.0), mask=column < WIDTH)
